"""What came of every lever."""

from slowbook.diagnose.fixes.candidate import Candidate
from slowbook.diagnose.reporting.outcome import Tried
from slowbook.diagnose.trying.screening import NO_GAIN, WORTH_KEEPING, Screened
from slowbook.records.findings import Lever


def rows(fixes: list[Candidate], screened: Screened, tried: list[Tried]) -> list[Lever]:
    found = []
    for change, fix in {f.change: f for f in [*fixes, *(f for f, _ in screened.unsafe)]}.items():
        result, outcome = screened.results.get(change), _outcome(fix, screened, tried)
        ratio, low, high = (result.time_ratio, result.low, result.high) if result else [None] * 3
        found.append(Lever(change=change, time_ratio=ratio, low=low, high=high, outcome=outcome))
    return sorted(found, key=lambda row: row["time_ratio"] or float("inf"))


def _outcome(fix: Candidate, screened: Screened, tried: list[Tried]) -> str:
    for each in (each for each in tried if fix in each.chosen.fixes):
        if not each.confirmed:
            return "not confirmed in fresh processes"
        if fix.risk:
            return f"offered apart: it could change the job {fix.risk}"
        if obstacle := each.fixing.obstacle(fix):
            return f"confirmed, but not written: {obstacle}"
        return "in the patch" if each.fixing.patch([fix]).sources() else "in the flags"
    for _, why in (each for each in screened.unsafe if each[0].change == fix.change):
        return f"{'left out' if 'could not' in why else 'unsafe'}: {why}"
    if not (result := screened.results.get(fix.change)):
        return f"not tried: {screened.untried.get(fix.change, 'the diagnosis did not come to it')}"
    if fix in screened.gaining_apart and (result.high or 1) < 1:
        return "for you to write" if fix.is_for_author else "offered apart"
    if fix in screened.winners:
        return "too little to confirm"
    if result.time_ratio >= WORTH_KEEPING:
        return NO_GAIN
    has_a_rival = fix.group and any(fix.group == each.group for each in screened.winners)
    return "another change to the same thing was kept" if has_a_rival else "no clear gain"
