"""Find or install other releases of torch, and other packages, for a notebook's run."""

import os
import shutil
import sys
from collections.abc import Sequence

from slowbook.book import preflight
from slowbook.book.state import State
from slowbook.environments import beside, builds, releases
from slowbook.errors import BadInput, Unavailable
from slowbook.measure.interpreters import SHARED


class InstallMethods:
    """The methods of a run that find or install other releases of torch."""

    device: str
    on_gpu: bool
    _state: State

    def note(self, code: str, text: str) -> None:
        """Add a caveat to the run's report. `Session` implements this."""
        raise NotImplementedError

    def not_run(self, what: str, why: str) -> None:
        """Record an experiment that could not run. `Session` implements this."""
        raise NotImplementedError

    def interpreters(
        self,
        versions: Sequence[str],
        named: Sequence[str] = (),
        required: bool = False,
        beside: str | None = None,
        wheels: bool = False,
    ) -> dict[str, str]:
        """Return the paths of the Pythons to compare, keyed by labels such as "torch 2.3.1".

        They are the `named` interpreters, or else one for each torch release in `versions`. A
        release that cannot be installed is recorded as not run, or raises BadInput if `required`.
        If that leaves no Python, the notebook's own is returned.

        `beside` is a Python whose other packages each release must be able to import. With
        `wheels`, releases come from pip, each with its own cuDNN.
        """
        pythons = list(named)
        for version in () if named else versions:
            try:
                with self._state.progress.task(f"torch {version}"):
                    pythons.append(self._python_with_release(version, beside, wheels))
            except Unavailable as error:
                if required:
                    raise BadInput(str(error)) from None
                self.not_run(f"torch {version}", str(error))
        labelled: dict[str, str] = {}
        for number, python in enumerate(pythons or [sys.executable], start=1):
            facts = preflight.probe_interpreter(SHARED, python, self.device)
            label = f"torch {facts.build.torch}".partition(".post")[0]
            labelled[f"{label} (no. {number})" if label in labelled else label] = python
        SHARED.close(keep_own=True)
        return labelled

    def releases(self) -> list[str]:
        """Return the releases of torch that can be installed for this device, oldest first."""
        try:
            with self._state.progress.task("the list of releases"):
                return releases.served(self._gpu())
        except Unavailable as error:
            text = f"The package source listed no releases, so only cached ones count: {error}"
            self.note("no_release_list", text)
            return releases.cached(self._gpu())

    def nearest_releases(self, older: str, newer: str) -> list[str]:
        """Return the torch releases `older` and `newer`, or the nearest two that can run here."""
        try:
            if {older, newer} <= set(releases.cached(self._gpu())):
                return [older, newer]
            with self._state.progress.task("the list of releases"):
                chosen = releases.nearest_two(older, newer, self._gpu())
        except Unavailable:  # installing them will say why
            return [older, newer]
        if chosen != [older, newer]:
            text = f"torch {older} and {newer} cannot both run here, so we took the nearest two."
            self.note("other_releases", text)
        return chosen

    def install(self, name: str, *, conda: Sequence[str], pip: Sequence[str]) -> str | None:
        """Install conda and pip packages into a cached environment, and return its Python's path.

        If installing fails, record `name` as not run and return None.
        """
        try:
            with self._state.progress.task(name):
                return releases.with_packages(name, conda, pip, self._state.progress.say)
        except Unavailable as error:
            self.not_run(name, f"It could not be installed. {error}")
            return None

    def has_cpp_compiler(self) -> bool:
        """Say whether the C++ compiler that torch.compile needs is installed.

        If it is not, record the notebook's main comparison as not run.
        """
        name = os.environ.get("CXX") or "g++"
        if not (compiler := shutil.which(name)):
            self.not_run(
                "the main comparison",
                f"There is no C++ compiler, which torch.compile needs: {name} was not found. "
                "Install g++, or name another compiler in CXX.",
            )
        return bool(compiler)

    def _python_with_release(self, version: str, job: str | None, wheels: bool) -> str:
        """Return a Python that has this release of torch, installing it if needed."""
        if job:
            return beside.interpreter(job, version, self._gpu(), self._state.progress.say)
        return releases.interpreter(version, self._gpu(), self._state.progress.say, wheels)

    def _gpu(self) -> builds.Gpu | None:
        """Return the GPU for which torch must be installed, or None on a CPU."""
        try:
            gpu = builds.find_gpu(self._state.facts.device) if self.on_gpu else None
        except builds.CannotInstall as error:
            raise Unavailable(str(error)) from None
        if self.on_gpu and gpu is None:
            raise Unavailable(
                "nvidia-smi did not say which CUDA the driver supports, so no build can be "
                "chosen. Name interpreters instead."
            )
        return gpu
