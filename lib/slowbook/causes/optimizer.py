"""The update is a large share of a step, and the same optimizer has a faster form."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import statistics
from typing import TYPE_CHECKING, Any, Iterator, NamedTuple

from ..diagnose.cause import Candidate, Cause, Found, Unwritable
from ..diagnose.job.lab import Lab, weights_of
from ..diagnose.observation import Observation
from ..records.location import Location
from ..worker.recorder import Routine

if TYPE_CHECKING:
    from ..diagnose.patch import Patch

LEAST_GAIN = 0.08  # of the job's time
LEAST_SHARE = 0.01  # which may be worth a fix, once the larger costs are gone
MOST_ELEMENTS = 1 << 24  # of the copies, which must fit beside the job
REPEATS = 5


class FasterForm(NamedTuple):
    name: str
    made_at: Location | None
    option: str
    time_ratio: float


class InForm(NamedTuple):
    name: str
    option: str

    @contextlib.contextmanager
    def on(self, lab: Lab) -> Iterator[None]:
        own = [each for each in lab.optimizers if type(each).__name__ == self.name]
        optimizer = max(own, key=_size)
        before = [{n: g[n] for n in ("fused", "foreach") if n in g} for g in optimizer.param_groups]
        for group, forms in zip(optimizer.param_groups, before):
            group.update({name: name == self.option for name in forms})
        _move_counters(optimizer)
        yield
        for group, forms in zip(optimizer.param_groups, before):
            group.update(forms)
        _move_counters(optimizer)


class Optimizer(Cause):
    kind = "optimizer"
    explains = ("small_operators",)

    def watch(self, lab: Lab) -> None:
        self._made_at = lab.made_at("torch.optim:Optimizer")

    def look(self, lab: Lab) -> Routine:
        yield from ()
        if lab.account.share("optimizer") < LEAST_SHARE or not lab.optimizers:
            return None
        optimizer = max(lab.optimizers, key=_size)
        accepted = inspect.signature(type(optimizer)).parameters
        usual = {name: value for name, value in optimizer.defaults.items() if name in accepted}
        forms = {"as it is": usual}
        for option, other in (("fused", "foreach"), ("foreach", "fused")):
            if option in accepted and not (usual.get(option) or usual.get("fused")):
                forms[option] = {**usual, option: True, **({other: None} if other in usual else {})}
        times = _update_seconds(lab, optimizer, forms) if len(forms) > 1 else {}
        if not times.get("as it is") or len(times) < 2:
            return None
        # The copies may fit in a cache where the weights do not, which flatters foreach.
        best = min(times.keys() - {"as it is"}, key=lambda o: times[o] * (1 + (o == "foreach") / 2))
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

    def fixes(
        self, seen: Observation, evidence: FasterForm | None, found: Found | None
    ) -> list[Candidate]:
        tables = seen.job.evidence.get("dense_gradient") or ()
        if not evidence or any(table.is_exact for table in tables):  # it takes no sparse gradient
            return []
        name, made_at, option, ratio = evidence
        # The phase also holds clipping and zero_grad, which have lines of their own.
        updating = max(
            seen.account.shares_by(lambda p: p.location, "optimizer").values(), default=0
        )
        return [
            Candidate(
                f"{name} with {option}=True",
                1 - updating * (1 - ratio),
                f"Pass {option}=True to {name}, at {made_at}.",
                switch=InForm(name, option),
                write=functools.partial(_write, evidence),
                changes="rounding",
            )
        ]


def _write(form: FasterForm, patch: Patch) -> None:
    name, made_at, option, _ = form
    configured = [
        each.flag.replace("_target_=", option)
        for each in patch.origins.options
        if each.name == "_target_" and each.value == f"torch.optim.{name}"
    ]
    if len(configured) == 1:  # Hydra makes it
        patch.flags.append(f"++{configured[0]}=True")
    elif "TrainingArguments" in patch.origins.settings and not patch.calls(made_at, name):
        if (name, option) != ("AdamW", "fused"):
            raise Unwritable("the Trainer has no name for that form")
        patch.set_for_trainer("TrainingArguments", "optim", "adamw_torch", "adamw_torch_fused")
    else:
        call, other = patch.call(made_at, name), {"fused": "foreach", "foreach": "fused"}[option]
        call.set(option, False, True)
        if call.code(other) not in (None, "None", "False"):
            call.write(other, "False")


def _size(optimizer: Any) -> int:
    return sum(weight.numel() for weight in weights_of(optimizer))


def _move_counters(optimizer: Any) -> None:
    """A fused update keeps its count of steps beside the weight, and the others on the host."""
    for group in optimizer.param_groups:
        is_beside = group.get("fused") or group.get("capturable")
        for weight in group["params"]:
            state = optimizer.state.get(weight, {})
            if hasattr(state.get("step"), "to"):
                state["step"] = state["step"].to(weight.device if is_beside else "cpu")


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
