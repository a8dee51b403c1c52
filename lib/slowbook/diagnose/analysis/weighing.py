"""From measurements to their causes. docs/diagnose.md gives the rules."""

from collections import defaultdict

from slowbook.diagnose.analysis import thresholds
from slowbook.diagnose.analysis.account import MODEL
from slowbook.diagnose.analysis.cause import Cause, Found, all_causes
from slowbook.diagnose.analysis.causes.repeated_work import RECOMPUTING
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.recording import own_failure
from slowbook.diagnose.timeline import HELD_OUT
from slowbook.quantities import seconds
from slowbook.records.findings import CauseRow
from slowbook.records.location import Location

# The kinds of cause that stand for the phases beside the model's own.
_KINDS = {"data": "input", HELD_OUT: "input", "validation": "validation", "other": "bookkeeping"}
COMPUTE = "compute"  # the verdict on a job that has earned it, and no cause of its own


def weighed(measured: Measurements) -> tuple[list[Found], dict[str, str]]:
    """Return each cause with a share worth fixing, largest first, and why any rule failed."""
    clear, failed, causes = dict[Cause, Found](), {}, []
    for cause in all_causes():
        try:
            found = cause.weigh(measured)
        except Exception as error:  # one rule must not lose the others' answers
            failed[f"the rule for {cause.kind}"] = own_failure(error)
            continue
        if found and found.share >= cause.least_share:
            clear[cause] = found._replace(part_of_run=found.part_of_run or measured.steady_part)
    for cause, found in clear.items():
        # Time that another cause explains is not counted twice.
        explained = sum(clear[other].share for other in clear if cause.kind in other.explains)
        if not explained or found.share - explained >= max(cause.least_share, Cause.least_share):
            causes.append(found._replace(share=found.share - explained))
    causes = [_with_its_lines_share(measured, each) for each in _joined(measured, causes)]
    return sorted(causes, key=lambda found: -found.share_of_run), failed


def _joined(measured: Measurements, causes: list[Found]) -> list[Found]:
    """One line may be slow in several phases. If it then costs more than any cause, it leads."""
    account = measured.account
    lines = account.shares_by(lambda place: place.location, *_KINDS)
    line, share = next(iter(lines.items()), (None, 0.0))
    by_phase = account.shares_by(lambda place: place.location == line and place.phase, *_KINDS)
    phases = {str(p): s for p, s in by_phase.items() if s >= thresholds.LEAST_STATEMENT_SHARE}
    # A line that only asks a library for batches, or starts a trainer, cannot be mended itself.
    is_its_own = not account.share_of(lambda p: p.location == line and p.phase in MODEL)
    is_its_own &= not account.share_of(lambda p: p.is_fetch and p.location == line == p.loop_line)
    largest = max([thresholds.CLEAR_SHARE, *(each.share for each in causes)])
    if len(phases) < 2 or share <= largest or not is_its_own:
        return causes
    listed = " and ".join(f"{part:.0%} in {phase}" for phase, part in phases.items())
    kinds = {_KINDS[p]: sum(s for q, s in phases.items() if _KINDS[q] == _KINDS[p]) for p in phases}
    kind = max(kinds, key=lambda each: (each == "input", kinds[each]))
    leading = Found(
        kind,
        share,
        line,
        "one line, added up over the phases,",
        f"It takes {listed}.{account.within(line, *phases)}",
        "make that line cheaper, which gains in all of those",
        part_of_run=measured.steady_part,
    )
    rest = [each._replace(share=each.share - kinds.get(each.kind, 0.0)) for each in causes]
    rest = [each for each in rest if each.kind != kind]
    return [leading, *(c for c in rest if c.kind not in kinds or c.share >= thresholds.CLEAR_SHARE)]


def _with_its_lines_share(measured: Measurements, found: Found) -> Found:
    own = measured.account.own_share(found.where)
    is_known = found.where and measured.account.step_seconds and not found.sentence
    is_part = is_known and found.share - own >= thresholds.SURPRISE
    return found._replace(line_share=own) if is_part else found


