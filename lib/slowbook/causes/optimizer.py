"""The update is a large share of a step, and the same optimizer has a faster form."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import statistics
from typing import Any, NamedTuple

from ..diagnose.cause import Cause, Found
from ..diagnose.job.lab import Lab, weights_of
from ..diagnose.observation import Observation
from ..records.location import Location
from ..worker.recorder import Routine

LEAST_GAIN = 0.08  # of the job's time
MOST_ELEMENTS = 1 << 24  # of the copies, which must fit beside the job
REPEATS = 5


class FasterForm(NamedTuple):
    name: str
    made_at: Location | None
    option: str
    time_ratio: float


class Optimizer(Cause):
    kind = "optimizer"
    explains = ("small_operators",)

    def watch(self, lab: Lab) -> None:
        self._made_at = lab.made_at("torch.optim:Optimizer")

    def look(self, lab: Lab) -> Routine:
        yield from ()
        if lab.account.share("optimizer") < LEAST_GAIN or not lab.optimizers:
            return None
        optimizer = max(lab.optimizers, key=lambda each: sum(p.numel() for p in weights_of(each)))
        accepted = inspect.signature(type(optimizer)).parameters
        usual = {name: value for name, value in optimizer.defaults.items() if name in accepted}
        forms = {"as it is": usual}
        for option, other in (("fused", "foreach"), ("foreach", "fused")):
            if option in accepted and not (usual.get(option) or usual.get("fused")):
                forms[option] = {**usual, option: True, **({other: None} if other in usual else {})}
        times = _update_seconds(lab, optimizer, forms) if len(forms) > 1 else {}
        if not times.get("as it is") or len(times) < 2:
            return None
        best = min(times.keys() - {"as it is"}, key=times.__getitem__)
        name, ratio = type(optimizer).__name__, times[best] / times["as it is"]
        return FasterForm(name, self._made_at(optimizer), best, ratio)

    def weigh(self, seen: Observation, evidence: FasterForm | None) -> Found | None:
        share = seen.account.share("optimizer")
        if not evidence or share * (1 - evidence.time_ratio) < LEAST_GAIN:
            return None
        return Found(
            self.kind,
            share,
            evidence.made_at or seen.account.hottest("optimizer"),
            "the optimizer's update",
            f"On copies of the weights, {evidence.name} with {evidence.option}=True took "
            f"{evidence.time_ratio:.2f}× the time.",
            f"pass {evidence.option}=True to {evidence.name}",
            gain=share * (1 - evidence.time_ratio),
        )


def _update_seconds(lab: Lab, optimizer: Any, forms: dict[str, Any]) -> dict[str, float]:
    """Time each form in turns, on copies. A form that this torch refuses is left out."""
    import torch

    originals = weights_of(optimizer)
    every = math.ceil(sum(each.numel() for each in originals) / MOST_ELEMENTS)
    copies = [torch.nn.Parameter(p.detach().flatten()[::every].clone()) for p in originals]
    for each in copies:
        each.grad = torch.full_like(each, 0.01)
    times: dict[str, list[float]] = {}
    updates = {}
    for name, options in forms.items():
        with contextlib.suppress(RuntimeError, ValueError, TypeError, AttributeError):
            made = type(optimizer)(copies, **options)
            # Without its hooks, one of which would take this for the end of a step.
            update = functools.partial(type(made).step.__wrapped__, made)
            update()
            updates[name], times[name] = update, []
    for name, update in list(updates.items()) * REPEATS:
        lab.recorder.device.synchronize()
        began = lab.recorder.clock()
        update()
        lab.recorder.device.synchronize()
        times[name].append(lab.recorder.clock() - began)
    return {name: statistics.median(each) for name, each in times.items()}
