"""Find the user's torch.no_grad() in which the job spends most time."""

from __future__ import annotations

import sys
from collections import defaultdict
from typing import Any

from ....records.location import Location
from ....worker import hooks, patching
from ....worker.recorder import Routine
from ...evidence import NoGradBlock
from ..lab import Lab
from ..switches import no_grad_line
from .probe import Probe


class NoGrad(Probe):
    def watch(self, lab: Lab) -> None:
        self._clock = lab.recorder.clock
        self._open: dict[int, tuple[Location, float]] = {}
        self._seconds: dict[Location, float] = defaultdict(float)
        self._began: float | None = None
        patching.wrap(hooks.NO_GRAD_ENTERED, self._entering)
        patching.wrap(hooks.NO_GRAD_LEFT, self._leaving)

    def on_timed_step(self, lab: Lab) -> None:
        if self._began is None:
            self._began = self._clock()
            self._seconds.clear()

    def look(self, lab: Lab) -> Routine:
        yield from ()
        began = self._began or 0.0
        for line, opened in self._open.values():
            if opened < began:
                return NoGradBlock(line, 1.0, True)
            self._seconds[line] += self._clock() - opened
        if not (self._seconds and (whole := self._clock() - began)):
            return None
        line = max(self._seconds, key=self._seconds.__getitem__)
        return NoGradBlock(line, self._seconds[line] / whole, False)

    def _entering(self, enter: Any, block: Any) -> None:
        if not _is_compiling() and (line := no_grad_line(sys._getframe(2))):
            self._open[id(block)] = line, self._clock()
        enter(block)

    def _leaving(self, leave: Any, block: Any, *error: Any) -> None:
        leave(block, *error)
        if not _is_compiling() and id(block) in self._open:
            line, opened = self._open.pop(id(block))
            self._seconds[line] += self._clock() - opened


def _is_compiling() -> bool:
    return getattr(sys.modules["torch"].compiler, "is_compiling", bool)()
