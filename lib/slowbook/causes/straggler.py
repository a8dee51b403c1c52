"""One rank keeps the others waiting. It is the one that waits least."""

from __future__ import annotations

import statistics
from collections import defaultdict
from typing import Any

from ..diagnose.cause import Cause, Found
from ..diagnose.job.lab import Lab
from ..diagnose.observation import Observation, busiest
from ..diagnose.records import WAITING
from ..quantities import seconds
from ..records.location import Location
from ..worker.batches import tensors
from ..worker.recorder import Routine

# Two cores, or two cards, differ in speed by this much now and then, on every line alike.
UNEXPLAINED_SHARE = 0.3
MORE_WORK, LINE_STANDS_OUT = 1.2, 1.5
_REMEDIES = {
    "data": "give every rank equally costly samples to load, or make that line cheaper",
    "checkpoint": "save less often, or from another thread, since all the ranks wait for it",
    "validation": "share the validation among the ranks, or do it less often",
    "other": "do that less often, or in another thread, since all the ranks wait for it",
}


class Straggler(Cause):
    kind = "straggler"
    see_also = ("rank_straggler",)
    explains = ("input", "bookkeeping", "checkpoint", "validation", "small_operators")
    least_share = 0.1

    def watch(self, lab: Lab) -> None:
        self._elements = 0
        lab.dataflow.on_model_input.append(self._on_input)

    def look(self, lab: Lab) -> Routine:
        """Return the size of the model's input, over the steps that were followed."""
        yield from ()
        return self._elements

    def weigh(self, seen: Observation, evidence: int | None) -> Found | None:
        others = [each for each in seen.ranks if each is not seen]
        if not others:
            return None
        theirs = statistics.fmean(each.waiting for each in others)
        own, usual = _by_line([seen]), _by_line(others)
        if not own or theirs <= seen.waiting:
            return None
        line = max(own, key=lambda at: own[at] - usual[at])
        slower = sum(own.values()) / max(sum(usual.values()), 1e-9)
        their_input = statistics.fmean(each.job.evidence.get(self.kind) or 0 for each in others)
        work = (evidence or 0) / their_input if their_input else 1.0
        told = (
            f"The other ranks wait {theirs:.0%} of the time, and rank {seen.job.rank} "
            f"{seen.waiting:.0%}. That line takes {seconds(own[line])} of a step there, against "
            f"{seconds(usual[line]) if usual[line] else 'nothing'} on the others."
        )
        phases = seen.account.shares_by(lambda place: place.location == line and place.phase)
        remedy = _REMEDIES.get(str(next(iter(phases), "")), "give every rank the same work")
        if work > MORE_WORK:
            told += f" Its model's input is {work:.1f}× as large as theirs."
            remedy = "deal the samples so that every rank's batch has about the same total size"
        elif own[line] < LINE_STANDS_OUT * usual[line] * _rest_slower(own, usual, line, slower):
            if theirs - seen.waiting < UNEXPLAINED_SHARE:
                return None
            told += " Its other lines are slower too."
            remedy = "check that this rank has its cores or its GPU to itself, and the same work"
        if seen.account.share_of(
            lambda p: p.location == line and p.is_fetch and line == p.loop_line
        ):
            loading = (each for each in seen.lines("worker") if not each.location.in_library)
            line = busiest(loading) or line
        share = theirs - seen.waiting
        sentence = f"rank {seen.job.rank} keeps the others waiting for {share:.0%} of the time"
        # At best its extra work is shared among all the ranks.
        gain = share * len(others) / len(seen.ranks) if work > MORE_WORK else share
        return Found(self.kind, share, line, "", told, remedy, gain, sentence, rank=seen.job.rank)

    def _on_input(self, given: Any) -> None:
        self._elements += sum(each.numel() for each in tensors(given) if hasattr(each, "numel"))


def _by_line(ranks: list[Observation]) -> dict[Location, float]:
    """Return the mean seconds of a step that these ranks work at each line."""
    found: dict[Location, float] = defaultdict(float)
    for rank in ranks:
        for place, spent in rank.account.seconds.items():
            if place.location and place.phase not in ("communication", WAITING):
                found[place.location] += spent / len(ranks)
    return found


def _rest_slower(
    own: dict[Location, float], usual: dict[Location, float], line: Location, overall: float
) -> float:
    """Return how much slower the rank is on its other lines, if those take any time to speak of."""
    ours, theirs = sum(own.values()) - own[line], sum(usual.values()) - usual[line]
    return ours / theirs if theirs > 0.1 * sum(usual.values()) else overall
