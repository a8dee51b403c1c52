"""Keeps a parent for each interpreter and environment, and finds the device."""

import atexit
import os
import re
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress

import psutil

from slowbook.errors import BadInput, nearest
from slowbook.measure.arm import Arm
from slowbook.measure.parents import IMPORT_PATIENCE_SECONDS, Parent
from slowbook.measure.processes import TrialProcess
from slowbook.records.machine import Facts, Survey
from slowbook.records.messages import Probe
from slowbook.worker.process import scratch

ParentKey = tuple[str, tuple[tuple[str, str], ...]]
_OWN: ParentKey = (sys.executable, ())


def parent_key(arm: Arm) -> ParentKey:
    return arm.python, tuple(sorted(arm.env.items()))


class Launcher:
    def __init__(self) -> None:
        self._parents: dict[ParentKey, Parent] = {}
        self._gpu_is_hidden = False
        self._scratch = ""  # it outlasts the parents, since it holds the scripts' caches

    def prepare(self, arms: Iterable[Arm]) -> None:
        """Start the parents side by side, and wait: an import must not run into a timed window."""
        for parent in [self._parent(parent_key(arm)) for arm in arms]:
            parent.wait_until_ready()

    def start_own(self) -> None:
        """Let this interpreter's parent begin importing torch, and do not wait for it."""
        self._parent(_OWN)

    def preload(self, arm: Arm, modules: list[str]) -> None:
        """Have the arm's parent import these, which every trial would otherwise do afresh.

        Only for a run on the CPU: the parent hides the GPU first.
        """
        self._gpu_is_hidden = True
        self._parent(parent_key(arm)).preload(modules)

    def launch(self, arm: Arm, patience_seconds: float) -> TrialProcess:
        return TrialProcess(self._parent(parent_key(arm)), arm.label, patience_seconds)

    def probe(self, device: str, python: str = sys.executable) -> tuple[str, Facts]:
        """Return the resolved device and the facts about it, or raise if it is absent."""
        check_device_name(device)
        if self._gpu_is_hidden and device != "cpu":
            self.close()
            self._gpu_is_hidden = False
        process = TrialProcess(self._parent((python, ())), "device probe", IMPORT_PATIENCE_SECONDS)
        try:
            found: Survey = process.ask(Probe(device))
        finally:
            process.end()
        if not (found.device and found.facts):
            present = ["cpu", *(f"cuda:{index}" for index in range(found.gpus))]
            raise BadInput(f"There is no device {device}: {found.why}. {nearest(device, present)}")
        return found.device, found.facts

    def cpu_seconds(self) -> float:
        """Return the processor time of this process, its parents and their ended trials."""
        total = 0.0
        for pid in (None, *(parent.process.pid for parent in self._parents.values())):
            with suppress(psutil.Error):
                total += sum(psutil.Process(pid).cpu_times()[:4])
        return total

    def close(self, keep_own: bool = False, keep: Iterable[Arm] = ()) -> None:
        kept = {*map(parent_key, keep), *[_OWN] * keep_own}
        for key in [key for key in self._parents if key not in kept]:
            self._parents.pop(key).close()

    def tidy_up(self) -> None:
        self.close()
        if self._scratch:
            scratch.remove(self._scratch)

    def _parent(self, key: ParentKey) -> Parent:
        if key in self._parents and self._parents[key].process.poll() is not None:
            self._parents.pop(key).close()
        if key not in self._parents:
            if not os.path.isdir(self._scratch):
                self._scratch = os.path.realpath(tempfile.mkdtemp(prefix="slowbook-"))
            self._parents[key] = Parent(key[0], dict(key[1]) | {scratch.VARIABLE: self._scratch})
        return self._parents[key]


SHARED = Launcher()  # by all the runs in a kernel
atexit.register(SHARED.tidy_up)


def check_device_name(device: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        advice = nearest(device.lower().replace("gpu", "cuda"), ["auto", "cpu", "cuda", "cuda:N"])
        raise BadInput(f"There is no device {device!r}. {advice}")
