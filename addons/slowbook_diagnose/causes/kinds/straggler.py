"""One rank keeps the others waiting. It is the one that waits least."""

import statistics
from collections import defaultdict

from slowbook.quantities import seconds
from slowbook.records.location import Location
from slowbook_diagnose.causes.cause import Found, Rule
from slowbook_diagnose.profile import thresholds
from slowbook_diagnose.profile.inside.timeline import WAITING
from slowbook_diagnose.profile.measurements import Measurements, busiest


@Rule("straggler", least_share=0.1, see_also=("rank_straggler",))
def straggler(measured: Measurements) -> Found | None:
    """Find a rank that keeps the others waiting, and the line where it is slower."""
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
    if work > thresholds.MORE_WORK:
        told += f" Its model's input is {work:.1f}× as large as theirs."
    elif own[line] < thresholds.LINE_STANDS_OUT * usual[line] * _rest_slower(
        own, usual, line, slower
    ):
        if theirs - measured.waiting < thresholds.UNEXPLAINED_WAITING:
            return None
        told += " Its other lines are slower too."
    if measured.account.share_of(
        lambda p: p.location == line and p.is_fetch and line == p.loop_line
    ):
        loading = (each for each in measured.lines("worker") if not each.location.in_library)
        line = busiest(loading) or line
    share = theirs - measured.waiting
    sentence = (
        f"rank {measured.recording.rank} keeps the others waiting for {share:.0%} of the time"
    )
    return Found(share, line, "", told, sentence, rank=measured.recording.rank, is_clear=True)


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
