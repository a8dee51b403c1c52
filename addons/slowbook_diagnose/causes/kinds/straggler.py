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
    others = [rank for rank in measured.ranks if rank is not measured]
    if not others:
        return None
    theirs = statistics.fmean(other.waiting for other in others)
    rank_lines, usual = _by_line([measured]), _by_line(others)
    if not rank_lines or theirs <= measured.waiting:
        return None
    line = max(rank_lines, key=lambda at: rank_lines[at] - usual[at])
    slower = sum(rank_lines.values()) / max(sum(usual.values()), 1e-9)
    their_input = statistics.fmean(other.evidence.calls.input_elements for other in others)
    work = measured.evidence.calls.input_elements / their_input if their_input else 1.0
    text = (
        f"The other ranks wait {theirs:.0%} of the time, and rank {measured.recording.rank} "
        f"{measured.waiting:.0%}. That line takes {seconds(rank_lines[line])} of a step there, "
        f"against {seconds(usual[line]) if usual[line] else 'nothing'} on the others."
    )
    if work > thresholds.MORE_WORK:
        text += f" Its model's input is {work:.1f}× as large as theirs."
    elif rank_lines[line] < thresholds.LINE_STANDS_OUT * usual[line] * _rest_slower(
        rank_lines, usual, line, slower
    ):
        if theirs - measured.waiting < thresholds.UNEXPLAINED_WAITING:
            return None
        text += " Its other lines are slower too."
    if measured.breakdown.share_of(
        lambda p: p.location == line and p.is_fetch and line == p.loop_line
    ):
        loading = (
            line_time for line_time in measured.lines("worker") if not line_time.location.in_library
        )
        line = busiest(loading) or line
    share = theirs - measured.waiting
    sentence = (
        f"rank {measured.recording.rank} keeps the others waiting for {share:.0%} of the time"
    )
    return Found(share, line, "", text, sentence, rank=measured.recording.rank, is_clear=True)


def _by_line(ranks: list[Measurements]) -> dict[Location, float]:
    """Return the seconds per step at each source line, averaged over `ranks`.

    Communication and waiting for other ranks are left out.
    """
    line_shares: dict[Location, float] = defaultdict(float)
    for rank in ranks:
        for place, spent in rank.breakdown.seconds.items():
            if place.location and place.phase not in ("communication", WAITING):
                line_shares[place.location] += spent / len(ranks)
    return line_shares


def _rest_slower(
    rank_lines: dict[Location, float], usual: dict[Location, float], line: Location, overall: float
) -> float:
    """Return a slow rank's time divided by the other ranks', on all source lines but `line`.

    Return `overall` if those lines take too little time to compare.
    """
    ours, theirs = sum(rank_lines.values()) - rank_lines[line], sum(usual.values()) - usual[line]
    return ours / theirs if theirs > 0.1 * sum(usual.values()) else overall
