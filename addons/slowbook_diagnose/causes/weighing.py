"""Find the causes of a job's slowness in its measurements, and divide the time among them."""

from collections.abc import Iterator

from slowbook.quantities import seconds
from slowbook_diagnose.causes.cause import LEAST_SHARE, Found, Rule, all_rules
from slowbook_diagnose.profile import thresholds
from slowbook_diagnose.profile.breakdown import MODEL
from slowbook_diagnose.profile.inside.recording import own_failure
from slowbook_diagnose.profile.measurements import Measurements
from slowbook_diagnose.traces.causes import WITHIN_COMPUTING
from slowbook_diagnose.training.inside.outline import STARTUP

COMPUTE = "compute"  # the verdict on a job that is mostly arithmetic. It has no rule


def find_causes(measured: Measurements) -> tuple[list[Found], dict[str, str]]:
    """Return the causes of slowness that are worth fixing, largest first.

    Also return the error of each rule (a function that looks for one cause) that failed.
    """
    clear, failed, breakdown = dict[Rule, Found](), {}, measured.breakdown
    for find, rule in all_rules().items():
        try:
            cause = find(measured)
        except Exception as error:  # one rule must not lose the others' answers
            failed[f"the rule for {rule.kind}"] = own_failure(error)
            continue
        if cause and cause.share >= rule.least_share:
            where = cause.where or breakdown.hottest(*rule.phases) or breakdown.hottest()
            clear[rule] = cause._replace(
                kind=rule.kind,
                where=where,
                phases=cause.phases or rule.phases or breakdown.phases_of(where),
                part_of_run=cause.part_of_run or measured.steady_part,
            )
    causes = [
        _with_its_lines_share(measured, share_left)
        for share_left in _without_overlap(measured, clear)
    ]
    causes.sort(key=lambda cause: (_is_a_symptom(cause), -cause.share_of_run))
    if breakdown.traced:  # a way to shorten the computing comes after the time that is lost
        causes.sort(key=lambda cause: cause.kind in WITHIN_COMPUTING)
    return causes, failed


def _without_overlap(measured: Measurements, causes: dict[Rule, Found]) -> Iterator[Found]:
    """Yield the causes of slowness with their shares reduced, so that no time is counted twice.

    Each cause takes its time from its own phases. The specific causes go first. Two of those in one
    phase multiply, so the second gets its part of what is left. A general cause, which describes a
    whole phase, gets the rest.
    """
    waiting = measured.share(measured.wait)
    unsampled = {"data": waiting, "forward": 1 - waiting}
    whole = measured.breakdown.shares_by(lambda place: place.phase) or unsampled
    left = dict(whole)

    def priority(rule: Rule) -> tuple[bool, bool, bool, float]:
        """Return a sort key for the order in which causes claim their share of the step time."""
        cause = causes[rule]
        return not cause.is_traced, _is_a_symptom(cause), rule.is_general, -cause.share

    for rule in sorted(causes, key=priority):
        finding = causes[rule]
        if finding.kind == STARTUP or not finding.share:  # it is no part of a step
            yield finding
            continue
        phases = (
            [phase for phase in finding.phases if phase in whole] if finding.phases else list(whole)
        )
        phase_share, own_left = (sum(shares[phase] for phase in phases) for shares in (whole, left))
        share = finding.share
        if _is_a_symptom(finding):  # it stands only where no other cause has the time
            share = min(share, phase_share) if own_left == phase_share else 0.0
        elif phase_share and not finding.is_traced:
            share = (
                share - (phase_share - own_left)
                if rule.is_general
                else share * own_left / phase_share
            )
        share = min(share, sum(left.values()))
        if share and share >= min(finding.share - 1e-9, max(rule.least_share, LEAST_SHARE)):
            # A busy loader, for one, slows the other phases too.
            _take(left, list(left), _take(left, phases, share))
            yield finding._replace(share=share)


def _take(left: dict[str, float], phases: list[str], share: float) -> float:
    """Subtract `share` from the unclaimed time of `phases` in `left`, in proportion to each.

    Return the part of `share` that those phases could not cover.
    """
    available = sum(left[phase] for phase in phases)
    for phase in phases if available else ():
        left[phase] *= max(0.0, 1 - share / available)
    return max(0.0, share - available)


