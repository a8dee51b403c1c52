"""Time the optimizer's fused and foreach implementations, on copies of the weights."""

import contextlib
import functools
import inspect
import math
import statistics
from typing import Any

from slowbook.worker.batches import local
from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside import creation
from slowbook_diagnose.profile.inside.evidence import FasterForm
from slowbook_diagnose.profile.inside.live_job import LiveJob, size_of, weights_of
from slowbook_diagnose.profile.inside.probes.census import name_of
from slowbook_diagnose.profile.inside.probes.probe import Probe

LEAST_SHARE = 0.01  # which may be worth a fix, once the larger costs are gone
BYTES_AN_ELEMENT = 32  # a weight, its gradient, and two moments for each of three forms


class OptimizerForms(Probe):
    def look(self, live: LiveJob) -> Routine:
        """Time the optimizer with `fused=True` and `foreach=True`, and return the better option."""
        moments = live.timeline.moments
        updating = sum(moment.seconds for moment in moments if moment.place.phase == "optimizer")
        if (
            updating <= LEAST_SHARE * sum(moment.seconds for moment in moments)
            or not live.optimizers
        ):
            return None
        optimizer = max(live.optimizers, key=size_of)
        accepted = inspect.signature(type(optimizer)).parameters
        usual = {name: value for name, value in optimizer.defaults.items() if name in accepted}
        forms = {"as it is": usual}
        for option, other in (("fused", "foreach"), ("foreach", "fused")):
            if option in accepted and not (usual.get(option) or usual.get("fused")):
                forms[option] = {**usual, option: True, **({other: None} if other in usual else {})}
        times = (yield from _update_seconds(live, optimizer, forms)) if len(forms) > 1 else {}
        if not times.get("as it is") or len(times) < 2:
            return None
        # The copies may fit in a cache where the weights do not, which flatters foreach.
        best = min(
            times.keys() - {"as it is"}, key=lambda o: times[o] * (1.5 if o == "foreach" else 1)
        )
        name, ratio = type(optimizer).__name__, times[best] / times["as it is"]
        return FasterForm(name, creation.line_of(optimizer), best, ratio, name_of(optimizer))


def _update_seconds(live: LiveJob, optimizer: Any, forms: dict[str, Any]) -> Routine:
    """Return the median time of an optimizer step with each set of options in `forms`.

    The steps run on copies of the weights. Options that this torch refuses are left out.
    """
    import torch

    originals = list(map(local, weights_of(optimizer)))
    every = (
        math.ceil(
            sum(original.numel() for original in originals) * BYTES_AN_ELEMENT / live.spare_bytes
        )
        or 1
    )
    copies = [torch.nn.Parameter(p.detach().flatten()[::every].clone()) for p in originals]
    for clone in copies:
        clone.grad = torch.full_like(clone, 0.01)
    updates = {}
    for name, options in forms.items():
        with contextlib.suppress(RuntimeError, ValueError, TypeError, AttributeError):
            made = type(optimizer)(copies, **options)
            # Without its hooks, one of which would take this for the end of a step.
            update = functools.partial(type(made).step.__wrapped__, made)
            update()  # which makes its state
            updates[name] = update

    def measure(name: str) -> Routine:
        """Time one optimizer step with the named set of options."""
        yield from ()  # it takes no step of the job's
        live.recorder.device.synchronize()
        began = live.recorder.clock()
        updates[name]()
        live.recorder.device.synchronize()
        return max(live.recorder.clock() - began, 1e-9)

    times = yield from live.interleave(updates, measure, live.seconds / 10, least_rounds=3)
    # The shortest time would hide page faults, which the job pays too.
    return {name: statistics.median(seconds_taken) for name, seconds_taken in times.items()}
