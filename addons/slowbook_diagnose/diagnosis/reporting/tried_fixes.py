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


def rows(
    fixes: list[Proposal], quick_results: QuickResults, tried: list[Benchmarked]
) -> list[TriedFixRow]:
    """Return a row for each fix that was considered, with its ratio and outcome, best first."""
    table_rows = []
    for change, fix in {
        f.change: f for f in [*fixes, *(f for f, _ in quick_results.unsafe)]
    }.items():
        result, outcome = quick_results.results.get(change), _outcome(fix, quick_results, tried)
        ratio, low, high = (result.time_ratio, result.low, result.high) if result else [None] * 3
        table_rows.append(
            TriedFixRow(change=change, time_ratio=ratio, low=low, high=high, outcome=outcome)
        )
    return sorted(table_rows, key=lambda row: row["time_ratio"] or float("inf"))


def why_no_patch(rows: list[TriedFixRow], precision: float) -> str:
    """Return a sentence on why there is no patch, with what came of each fix."""
    if not rows:
        return "No patch, because none of slowbook's fixes applies to this job."
    changes: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        outcome = row["outcome"]
        has_advice = outcome.startswith("unsafe") or ": the time" in outcome
        changes[outcome if has_advice else outcome.partition(":")[0]].append(_name(row))
    text = (
        f"No patch, because no fix was confirmed to be both safe and {100 * precision:g}% faster."
    )
    for outcome, names in changes.items():
        kind, _, why = outcome.partition(": ")
        text += f" {kind.capitalize()}: {'; '.join(names)}" + (f" ({why})." if why else ".")
    return text


def other_gains(rows: list[TriedFixRow]) -> list[str]:
    """Return a sentence on fixes that were faster in a quick test, but not patched or suggested."""
    gains = []
    for row in rows:
        ratio = row["time_ratio"]
        is_told = row["outcome"].startswith(("in the", "suggested", "confirmed", "not confirmed"))
        if ratio and ratio < WORTH_KEEPING and (row["high"] or 0) < 1 and not is_told:
            gain = wording.speed_up(Ratio(time_ratio=ratio, low=row["low"], high=row["high"]))
            gains.append(f"{_name(row)} was {gain}")
    return [f"Not advised, but faster in a quick A/B test: {'; '.join(gains)}."] if gains else []


def _name(row: TriedFixRow) -> str:
    """Return a fix's name, for use in a sentence."""
    return row["change"].replace("; ", " with ")


def _outcome(fix: Proposal, quick_results: QuickResults, tried: list[Benchmarked]) -> str:
    """Return what became of a fix, such as "in the patch" or "no gain"."""
    for outcome in tried:
        for suggested in outcome.suggested:
            if suggested.change == fix.change:
                return f"suggested: {suggested.risk}"
        if fix.change not in (chosen.change for chosen in outcome.chosen.fixes):
            continue
        if not outcome.confirmed:
            return "not confirmed in fresh processes"
        if obstacle := outcome.fixing.obstacle(fix):
            return f"confirmed, but not written: {obstacle}"
        return "in the patch" if outcome.fixing.patch([fix]).sources() else "in the flags"
    for unsafe, why in quick_results.unsafe:
        if unsafe.change == fix.change:
            return f"unsafe: {why}"
    result, why_left = quick_results.results.get(fix.change), quick_results.untried.get(fix.change)
    if not result:
        return f"not tried: {why_left or 'the diagnosis ended first'}"
    if why_left:
        return f"not tested further: {why_left}"
    low, high = result.low or 0.0, result.high or math.inf
    if fix in quick_results.suggested and high < 1:
        return "suggested"
    if low > 1 or (result.low is None and result.time_ratio >= CLEAR_LOSS):
        return "slower"
    if result.time_ratio < WORTH_KEEPING and any(
        fix.group == chosen.group != "" for outcome in tried for chosen in outcome.chosen.fixes
    ):
        return "another change to the same thing was kept"
    if low < 1 - quick_results.precision and high >= 1:
        return "undecided"
    return "too little to confirm" if high < 1 else NO_GAIN
