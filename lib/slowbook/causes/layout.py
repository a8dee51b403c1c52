"""Never a cause, but a fix: convolutions are often faster with their channels stored last."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Iterator, NamedTuple

from ..diagnose.cause import Candidate, Cause, Found
from ..diagnose.job.lab import Lab
from ..diagnose.job.replay import converted
from ..diagnose.observation import Observation
from ..worker.recorder import Routine

if TYPE_CHECKING:
    from ..diagnose.patch import Patch

CONVOLUTIONS = ("conv2d", "conv_transpose2d")
LEAST_SHARE, CALLS_RETIMED = 0.15, 8


class Retimed(NamedTuple):
    share: float  # of the job's time, in convolutions
    time_ratio: float


class ChannelsLast(NamedTuple):
    @contextlib.contextmanager
    def on(self, lab: Lab) -> Iterator[None]:
        import torch

        _lay_out(lab, torch.channels_last)
        yield
        _lay_out(lab, torch.contiguous_format)


class Layout(Cause):
    kind = "layout"

    def watch(self, lab: Lab) -> None:
        self._calls: dict[Any, tuple[float, Any, Any, Any]] = {}  # the longest, by their shapes
        lab.dataflow.on_call.append(self._on_call)

    def look(self, lab: Lab) -> Routine:
        import torch

        yield from ()
        calls, self._calls = list(self._calls.values()), {}
        share = lab.account.operator_share(CONVOLUTIONS)
        if share < LEAST_SHARE or not calls:
            return None
        times = []
        for layout in (torch.contiguous_format, torch.channels_last):
            runs = [_runner(lab, layout, *call[1:]) for call in calls]
            times.append(sum(map(lab.least_seconds, runs)))
        return Retimed(share, times[1] / times[0])

    def fixes(
        self, seen: Observation, evidence: Retimed | None, found: Found | None
    ) -> list[Candidate]:
        if not evidence:
            return []
        return [
            Candidate(
                "channels_last",
                1 - evidence.share * (1 - evidence.time_ratio),
                "Call .to(memory_format=torch.channels_last) on the model, where it is made.",
                switch=ChannelsLast(),
                write=_write,
                changes="rounding",
                risk="if later code calls .view() on the weights or on a layer's output",
            )
        ]

    def _on_call(self, function: Any, arguments: Any, options: Any, seconds: float) -> None:
        import torch

        if getattr(function, "__name__", "") not in CONVOLUTIONS or len(arguments) < 2:
            return
        images, weight = arguments[:2]
        is_last = weight.is_contiguous(memory_format=torch.channels_last)
        if images.dim() == 4 and images.dtype == weight.dtype and not is_last:
            kept = converted(arguments, lambda t: t.detach().requires_grad_(t.requires_grad))
            self._calls[images.shape, weight.shape] = seconds, function, kept, options
            if len(self._calls) > CALLS_RETIMED:
                del self._calls[min(self._calls, key=lambda each: self._calls[each][0])]


def _runner(lab: Lab, layout: Any, function: Any, arguments: Any, options: Any) -> Any:
    import torch

    given = [each.detach().clone(memory_format=layout) for each in arguments[:2]]
    # The first layer's input needs no gradient, and that one would be the slowest.
    trained = [new.requires_grad_() for new, old in zip(given, arguments) if old.requires_grad]
    trains = bool(lab.timeline.trains and trained)

    def run() -> None:
        with torch.set_grad_enabled(trains):
            result = function(*given, *arguments[2:], **options)
        if trains:
            torch.autograd.grad(result, trained, result.detach())

    return run


def _lay_out(lab: Lab, layout: Any) -> None:
    """An optimizer's state goes along: a fused one takes it to be stored as its weight is."""
    for weight in (weight for model in lab.models for weight in model.parameters()):
        states = [each.state[weight] for each in lab.optimizers if weight in each.state]
        for tensor in (weight, weight.grad, *(t for state in states for t in state.values())):
            if hasattr(tensor, "dim") and tensor.dim() == 4:
                tensor.data = tensor.data.contiguous(memory_format=layout)


def _write(patch: Patch) -> None:
    patch.add_after_models("{}.to(memory_format=torch.channels_last)")
