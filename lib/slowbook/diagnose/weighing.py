"""From an observation to its causes. docs/diagnose.md gives the rules."""

from slowbook.diagnose.account import MODEL
from slowbook.diagnose.cause import Candidate, Found, all_causes
from slowbook.diagnose.observation import Observation
from slowbook.explain import wording
from slowbook.records.findings import CauseRow

LEAST_GAIN = 0.04  # predicted, for a fix to be tried
# A smaller share can be the machine's drift, or a cost that no change would remove.
CLEAR_SHARE = 0.15
ALWAYS_CLEAR = ("growth", "straggler")
MOSTLY_ARITHMETIC = 0.6  # of all the time, spent on the model's own arithmetic
LONG_CALL_SECONDS = 30e-6


def weighed(seen: Observation) -> tuple[list[Found], list[Candidate]]:
    """Return each cause with a share worth fixing, largest first, and the fixes worth trying."""
    asked = all_causes()
    weights = {cause: cause.weigh(seen, seen.job.evidence.get(cause.kind)) for cause in asked}
    clear = {c: found for c, found in weights.items() if found and found.share >= c.least_share}
    causes, fixes = [], dict[str, Candidate]()
    for cause in asked:
        found = clear.get(cause)
        # Time that another cause explains is not counted twice.
        explained = sum(clear[other].share for other in clear if cause.kind in other.explains)
        if found and explained:
            share = found.share - explained
            found = found._replace(share=share) if share >= max(cause.least_share, 0.08) else None
        causes += [found] if found else []
        for fix in cause.fixes(seen, seen.job.evidence.get(cause.kind), found):
            fixes.setdefault(fix.change, fix._replace(kind=cause.kind))
    # A small gain is a larger part of what the other fixes leave.
    ratios = [fix.predicted_time_ratio or 1 for fix in fixes.values() if not fix.is_apart]
    worth_trying = [
        fix
        for fix in fixes.values()
        if 1 - (fix.predicted_time_ratio or 0)
        > LEAST_GAIN * (1 if fix.group else min([1, *ratios]))
    ]
    return sorted(causes, key=lambda found: -found.share), worth_trying


def judged(seen: Observation, causes: list[Found], confirmed: bool = False) -> list[Found]:
    """Put `compute` first if the job has earned it. With no cause and no such proof, give none."""
    share = arithmetic_share(seen)
    has_clear_cause = any(each.share >= CLEAR_SHARE or each.kind in ALWAYS_CLEAR for each in causes)
    if confirmed or has_clear_cause or seen.waiting >= CLEAR_SHARE or share < MOSTLY_ARITHMETIC:
        return causes
    how = "The GPU ran kernels" if seen.job.on_gpu else "The model computed on large tensors"
    where = seen.account.hottest("forward", "backward")
    evidence = f"{how} for {share:.0%} of the time.{seen.account.within(where, 'forward')}"
    said = f"{share:.0%} of the time is the model's own arithmetic"
    if where:
        said += (
            f"; its busiest line takes {seen.account.share_of(lambda p: p.location == where):.0%}"
        )
    return [Found("compute", share, where, "", evidence, sentence=said), *causes]


def arithmetic_share(seen: Observation) -> float:
    account = seen.account
    if seen.job.on_gpu:
        return min(seen.share(seen.gpu_busy_seconds or 0.0), account.share(*MODEL))
    if account.operations:
        return account.arithmetic_share(*MODEL)
    # A compiled job's calls are not followed, so the profiler's long operators stand for them.
    long = [each for each in seen.operators if each.host_seconds > LONG_CALL_SECONDS * each.calls]
    return min(seen.share(sum(each.host_seconds for each in long)), account.share(*MODEL))


def sentence(cause: Found) -> str:
    said = cause.sentence or f"{cause.what} takes {cause.share:.0%} of the time"
    return f"{said}, at {cause.where}." if cause.where else f"{said}."


def account_in_words(seen: Observation) -> str:
    opening = f"A step takes {wording.seconds(seen.whole)}"
    if len(seen.ranks) == 1:
        return f"{opening}: {_phases_in_words(seen)}."
    ranks = (f"Rank {each.job.rank}: {_phases_in_words(each)}." for each in seen.ranks)
    return "\n".join([f"{opening}, on {len(seen.ranks)} ranks.", *ranks])


def _phases_in_words(seen: Observation) -> str:
    shares = seen.account.shares_by(lambda place: place.phase)
    return ", ".join(f"{phase} {share:.0%}" for phase, share in shares.items() if share >= 0.005)


def as_row(found: Found) -> CauseRow:
    where = str(found.where) if found.where else None
    row = CauseRow(kind=found.kind, share=found.share, where=where, evidence=found.evidence)
    if found.rank is not None:
        row["rank"] = found.rank
    return row