def judged(measured: Measurements, causes: list[Found], confirmed: bool = False) -> list[Found]:
    """Put `compute` first if the job has earned it. With no cause and no such proof, give none."""
    share = arithmetic_share(measured)
    losses = [each for each in causes if each.kind != "attention"]  # which is part of the computing
    has_clear_cause = any(each.share >= thresholds.CLEAR_SHARE or each.is_clear for each in losses)
    if (
        confirmed
        or has_clear_cause
        or measured.waiting >= thresholds.CLEAR_SHARE
        or share < thresholds.MOSTLY_ARITHMETIC
    ):
        return causes
    how = (
        "The GPU ran kernels"
        if measured.recording.on_gpu
        else "The model computed on large tensors"
    )
    where = measured.account.hottest("forward", "backward")
    evidence = f"{how} for {share:.0%} of the time.{measured.account.within(where, 'forward')}"
    said = f"{share:.0%} of the time is the model's own arithmetic"
    if (types := measured.evidence.calls.product_types) not in ([], ["float32"]):
        said += f", in {' and '.join(types)}"
    if where:
        said += f"; its busiest line takes {measured.account.own_share(where):.0%}"
    return [
        Found(COMPUTE, share, where, "", evidence, sentence=said, part_of_run=measured.steady_part),
        *causes,
    ]


def arithmetic_share(measured: Measurements) -> float:
    account = measured.account
    if measured.recording.on_gpu and not account.traced:
        return 0.0  # the host's times say nothing of it
    if account.operations or account.traced:
        return account.arithmetic_share(*MODEL)
    # A compiled job's calls are not followed, so the profiler's long operators stand for them.
    long = [
        each
        for each in measured.operators
        if each.host_seconds > thresholds.LONG_CALL_SECONDS * each.calls
    ]
    return min(measured.share(sum(each.host_seconds for each in long)), account.share(*MODEL))


def leading_operator(measured: Measurements) -> str:
    """Return a sentence on the one function of torch that takes most of a step, if one does."""
    account = measured.account
    seconds: dict[tuple[str, Location | None], float] = defaultdict(float)
    by_line: dict[Location | None, float] = defaultdict(float)
    # Under gradient checkpointing, a whole block's second pass counts as one call's backward.
    for each in () if account.traced or account.share_under(RECOMPUTING) else account.operations:
        seconds[each.name, each.place.location] += each.seconds + each.backward_seconds
        by_line[each.place.location] += each.seconds + each.backward_seconds
    # Following the calls slows them, so none is given more than its part of its line's samples.
    shares = {
        (name, line): min(measured.share(own), account.own_share(line) * own / by_line[line])
        for (name, line), own in seconds.items()
        if own
    }
    (name, line), share = max(shares.items(), key=lambda each: each[1], default=(("", None), 0.0))
    said = f"One operator, {name}, takes {share:.0%} of the time, at {line}."
    return said if share >= thresholds.LARGE_SHARE else ""


def sentence(cause: Found) -> str:
    said = cause.sentence or f"{cause.what} takes {cause.share:.0%} of the time"
    if cause.line_share is None:
        said = f"{said}, at {cause.where}." if cause.where else f"{said}."
    elif cause.line_share >= thresholds.LEAST_STATEMENT_SHARE:
        said += f". Start at {cause.where}, which itself takes {cause.line_share:.0%}."
    else:
        said += f". The line to change is {cause.where}."
    if cause.share - cause.share_of_run >= thresholds.SURPRISE:
        return f"{said} With its start-up and its end, that is {cause.share_of_run:.0%} of the run."
    return said


def account_in_words(measured: Measurements) -> str:
    opening = f"A step takes {seconds(measured.whole)}"
    if len(measured.ranks) == 1:
        return f"{opening}: {_phases_in_words(measured)}."
    ranks = (f"Rank {each.recording.rank}: {_phases_in_words(each)}." for each in measured.ranks)
    return "\n".join([f"{opening}, on {len(measured.ranks)} ranks.", *ranks])


def _phases_in_words(measured: Measurements) -> str:
    shares = measured.account.shares_by(lambda place: place.phase)
    return ", ".join(f"{phase} {share:.0%}" for phase, share in shares.items() if share >= 0.005)


def as_row(found: Found) -> CauseRow:
    where = str(found.where) if found.where else None
    row = CauseRow(kind=found.kind, share=found.share_of_run, where=where, evidence=found.evidence)
    saved = found.share_of_run * (found.gain or found.share) / (found.share or 1)
    row["ceiling"] = None if found.kind == COMPUTE else max(0.0, 1 - saved)
    if found.rank is not None:
        row["rank"] = found.rank
    return row
