"""Each new shape of input is planned, tuned or compiled for afresh."""

from __future__ import annotations

import functools
import statistics
from typing import TYPE_CHECKING, NamedTuple

from ..diagnose.cause import Candidate, Cause, Found, Unwritable
from ..diagnose.job.lab import Lab
from ..diagnose.observation import Observation, busiest
from ..quantities import count
from ..worker.recorder import Routine

if TYPE_CHECKING:
    from ..diagnose.patch import Patch


class Autotuning(NamedTuple):
    is_on: bool


class Shapes(Cause):
    kind = "shapes"
    explains = ("small_operators",)
    see_also = ("variable_size_convolution",)

    def look(self, lab: Lab) -> Routine:
        import torch

        yield from ()
        return Autotuning(torch.backends.cudnn.benchmark)

    def weigh(self, seen: Observation, evidence: Autotuning) -> Found | None:
        if not seen.job.replay_times:
            return None
        again = statistics.fmean(each.again for each in seen.job.replay_times) / seen.replayed
        compiled = f", and {count(seen.recompiles, 'recompile')}" if seen.recompiles else ""
        return Found(
            self.kind,
            seen.share(seen.planning + seen.compiling),
            busiest(seen.lines("forward")),
            "planning or compiling for new shapes",
            f"{count(seen.job.distinct_shapes, 'batch shape')} in {len(seen.job.steps)} steps"
            f"{compiled}. A step run again on the same shapes took {again:.2f}× the time.",
            "pad or bucket the inputs to a few shapes",
        )

    def fixes(
        self, seen: Observation, evidence: Autotuning, found: Found | None
    ) -> list[Candidate]:
        if not seen.job.on_gpu:
            return []
        if evidence.is_on:
            return [_autotuning(False, 1 - seen.planning / seen.total)] if found else []
        convolves = any("conv" in operator.name for operator in seen.operators)
        # Nothing predicts it: a plan that is cached cannot be chosen again in the same process.
        return [_autotuning(True, None)] if convolves and seen.job.distinct_shapes <= 2 else []


def _autotuning(on: bool, predicted: float | None) -> Candidate:
    change = f"torch.backends.cudnn.benchmark = {on}"
    return Candidate(
        change,
        predicted,
        f"Put {change} after the imports.",
        {"cudnn_benchmark": on},
        write=functools.partial(_write, on, change),
        changes="rounding",
    )


def _write(on: bool, line: str, patch: Patch) -> None:
    source = patch.source()
    if source.assign_again(r"(.*\.)?cudnn\.benchmark", repr(on)):
        return
    if not on:
        raise Unwritable("it is turned on in another file")
    source.add_after_imports(line)
