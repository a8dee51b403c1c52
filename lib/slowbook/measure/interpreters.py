"""Launch trials through long-lived parent processes, and find the device."""

import atexit
import os
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress

import psutil

from slowbook import addons
from slowbook.errors import BadInput, WorkloadError, nearest
from slowbook.measure.arm import Arm, check_device_name
from slowbook.measure.parents import IMPORT_PATIENCE_SECONDS, WORKER, Parent, variables
from slowbook.measure.processes import TrialProcess
from slowbook.records.machine import DeviceChoice, Facts
from slowbook.records.messages import DescribeDevice, StartTrial
from slowbook.worker.process import scratch
from slowbook.worker.process.job import JobSpec

ParentKey = tuple[str, tuple[tuple[str, str], ...]]
SERVE_TRIAL = "slowbook.worker.process.serving:serve"
_OWN: ParentKey = (sys.executable, ())


def parent_key(arm: Arm) -> ParentKey:
    """Return a variant's Python interpreter and environment variables, as a dict key.

    Variants with the same key can be forked from the same parent process.
    """
    return arm.python, tuple(sorted(arm.env.items()))


class Interpreters:
    """The parent processes that launch trials, one for each interpreter and environment."""

    def __init__(self) -> None:
        self._parents: dict[ParentKey | None, Parent] = {}  # key None: launches, never forks

    def prepare(self, arms: Iterable[Arm]) -> None:
        """Start the variants' parent processes and wait, so that no import overlaps timing."""
        for parent in [self._parent(parent_key(arm)) for arm in arms]:
            parent.wait_until_ready()

    def start_own(self) -> None:
        """Start the parent process for this Python, without waiting for it to import torch."""
        self._parent(_OWN)

    def launch(self, arm: Arm, start: JobSpec, is_forked: bool) -> TrialProcess:
        """Start a trial's process, as a fork or as a new interpreter, and send it the job."""
        parent = self._parent(parent_key(arm) if is_forked else None)
        env = variables(arm.env) | {scratch.VARIABLE: parent.scratch}
        if is_forked:
            request = StartTrial(start.target.folder, _slowbook_variables(env))
        else:
            # Both variants must iterate over sets in the same order, as forks of one parent do.
            env.setdefault("PYTHONHASHSEED", str(start.seed % 2**32))
            command = [_program(arm.python), "-u", "-B", str(WORKER), SERVE_TRIAL]
            request = StartTrial(start.target.folder, env, command)
        kind = TrialProcess
        if not start.target.function:
            kind = addons.service("script process", "Running a script")
        observers = [observer() for observer in addons.every("observers")]
        process = kind(parent, request, arm.label, start.patience_seconds, observers)
        process.begin(start)
        return process

    def probe(self, device: str, python: str = sys.executable) -> tuple[str, Facts]:
        """Resolve a device name, such as `auto`, and return it with the hardware's description.

        Raises BadInput if there is no such device.
        """
        check_device_name(device)
        parent = self._parent((python, ()))
        request = StartTrial("/", {scratch.VARIABLE: parent.scratch})
        process = TrialProcess(parent, request, "device probe", IMPORT_PATIENCE_SECONDS)
        try:
            process.send(DescribeDevice(device))
            choice: DeviceChoice = process.replies()[0]
        finally:
            process.end()
        if not (choice.device and choice.facts):
            present = ["cpu", *(f"cuda:{index}" for index in range(choice.gpus))]
            raise BadInput(f"There is no device {device}: {choice.why}. {nearest(device, present)}")
        return choice.device, choice.facts

    def cpu_seconds(self) -> float:
        """Return the CPU time of this process, the trials' parent processes and ended trials."""
        total = 0.0
        for pid in (None, *(parent.process.pid for parent in self._parents.values())):
            with suppress(psutil.Error):
                total += sum(psutil.Process(pid).cpu_times()[:4])
        return total

    def close(self, keep_own: bool = False) -> None:
        """End the trials' parent processes. With `keep_own`, keep those of the current Python."""
        kept = {_OWN, None} if keep_own else set()
        for key in [key for key in self._parents if key not in kept]:
            self._parents.pop(key).close()

    def _parent(self, key: ParentKey | None) -> Parent:
        """Return the parent process for an interpreter and its environment variables.

        A new one is started if there is none, or if the existing one has died or is out of date.
        """
        python, env = (key[0], variables(dict(key[1]))) if key else (sys.executable, {})
        if parent := self._parents.get(key):
            # torch reads environment variables on import, and a notebook may have set one since.
            is_stale = _other_variables(parent.env) != _other_variables(env) or not os.path.isdir(
                parent.scratch
            )
            if is_stale or parent.process.poll() is not None:
                self._parents.pop(key).close()
        if key not in self._parents:
            self._parents[key] = Parent(_program(python), env, is_warm=key is not None)
        return self._parents[key]


SHARED = Interpreters()  # shared by all the runs in a Jupyter kernel
atexit.register(SHARED.close)


def _program(python: str) -> str:
    """Return the absolute path of a Python interpreter."""
    if not (program := shutil.which(python)):
        raise WorkloadError(f"Cannot start {python}. Give the path of a Python interpreter.")
    return os.path.abspath(program)


def _slowbook_variables(env: dict[str, str]) -> dict[str, str]:
    """Return the environment variables whose names start with SLOWBOOK_."""
    return {name: value for name, value in env.items() if name.startswith(scratch.OWN_VARIABLES)}


def _other_variables(env: dict[str, str]) -> set[tuple[str, str]]:
    """Return the environment variables whose names do not start with SLOWBOOK_."""
    return set(env.items() - _slowbook_variables(env).items())
