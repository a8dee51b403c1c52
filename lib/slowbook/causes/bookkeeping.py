"""Work in the loop that does not feed the update: logging, metrics, copies, tidying up."""

from __future__ import annotations

import contextlib
import functools
import gc
import re
from typing import TYPE_CHECKING, Any, Iterator, NamedTuple

from ..diagnose.cause import Candidate, Cause, Found, Unwritable
from ..diagnose.job.lab import Lab
from ..diagnose.observation import Observation
from ..records.location import Location
from ..worker import patching, stacks

if TYPE_CHECKING:
    from ..diagnose.patch import Patch

TIDYING = r"gc\.collect|empty_cache"
_REMEDIES = {
    TIDYING: "call it seldom or never, and watch the job's memory",
    r"deepcopy|state_dict|clone": "copy only when the copy is needed, or into tensors that exist",
    r"savefig|plt\.|matplotlib|histogram|add_image": "draw it once an epoch, not in every step",
    r"sklearn|torchmetrics|score|accuracy": "gather the predictions, and compute it once an epoch",
}


class NoTidying(NamedTuple):
    lines: list[Location]

    @contextlib.contextmanager
    def on(self, lab: Lab) -> Iterator[None]:
        import torch

        def elsewhere(tidy: Any) -> Any:
            return lambda *given: 0 if stacks.caller() in self.lines else tidy(*given)

        with patching.replaced(gc, "collect", elsewhere(gc.collect)):  # noqa: SIM117
            with patching.replaced(torch.cuda, "empty_cache", elsewhere(torch.cuda.empty_cache)):
                yield


class Bookkeeping(Cause):
    kind = "bookkeeping"
    least_share = 0.1

    def weigh(self, seen: Observation, evidence: None) -> Found | None:
        account = seen.account
        # Every loop has a little of it on many lines, so only statements that stand out count.
        by_statement = account.shares_by(lambda place: place.loop_line or place.within, "other")
        heavy = [statement for statement, share in by_statement.items() if share >= 0.03]
        if not heavy:
            return None
        lines = account.shares_by(lambda p: p.loop_line == heavy[0] and p.location, "other")
        where = next(iter(lines), None) or None
        told = account.within(where, "other")
        source = f"{seen.source(where)} {told}"
        remedies = (remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, source))
        remedy = next(remedies, "do it every hundred steps or so, or in another thread")
        if told and account.share_of(lambda p: p.location == where and p.phase == "optimizer"):
            remedy = "have the trainer log less often, and turn off callbacks that you do not need"
        feeds = "the update" if seen.job.timeline.trains else "the model"
        called = f" The loop reaches it from {heavy[0]}." if heavy[0] != where else ""
        return Found(
            self.kind,
            sum(by_statement[statement] for statement in heavy),
            where,
            f"work that does not feed {feeds}",
            f"Nothing that {feeds} needs comes from that work.{told}{called}",
            remedy,
        )

    def fixes(self, seen: Observation, evidence: None, found: Found | None) -> list[Candidate]:
        shares = seen.account.shares_by(lambda place: place.location)
        lines = [at for at in shares if at and re.search(TIDYING, seen.source(at))]
        lines = [at for at in lines if shares[at] >= 0.005]
        if not lines:
            return []
        names = sorted({name for at in lines for name in re.findall(TIDYING, seen.source(at))})
        called = " or ".join(f"{name}()" for name in names)
        return [
            Candidate(
                f"no {called}",
                1 - sum(shares[at] for at in lines),
                f"Do not call {called} in the loop, at {lines[0]}.",
                switch=NoTidying(lines),
                write=functools.partial(_write, lines),
                risk="if that call is what keeps its memory from growing",
            )
        ]


def _write(lines: list[Location], patch: Patch) -> None:
    for path in dict.fromkeys(at.path for at in lines):
        own = [at for at in lines if at.path == path]
        source = patch.source(own[0])
        calls = [call for at in own for call in source.calls(at.line, TIDYING)]
        if not calls:
            raise Unwritable("that line does not make the call itself")
        source.remove_calls(calls)
        source.remove_import("gc", uses=sum("gc." in source.text(call) for call in calls))
