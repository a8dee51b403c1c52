"""DistributedDataParallel does work that this job has no need of."""

from __future__ import annotations

import collections
import contextlib
import functools
import re
import sys
from typing import TYPE_CHECKING, Any, Iterator, NamedTuple

from ..diagnose.cause import Candidate, Cause, Found, Unwritable
from ..diagnose.job.lab import Lab
from ..diagnose.job.waiting import GRADIENTS
from ..diagnose.observation import Observation
from ..quantities import count
from ..records.location import Location
from ..worker import patching, stacks
from ..worker.recorder import Routine

if TYPE_CHECKING:
    from ..diagnose.patch import Patch

DDP = "torch.nn.parallel.distributed:DistributedDataParallel"
STEPS_WATCHED = 20
LATER_UNUSED = "if a later step leaves a weight out, for which torch would raise an error"
SEARCH_WORTH_TRYING = 0.005  # of the time


class Accumulation(NamedTuple):
    batches: int  # in a step, each of which has its gradients all-reduced
    model: str  # its name in the loop; empty if it has none
    forward: Location | None  # these three are in the function that has the loop
    backward: Location | None
    update: Location | None


class Search(NamedTuple):
    made_at: Location | None
    seconds: float  # of a step
    steps: int  # in which every weight got a gradient


class Needless(NamedTuple):
    accumulation: Accumulation | None
    search: Search | None


class NoSync(NamedTuple):
    batches: int

    @contextlib.contextmanager
    def on(self, lab: Lab) -> Iterator[None]:
        from torch.nn.parallel import DistributedDataParallel

        forward = DistributedDataParallel.forward
        calls: dict[int, int] = collections.Counter()  # by the step

        def seldom(model: Any, *arguments: Any, **options: Any) -> Any:
            calls[lab.recorder.count] += sys.modules["torch"].is_grad_enabled()
            is_last = calls[lab.recorder.count] >= self.batches
            with contextlib.nullcontext() if is_last else model.no_sync():
                return forward(model, *arguments, **options)

        with patching.replaced(DistributedDataParallel, "forward", seldom):
            yield


class Communication(Cause):
    kind = "communication"

    def watch(self, lab: Lab) -> None:
        self._made_at = lab.made_at(DDP)

    def look(self, lab: Lab) -> Routine:
        models = [each for each in lab.models if hasattr(each, "no_sync")]
        if lab.recorder.team.size == 1 or len(models) != 1 or not hasattr(models[0], "reducer"):
            return None
        with _Watch(lab, models[0]).watching() as watch:
            steps = yield from lab.steps(STEPS_WATCHED, limit=lab.seconds / 10)
        search = None
        if models[0].find_unused_parameters and not models[0].static_graph and watch.all_were_used:
            search = Search(self._made_at(models[0]), watch.searching / len(steps), len(steps))
        batches = watch.synced / len(steps)
        accumulates = batches > 1 and batches == int(batches) and len(lab.optimizers) == 1
        return Needless(watch.accumulation(int(batches)) if accumulates else None, search)

    def weigh(self, seen: Observation, evidence: Needless | None) -> Found | None:
        found = [self._of_accumulation(seen), self._of_search(seen)] if evidence else []
        return max(filter(None, found), key=lambda each: each.share, default=None)

    def fixes(
        self, seen: Observation, evidence: Needless | None, found: Found | None
    ) -> list[Candidate]:
        fixes = []
        if evidence and evidence.accumulation and (syncing := self._of_accumulation(seen)):
            fixes.append(
                Candidate(
                    "no_sync() on all but a step's last batch",
                    1 - syncing.share,
                    f"At {syncing.where}, {syncing.remedy}.",
                    switch=NoSync(evidence.accumulation.batches),
                    write=functools.partial(_write_no_sync, evidence.accumulation),
                    changes="rounding",
                )
            )
        if evidence and (search := self._of_search(seen)) and search.share > SEARCH_WORTH_TRYING:
            fixes.append(
                Candidate(
                    "find_unused_parameters=False",
                    # It also costs an all-reduce and copies, which are not timed apart.
                    1 - search.share if search.share > self.least_share else None,
                    f"At {search.where}, {search.remedy}.",
                    write=functools.partial(_write_no_search, search.where),
                    risk=LATER_UNUSED,
                )
            )
        return fixes

    def remarks(self, seen: Observation, evidence: Needless | None) -> dict[str, str]:
        search = self._of_search(seen) if evidence else None
        if not search or search.share >= self.least_share:
            return {}
        said = f"find_unused_parameters=True, at {search.where}. {search.evidence}"
        return {"Unused so far": f"{said} It is needed {LATER_UNUSED}."}

    def _of_accumulation(self, seen: Observation) -> Found | None:
        accumulation = seen.job.evidence[self.kind].accumulation
        if not accumulation:
            return None
        share = seen.account.share_of(lambda place: place.within == GRADIENTS)
        share = max(share, seen.share(seen.job.gpu_tail_seconds))
        return Found(
            self.kind,
            share * (1 - 1 / accumulation.batches),
            accumulation.backward,
            "all-reducing gradients that are still being accumulated",
            f"A step has {accumulation.batches} backward passes, and the gradients are all-reduced "
            "after each. Only the last needs it.",
            "run both passes of all but a step's last batch under model.no_sync()",
        )

    def _of_search(self, seen: Observation) -> Found | None:
        everyone = [each.job.evidence.get(self.kind) for each in seen.ranks]
        search = seen.job.evidence[self.kind].search
        if not all(each and each.search for each in everyone):
            return None
        return Found(
            self.kind,
            seen.share(search.seconds),
            search.made_at,
            "searching for unused parameters",
            f"In {count(search.steps, 'step')}, every weight got a gradient on every rank. "
            f"The search takes {seen.share(search.seconds):.1%} of the time.",
            "pass find_unused_parameters=False, if every later step uses every weight too",
        )


