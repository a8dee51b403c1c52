"""Watch DistributedDataParallel's all-reduces, and its search for unused parameters."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from slowbook.records.location import Location
from slowbook.worker import stacks
from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside import creation
from slowbook_diagnose.profile.inside.evidence import (
    Accumulation,
    DdpOverhead,
    UnusedParameterSearch,
)
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.probes.probe import Probe

STEPS_WATCHED = 20


class Ddp(Probe):
    def look(self, live: LiveJob) -> Routine:
        """Count DDP's all-reduces during gradient accumulation, and time its parameter search.

        That search is the one that `find_unused_parameters=True` turns on.
        """
        models = [model for model in live.models if hasattr(model, "no_sync")]
        if live.recorder.team.size == 1 or len(models) != 1 or not hasattr(models[0], "reducer"):
            return None
        with _DdpWatch(live, models[0]).watching() as watch:
            steps = yield from live.steps(STEPS_WATCHED, limit=live.seconds / 10)
        search = None
        if models[0].find_unused_parameters and not models[0].static_graph:
            search = UnusedParameterSearch(
                creation.line_of(models[0]), watch.searching / len(steps)
            )
        batches = watch.synced / len(steps)
        accumulates = batches > 1 and batches == int(batches) and len(live.optimizers) == 1
        return DdpOverhead(
            Accumulation(int(batches), watch.backward_at) if accumulates else None, search
        )


class _DdpWatch:
    """Counts a DDP model's all-reduces, and times its search for unused parameters."""

    def __init__(self, live: LiveJob, model: Any) -> None:
        self._clock, self._model = live.recorder.clock, model
        self.synced, self.searching = 0, 0.0
        self._listeners, self._is_armed = live.job.events.before_backward, False
        self.backward_at: Location | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[_DdpWatch]:
        """Watch the model's forward and backward passes for the length of the block."""
        after = functools.partial(self._after_forward, self._model._post_forward)  # noqa: SLF001
        vars(self._model)["_post_forward"] = after
        self._listeners.append(self._on_backward)
        yield self
        self._listeners.remove(self._on_backward)
        del vars(self._model)["_post_forward"]

    def _after_forward(self, after: Any, output: Any) -> Any:
        """Time DDP's work after a forward pass, and note whether it will all-reduce."""
        if sys.modules["torch"].is_grad_enabled():
            self._is_armed = self._model.require_backward_grad_sync
        began = self._clock()
        output = after(output)
        self.searching += self._clock() - began
        return output

    def _on_backward(self, loss: Any) -> None:
        """Count a backward pass that all-reduces its gradients."""
        self.backward_at = stacks.caller()
        if self._is_armed:
            self.synced, self._is_armed = self.synced + 1, False
