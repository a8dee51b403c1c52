"""What came of every fix that was considered."""

import math
from collections import defaultdict

from slowbook.explain import wording
from slowbook.records.findings import Ratio
from slowbook_diagnose.diagnosis.reporting.outcome import Benchmarked
from slowbook_diagnose.fixes.proposal import Proposal
from slowbook_diagnose.fixes.trying.quick_tests import NO_GAIN, WORTH_KEEPING, QuickResults
from slowbook_diagnose.pages.rows import TriedFixRow

CLEAR_LOSS = 1.5  # a time ratio that counts as slower even from too few rounds for an interval
CANNOT_WRITE = "No patch, because slowbook cannot write the fix that it confirmed."
# The report has a sentence of its own for a fix with one of these outcomes.
PATCHED, FLAGGED, SUGGESTED = "in the patch", "in the flags", "suggested"
UNWRITTEN, UNCONFIRMED = "confirmed, but not written", "not confirmed in fresh processes"


class TriedFixes:
    """Every fix that was considered, with its time ratio and outcome, fastest first."""

    def __init__(
        self, fixes: list[Proposal], quick: QuickResults, tried: list[Benchmarked]
    ) -> None:
        considered = {fix.change: fix for fix in [*fixes, *(fix for fix, _ in quick.unsafe)]}
        self._outcomes = {name: _outcome(fix, quick, tried) for name, fix in considered.items()}
        self.rows: list[TriedFixRow] = []
        for change, (kind, reason) in self._outcomes.items():
            result, text = quick.results.get(change), f"{kind}: {reason}" if reason else kind
            ratio, low, high = (
                (result.time_ratio, result.low, result.high) if result else [None] * 3
            )
            row = TriedFixRow(change=change, time_ratio=ratio, low=low, high=high, outcome=text)
            self.rows.append(row)
        self.rows.sort(key=lambda row: row["time_ratio"] or math.inf)

    def why_no_patch(self, precision: float) -> str:
        """Return a sentence on why there is no patch, with what came of each fix."""
        if not self.rows:
            return "No patch, because none of slowbook's fixes applies to this job."
        by_kind: dict[str, list[str]] = defaultdict(list)
        for row in self.rows:
            kind, reason = self._outcomes[row["change"]]
            needs_reason = reason and kind != SUGGESTED  # a later sentence gives its risk
            by_kind[kind].append(f"{_name(row)} ({reason})" if needs_reason else _name(row))
        wanted = f"both safe and {100 * precision:g}% faster"
        text = f"No patch, because no fix was confirmed to be {wanted}."
        return text + "".join(f" {k.capitalize()}: {'; '.join(by_kind[k])}." for k in by_kind)

    def other_gains(self) -> list[str]:
        """Return a sentence on fixes that won a quick test, but were not patched or suggested."""
        gains = []
        for row in self.rows:
            ratio, (kind, _) = row["time_ratio"], self._outcomes[row["change"]]
            is_told = kind in (PATCHED, FLAGGED, SUGGESTED, UNWRITTEN, UNCONFIRMED)
            if ratio and ratio < WORTH_KEEPING and (row["high"] or 0) < 1 and not is_told:
                gain = wording.speed_up(Ratio(time_ratio=ratio, low=row["low"], high=row["high"]))
                gains.append(f"{_name(row)} was {gain}")
        return (
            [f"Not advised, but faster in a quick A/B test: {'; '.join(gains)}."] if gains else []
        )


def _name(row: TriedFixRow) -> str:
    """Return a fix's name, for use in a sentence."""
    return row["change"].replace("; ", " with ")


def _outcome(fix: Proposal, quick: QuickResults, tried: list[Benchmarked]) -> tuple[str, str]:
    """Return what became of a fix, such as "in the patch" or "no gain", and any reason."""
    for outcome in tried:
        for suggested in outcome.suggested:
            if suggested.change == fix.change:
                return SUGGESTED, suggested.risk
        if fix.change not in (chosen.change for chosen in outcome.chosen.fixes):
            continue
        if not outcome.confirmed:
            return UNCONFIRMED, ""
        if obstacle := outcome.fixing.obstacle(fix):
            return UNWRITTEN, obstacle
        return PATCHED if outcome.fixing.patch([fix]).sources() else FLAGGED, ""
    for unsafe, why in quick.unsafe:
        if unsafe.change == fix.change:
            return "unsafe", why
    result, why_left = quick.results.get(fix.change), quick.untried.get(fix.change)
    if not result:
        return "not tried", why_left or "the diagnosis ended first"
    if why_left:
        return "not tested further", why_left
    low, high = result.low or 0.0, result.high or math.inf
    if fix in quick.suggested and high < 1:
        return SUGGESTED, ""
    if low > 1 or (result.low is None and result.time_ratio >= CLEAR_LOSS):
        return "slower", ""
    if result.time_ratio < WORTH_KEEPING and any(
        fix.group == chosen.group != "" for outcome in tried for chosen in outcome.chosen.fixes
    ):
        return "another change to the same thing was kept", ""
    if low < 1 - quick.precision and high >= 1:
        return "undecided", ""
    return "too little to confirm" if high < 1 else NO_GAIN, ""
