"""Never a cause, but a fix: a model that is only evaluated still records for a backward pass."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ..diagnose.cause import Candidate, Cause, Found
from ..diagnose.job.lab import Lab
from ..diagnose.observation import Observation
from ..records.location import Location
from ..worker import models, stacks
from ..worker.batches import tensors
from ..worker.recorder import Routine

if TYPE_CHECKING:
    from ..diagnose.patch import Patch


class Evaluation(NamedTuple):
    line: Location
    time_ratio: float  # of that call without gradients


class NoGradients(NamedTuple):
    line: Location

    def on(self, lab: Lab) -> Any:
        import torch

        def calling(model: Any, call: Callable[[], Any]) -> Any:
            return torch.no_grad()(call)() if stacks.caller() == self.line else call()

        return models.calls_through(calling)


class NeedlessGradients(Cause):
    kind = "needless_gradients"

    def look(self, lab: Lab) -> Routine:
        import torch

        period = lab.account.periods.get("validation", 0) if lab.timeline.trains else 1
        if not period or period * lab.account.step_seconds > lab.seconds / 3:
            return None
        phase = "validation" if lab.timeline.trains else "forward"
        training = lab.account.shares_by(lambda place: place.location, "forward", "backward")
        found: list[Evaluation] = []

        def calling(model: Any, call: Callable[[], Any]) -> Any:
            output, line = call(), stacks.caller()
            records = any(getattr(each, "requires_grad", False) for each in tensors(output))
            is_evaluated = phase == "forward" or not (model.training or line in training)
            if line and records and is_evaluated and not found:
                usual = lab.least_seconds(call)
                found.append(Evaluation(line, lab.least_seconds(torch.no_grad()(call)) / usual))
            return output

        with models.calls_through(calling):
            yield from lab.steps(int(period) + 1)
        return found[0] if found else None

    def fixes(
        self, seen: Observation, evidence: Evaluation | None, found: Found | None
    ) -> list[Candidate]:
        if not evidence:
            return []
        line, share = evidence.line, seen.account.share
        evaluating = share("validation" if seen.job.timeline.trains else "forward")
        return [
            Candidate(
                "torch.no_grad()",
                1 - evaluating * (1 - evidence.time_ratio),
                f"Call the model under torch.no_grad(), at {line}.",
                switch=NoGradients(line),
                write=functools.partial(_write, line),
            )
        ]


def _write(line: Location, patch: Patch) -> None:
    source = patch.source(line)
    source.need_import("torch")
    source.put_within(source.statement(line.line), "with torch.no_grad():")
