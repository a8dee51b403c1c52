"""Find a job's causes in its measurements, and divide the time among them."""

from collections.abc import Iterator

from slowbook.quantities import seconds
from slowbook_diagnose.causes.cause import LEAST_SHARE, Found, Rule, all_rules
from slowbook_diagnose.profile import thresholds
from slowbook_diagnose.profile.account import MODEL
from slowbook_diagnose.profile.inside.recording import own_failure
from slowbook_diagnose.profile.measurements import Measurements
from slowbook_diagnose.traces.causes import WITHIN_COMPUTING
from slowbook_diagnose.training.inside.outline import STARTUP

COMPUTE = "compute"  # the verdict on a job that is mostly arithmetic. It has no rule


def weighed(measured: Measurements) -> tuple[list[Found], dict[str, str]]:
    """Return each cause with a share worth fixing, largest first, and why any rule failed."""
    clear, failed, account = dict[Rule, Found](), {}, measured.account
    for find, rule in all_rules().items():
        try:
            found = find(measured)
        except Exception as error:  # one rule must not lose the others' answers
            failed[f"the rule for {rule.kind}"] = own_failure(error)
            continue
        if found and found.share >= rule.least_share:
            where = found.where or account.hottest(*rule.phases) or account.hottest()
            clear[rule] = found._replace(
                kind=rule.kind,
                where=where,
                phases=found.phases or rule.phases or account.phases_of(where),
                part_of_run=found.part_of_run or measured.steady_part,
            )
    causes = [_with_its_lines_share(measured, each) for each in _without_overlap(measured, clear)]
    causes.sort(key=lambda found: (_is_a_symptom(found), -found.share_of_run))
    if account.traced:  # a way to shorten the computing comes after the time that is lost
        causes.sort(key=lambda found: found.kind in WITHIN_COMPUTING)
    return causes, failed


def _without_overlap(measured: Measurements, causes: dict[Rule, Found]) -> Iterator[Found]:
    """Divide the measured time among the causes, so that none of it is counted twice.

    Each takes its time from its own phases. The specific causes go first. Two of those in one
    phase multiply, so the second gets its part of what is left. A general one gets the rest.
    """
    waiting = measured.share(measured.wait)
    unsampled = {"data": waiting, "forward": 1 - waiting}
    whole = measured.account.shares_by(lambda place: place.phase) or unsampled
    left = dict(whole)

    def turn(rule: Rule) -> tuple[bool, bool, bool, float]:
        """Return a sort key for the order in which causes take their time."""
        found = causes[rule]
        return not found.is_traced, _is_a_symptom(found), rule.is_general, -found.share

    for rule in sorted(causes, key=turn):
        found = causes[rule]
        if found.kind == STARTUP or not found.share:  # it is no part of a step
            yield found
            continue
        phases = (
            [phase for phase in found.phases if phase in whole] if found.phases else list(whole)
        )
        own, own_left = (sum(shares[phase] for phase in phases) for shares in (whole, left))
        share = found.share
        if _is_a_symptom(found):  # it stands only where no other cause has the time
            share = min(share, own) if own_left == own else 0.0
        elif own and not found.is_traced:
            share = share - (own - own_left) if rule.is_general else share * own_left / own
        share = min(share, sum(left.values()))
        if share and share >= min(found.share - 1e-9, max(rule.least_share, LEAST_SHARE)):
            # A busy loader, for one, slows the other phases too.
            _take(left, list(left), _take(left, phases, share))
            yield found._replace(share=share)


def _take(left: dict[str, float], phases: list[str], share: float) -> float:
    """Take a share from these phases, in proportion. Return the part that they did not have."""
    available = sum(left[phase] for phase in phases)
    for phase in phases if available else ():
        left[phase] *= max(0.0, 1 - share / available)
    return max(0.0, share - available)


def _is_a_symptom(found: Found) -> bool:
    """Say whether a cause is only page faults, which follow from another line's large tensors."""
    return found.kind == "allocator" and not found.is_traced


def _with_its_lines_share(measured: Measurements, found: Found) -> Found:
    """Add the line's own share to a cause, if that is much smaller than the cause's."""
    own = measured.account.own_share(found.where)
    is_known = found.where and measured.account.step_seconds and not found.sentence
    is_part = is_known and found.share - own >= thresholds.SURPRISE
    return found._replace(line_share=own) if is_part else found


def judged(measured: Measurements, causes: list[Found], confirmed: bool = False) -> list[Found]:
    """Return the causes to report, with `compute` first if the job is mostly arithmetic.

    With no cause, and too little arithmetic, the list is empty.
    """
    share = arithmetic_share(measured)
    part_of_computing = WITHIN_COMPUTING if measured.account.traced else ()
    losses = [each for each in causes if each.kind not in part_of_computing]
    has_clear_cause = any(
        (each.share >= thresholds.CLEAR_SHARE or each.is_clear) and not _is_a_symptom(each)
        for each in losses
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
    where = measured.account.hottest("forward", "backward")
    evidence = f"{how} for {share:.0%} of the time.{measured.account.within(where, 'forward')}"
    # What another cause has claimed of the model's time is not counted again.
    claimed = sum(each.share for each in losses if set(each.phases) & set(MODEL))
    share = min(share, measured.account.share(*MODEL) - claimed)
    share = max(0.0, min(share, 1 - sum(each.share for each in losses if each.kind != STARTUP)))
    said = f"{share:.0%} of the time is the model's own arithmetic"
    if (types := measured.evidence.calls.product_types) not in ([], ["float32"]):
        said += f", in {' and '.join(types)}"
    compute = Found(share, where, "", evidence, said, COMPUTE, part_of_run=measured.steady_part)
    return [compute, *causes]


def arithmetic_share(measured: Measurements) -> float:
    """Return the share of the time in which the model computes on large tensors."""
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


def account_in_words(measured: Measurements) -> str:
    """Describe a step's time by phase, for each rank."""
    opening = f"A step takes {seconds(measured.whole)}"
    if len(measured.ranks) == 1:
        return f"{opening}: {_phases_in_words(measured)}."
    ranks = (f"Rank {each.recording.rank}: {_phases_in_words(each)}." for each in measured.ranks)
    return "\n".join([f"{opening}, on {len(measured.ranks)} ranks.", *ranks])


def _phases_in_words(measured: Measurements) -> str:
    """List one rank's phases with their shares."""
    shares = measured.account.shares_by(lambda place: place.phase)
    return ", ".join(f"{phase} {share:.0%}" for phase, share in shares.items() if share >= 0.005)