class _Watch:
    """What one model's wrapper does in some steps."""

    def __init__(self, lab: Lab, model: Any) -> None:
        self._clock, self._model = lab.recorder.clock, model
        self.synced, self.searching, self.all_were_used = 0, 0.0, True
        self._weights = [each for each in model.parameters() if each.requires_grad]
        self._used: set[int] = set()
        self._is_armed, self._name = False, ""
        self._lines: dict[str, dict[Any, Location]] = {}  # of each event, by the user's functions

    @contextlib.contextmanager
    def watching(self) -> Iterator[_Watch]:
        import torch
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        handles = [
            weight.register_post_accumulate_grad_hook(lambda each: self._used.add(id(each)))
            for weight in self._weights
        ]
        handles.append(register_optimizer_step_pre_hook(lambda *_: self._note("update")))
        backward = functools.partial(self._on_backward, torch.autograd.backward)
        after = functools.partial(self._after_forward, self._model._post_forward)  # noqa: SLF001
        vars(self._model)["_post_forward"] = after
        with patching.replaced(torch.autograd, "backward", backward):
            yield self
        del vars(self._model)["_post_forward"]
        for handle in handles:
            handle.remove()

    def accumulation(self, batches: int) -> Accumulation:
        events = [self._lines.get(name, {}) for name in ("forward", "backward", "update")]
        shared = next((code for code in events[1] if all(code in each for each in events)), None)
        if shared is None:
            return Accumulation(batches, "", None, next(iter(events[1].values()), None), None)
        return Accumulation(batches, self._name, *(each[shared] for each in events))

    def _after_forward(self, after: Any, output: Any) -> Any:
        if sys.modules["torch"].is_grad_enabled():
            self._is_armed = self._model.require_backward_grad_sync
            self._note("forward")
        began = self._clock()
        output = after(output)
        self.searching += self._clock() - began
        return output

    def _on_backward(self, backward: Any, *arguments: Any, **options: Any) -> None:
        self._note("backward")
        backward(*arguments, **options)
        if self._is_armed:
            self.synced, self._is_armed = self.synced + 1, False
            self.all_were_used &= len(self._used) == len(self._weights)
            self._used.clear()

    def _note(self, event: str) -> None:
        frames = [each for each in stacks.frames(sys._getframe()) if stacks.is_users(each.f_code)]
        self._lines[event] = {f.f_code: stacks.location(f.f_code, f.f_lineno) for f in frames}
        if event == "update" and frames:
            known = {**frames[0].f_globals, **frames[0].f_locals}
            own = getattr(known.get("self"), "_modules", None) or {}
            own = {**own, **getattr(known.get("self"), "__dict__", {})}
            known.update({f"self.{name}": value for name, value in own.items()})
            self._name = next((name for name in known if known[name] is self._model), "")


def _write_no_sync(lines: Accumulation, patch: Patch) -> None:
    from ..diagnose import accumulating  # it needs libcst, which the job's Python may lack

    _, model, forward, backward, update = lines
    if not (model and forward and backward and update):
        raise Unwritable("the loop that accumulates is not in one function of yours")
    source = patch.source(forward)
    passes, is_last = accumulating.read(source, forward.line, backward.line, update.line)
    source.need_import("contextlib")
    for number, statement in enumerate(passes):
        header = f"with contextlib.nullcontext() if {is_last} else {model}.no_sync():"
        source.put_within(statement, None if number else header)


def _write_no_search(made_at: Location | None, patch: Patch) -> None:
    for call in patch.calls(made_at, "DistributedDataParallel|DDP"):
        return call.set("find_unused_parameters", True, False)
    if "TrainingArguments" in patch.origins.settings:
        return patch.set_for_trainer("TrainingArguments", "ddp_find_unused_parameters", None, False)
    trainer = patch.origins.settings.get("Trainer")
    for call in patch.calls(trainer, "DDPStrategy"):
        return call.set("find_unused_parameters", True, False)
    call = patch.call(trainer, "Trainer")
    strategy = re.fullmatch(r".(\w+)_find_unused_parameters_true.", call.code("strategy") or "")
    if not strategy:
        raise Unwritable("the Trainer's strategy is chosen elsewhere")
    call.set("strategy", None, strategy[1])
