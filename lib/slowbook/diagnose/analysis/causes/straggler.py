"""One rank keeps the others waiting. It is the one that waits least."""

import statistics
from collections import defaultdict

from slowbook.diagnose.analysis import thresholds
from slowbook.diagnose.analysis.cause import Cause, Found
from slowbook.diagnose.analysis.measurements import Measurements, busiest
from slowbook.diagnose.timeline import WAITING
from slowbook.quantities import seconds
from slowbook.records.location import Location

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

    def weigh(self, measured: Measurements) -> Found | None:
        others = [each for each in measured.ranks if each is not measured]
        if not others:
            return None
        theirs = statistics.fmean(each.waiting for each in others)
        own, usual = _by_line([measured]), _by_line(others)
        if not own or theirs <= measured.waiting:
            return None
        line = max(own, key=lambda at: own[at] - usual[at])
        slower = sum(own.values()) / max(sum(usual.values()), 1e-9)
        their_input = statistics.fmean(each.evidence.calls.input_elements for each in others)
        work = measured.evidence.calls.input_elements / their_input if their_input else 1.0
        told = (
            f"The other ranks wait {theirs:.0%} of the time, and rank {measured.recording.rank} "
            f"{measured.waiting:.0%}. That line takes {seconds(own[line])} of a step there, "
            f"against {seconds(usual[line]) if usual[line] else 'nothing'} on the others."
        )
        phases = measured.account.shares_by(lambda place: place.location == line and place.phase)
        remedy = _REMEDIES.get(str(next(iter(phases), "")), "give every rank the same work")
        if work > thresholds.MORE_WORK:
            told += f" Its model's input is {work:.1f}× as large as theirs."
            remedy = "deal the samples so that every rank's batch has about the same total size"
        elif own[line] < thresholds.LINE_STANDS_OUT * usual[line] * _rest_slower(
            own, usual, line, slower
        ):
            if theirs - measured.waiting < thresholds.UNEXPLAINED_WAITING:
                return None
            told += " Its other lines are slower too."
            remedy = "check that this rank has its cores or its GPU to itself, and the same work"
        if measured.account.share_of(
            lambda p: p.location == line and p.is_fetch and line == p.loop_line
        ):
            loading = (each for each in measured.lines("worker") if not each.location.in_library)
            line = busiest(loading) or line
        share = theirs - measured.waiting
        sentence = (
            f"rank {measured.recording.rank} keeps the others waiting for {share:.0%} of the time"
        )
        # At best its extra work is shared among all the ranks.
        gain = share * len(others) / len(measured.ranks) if work > thresholds.MORE_WORK else share
        found = Found(self.kind, share, line, "", told, remedy, gain, sentence, is_clear=True)
        return found._replace(rank=measured.recording.rank)


def _by_line(ranks: list[Measurements]) -> dict[Location, float]:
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
