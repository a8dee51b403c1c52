"""What came of every fix that was considered."""

import math
from collections import defaultdict

from slowbook.explain import wording
from slowbook.records.findings import Ratio
from slowbook_diagnose.diagnosis.reporting.outcome import Tried
from slowbook_diagnose.fixes.candidate import Candidate
from slowbook_diagnose.fixes.trying.screening import NO_GAIN, WORTH_KEEPING, Screened
from slowbook_diagnose.pages.rows import Lever

CLEAR_LOSS = 1.5  # a time ratio that counts as slower even from too few rounds for an interval
CANNOT_WRITE = "No patch, because slowbook cannot write the fix that it confirmed."


def rows(fixes: list[Candidate], screened: Screened, tried: list[Tried]) -> list[Lever]:
    """Return a row for each fix that was considered, with its ratio and outcome, best first."""
    found = []
    for change, fix in {f.change: f for f in [*fixes, *(f for f, _ in screened.unsafe)]}.items():
        result, outcome = screened.results.get(change), _outcome(fix, screened, tried)
        ratio, low, high = (result.time_ratio, result.low, result.high) if result else [None] * 3
        found.append(Lever(change=change, time_ratio=ratio, low=low, high=high, outcome=outcome))
    return sorted(found, key=lambda row: row["time_ratio"] or float("inf"))


def why_no_patch(rows: list[Lever], precision: float) -> str:
    """Return a sentence on why there is no patch, with what came of each fix."""
    if not rows:
        return "No patch, because none of slowbook's fixes applies to this job."
    changes: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        outcome = row["outcome"]
        has_remedy = outcome.startswith(("unsafe", "not tried: the time"))
        changes[outcome if has_remedy else outcome.partition(":")[0]].append(_name(row))
    said = (
        f"No patch, because no fix was confirmed to be both safe and {100 * precision:g}% faster."
    )
    for outcome, names in changes.items():
        kind, _, why = outcome.partition(": ")
        said += f" {kind.capitalize()}: {'; '.join(names)}" + (f" ({why})." if why else ".")
    return said


def other_gains(rows: list[Lever]) -> list[str]:
    """Return a sentence on the gains that were measured, and are neither patched nor suggested."""
    gains = []
    for row in rows:
        ratio = row["time_ratio"]
        is_told = row["outcome"].startswith(("in the", "suggested", "confirmed", "not confirmed"))
        if ratio and ratio < WORTH_KEEPING and (row["high"] or 0) < 1 and not is_told:
            gain = wording.speed_up(Ratio(time_ratio=ratio, low=row["low"], high=row["high"]))
            gains.append(f"{_name(row)} was {gain}")
    return [f"Not advised, but faster in a quick A/B test: {'; '.join(gains)}."] if gains else []


def _name(row: Lever) -> str:
    """Return a fix's name, for use in a sentence."""
    return row["change"].replace("; ", " with ")


def _outcome(fix: Candidate, screened: Screened, tried: list[Tried]) -> str:
    """Return what became of a fix, such as "in the patch" or "no gain"."""
    for each in tried:
        for suggested in (own for own in each.suggested if own.change == fix.change):
            return f"suggested: {suggested.risk}"
        if fix.change not in (own.change for own in each.chosen.fixes):
            continue
        if not each.confirmed:
            return "not confirmed in fresh processes"
        if obstacle := each.fixing.obstacle(fix):
            return f"confirmed, but not written: {obstacle}"
        return "in the patch" if each.fixing.patch([fix]).sources() else "in the flags"
    for _, why in (each for each in screened.unsafe if each[0].change == fix.change):
        return f"unsafe: {why}"
    if not (result := screened.results.get(fix.change)) or fix.change in screened.untried:
        return f"not tried: {screened.untried.get(fix.change, 'the diagnosis did not come to it')}"
    low, high = result.low or 0.0, result.high or math.inf
    if fix in screened.gaining_apart and high < 1:
        return "suggested"
    if low > 1 or (result.low is None and result.time_ratio >= CLEAR_LOSS):
        return "slower"
    if result.time_ratio < WORTH_KEEPING and any(
        fix.group == own.group != "" for each in tried for own in each.chosen.fixes
    ):
        return "another change to the same thing was kept"
    if low < 1 - screened.precision and high >= 1:
        return "undecided"
    return "too little to confirm" if high < 1 else NO_GAIN
