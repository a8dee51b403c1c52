"""Look for denormal numbers, on which a CPU is slow, and time the job with them set to zero."""

from __future__ import annotations

import statistics
from typing import Any

from ....records.location import Location
from ....worker import hooks, stacks
from ....worker.batches import local, tensors
from ....worker.recorder import Routine
from ...evidence import Flushed
from ..lab import Lab, weights_of
from .probe import Probe

LEAST_DENORMAL = 0.002  # of a tensor's values
LEAST_NORMAL, DECAYING, DECAY_STEPS = 2.0**-126, 1e-20, 1000


class Denormals(Probe):
    def watch(self, lab: Lab) -> None:
        self._used_at: Location | None = None
        self._optimizer_at = lab.made_at(hooks.OPTIMIZER_MADE)

    def on_call(self, function: Any, arguments: Any, options: Any) -> None:
        large = [t for t in tensors(arguments) if hasattr(t, "grad_fn") and t.numel() >= 1024]
        if not self._used_at and any(t.requires_grad for t in large) and _has_tiny_values(large[0]):
            self._used_at = stacks.caller()

    def look(self, lab: Lab) -> Routine:
        import torch

        # A running mean of gradients that have died shrinks in every step, until it is denormal.
        can_wait = lab.step_seconds * DECAY_STEPS < 2 * lab.seconds
        if can_wait and self._optimizer_with(lab, below=DECAYING):
            yield from lab.steps(DECAY_STEPS, limit=lab.seconds)
        where = self._optimizer_with(lab, below=LEAST_NORMAL) or self._used_at
        if not where:
            return None
        # Only the calling thread can be told to flush them. Once flushed they are gone, so this
        # is done once, and not in turns.
        threads = torch.get_num_threads()
        lab.overrides.set_threads(1)
        times = []
        for flush in (False, True):
            torch.set_flush_denormal(flush)
            steps = yield from lab.steps(6, lab.seconds / 10, limit=lab.seconds / 3)
            times.append(statistics.median(step.step for step in steps))
        torch.set_flush_denormal(False)
        lab.overrides.set_threads(threads)
        return Flushed(where, times[1] / times[0], lab.recorder.count)

    def _optimizer_with(self, lab: Lab, below: float) -> Location | None:
        for optimizer in lab.optimizers:
            held = [*weights_of(optimizer), *tensors(list(optimizer.state.values()))]
            if any(_has_tiny_values(tensor, below) for tensor in held):
                return self._optimizer_at(optimizer)
        return None


def _has_tiny_values(tensor: Any, below: float = LEAST_NORMAL) -> bool:
    import torch

    if tensor.dtype != torch.float32 or tensor.layout != torch.strided or tensor.is_cuda:
        return False
    plain = local(tensor.detach()).as_subclass(torch.Tensor)  # a subclass may refuse to be sliced
    values = plain.flatten()[:: max(1, tensor.numel() >> 16) | 1].abs()
    tiny = (values > 0) & (values < below)
    return int(tiny.sum()) > max(LEAST_DENORMAL * len(values), 32)