def _is_a_symptom(cause: Found) -> bool:
    """Say whether a cause is only page faults, which follow from another line's large tensors."""
    return cause.kind == "allocator" and not cause.is_traced


def _with_its_lines_share(measured: Measurements, cause: Found) -> Found:
    """Return a cause with `line_share` set, if its line takes far less time than the cause."""
    line_share = measured.breakdown.own_share(cause.where)
    is_known = cause.where and measured.breakdown.step_seconds and not cause.sentence
    is_part = is_known and cause.share - line_share >= thresholds.SURPRISE
    return cause._replace(line_share=line_share) if is_part else cause


def with_compute_verdict(
    measured: Measurements, causes: list[Found], confirmed: bool = False
) -> list[Found]:
    """Return the causes of slowness to report, with `compute` first if arithmetic dominates.

    With no cause, and too little arithmetic, the list is empty.
    """
    share = arithmetic_share(measured)
    part_of_computing = WITHIN_COMPUTING if measured.breakdown.traced else ()
    losses = [cause for cause in causes if cause.kind not in part_of_computing]
    has_clear_cause = any(
        (loss.share >= thresholds.CLEAR_SHARE or loss.is_clear) and not _is_a_symptom(loss)
        for loss in losses
    )
    if (
        confirmed
        or has_clear_cause
        or measured.waiting >= thresholds.CLEAR_SHARE
        or share < thresholds.MOSTLY_ARITHMETIC
    ):
        return [] if all(map(_is_a_symptom, causes)) else causes
    how = (
        "The GPU ran kernels"
        if measured.recording.on_gpu
        else "The model computed on large tensors"
    )
    where = measured.breakdown.hottest("forward", "backward")
    evidence = f"{how} for {share:.0%} of the time.{measured.breakdown.within(where, 'forward')}"
    # What another cause has claimed of the model's time is not counted again.
    claimed = sum(loss.share for loss in losses if set(loss.phases) & set(MODEL))
    share = min(share, measured.breakdown.share(*MODEL) - claimed)
    share = max(0.0, min(share, 1 - sum(loss.share for loss in losses if loss.kind != STARTUP)))
    text = f"{share:.0%} of the time is the model's own arithmetic"
    if (types := measured.evidence.calls.product_types) not in ([], ["float32"]):
        text += f", in {' and '.join(types)}"
    compute = Found(share, where, "", evidence, text, COMPUTE, part_of_run=measured.steady_part)
    return [compute, *causes]


def arithmetic_share(measured: Measurements) -> float:
    """Return the share of the time in which the model computes on large tensors."""
    breakdown = measured.breakdown
    if measured.recording.on_gpu and not breakdown.traced:
        return 0.0  # the host's times say nothing about the GPU's arithmetic
    if breakdown.operations or breakdown.traced:
        return breakdown.arithmetic_share(*MODEL)
    # A compiled job's calls are not followed, so the profiler's long operators stand for them.
    long = [
        operator
        for operator in measured.operators
        if operator.host_seconds > thresholds.LONG_CALL_SECONDS * operator.calls
    ]
    return min(measured.share(sum(pause.host_seconds for pause in long)), breakdown.share(*MODEL))


def breakdown_in_words(measured: Measurements) -> str:
    """Describe a step's time by phase, for each rank."""
    opening = f"A step takes {seconds(measured.whole)}"
    if len(measured.ranks) == 1:
        return f"{opening}: {_phases_in_words(measured)}."
    ranks = (f"Rank {rank.recording.rank}: {_phases_in_words(rank)}." for rank in measured.ranks)
    return "\n".join([f"{opening}, on {len(measured.ranks)} ranks.", *ranks])


def _phases_in_words(measured: Measurements) -> str:
    """Return text that lists one rank's phases, each with its share of the step time."""
    shares = measured.breakdown.shares_by(lambda place: place.phase)
    return ", ".join(f"{phase} {share:.0%}" for phase, share in shares.items() if share >= 0.005)
