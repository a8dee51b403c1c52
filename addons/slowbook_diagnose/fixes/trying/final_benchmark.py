"""The final benchmark: time chosen fixes against the original, in fresh pairs of processes."""

from slowbook.explain import finding, wording
from slowbook.explain.comparison import Comparison, Question
from slowbook.measure.stopping import StoppingStatus, TimeAllowance
from slowbook.measure.trials import Experiment, Trial
from slowbook_diagnose.fixes.proposal import Proposal
from slowbook_diagnose.fixes.trying.fixing import Fixer
from slowbook_diagnose.profile.context import Context

USUAL_PAIRS, FEWEST_PAIRS, LEAST_SECONDS = 8, 4, 35


def benchmark(
    fixing: Fixer, chosen: list[Proposal], earlier: list[Proposal], trial: Trial, part: float
) -> Comparison:
    """Time the job with and without the `chosen` fixes, in fresh pairs of processes.

    `part` is the fraction of the remaining time to use. Both variants have the `earlier` fixes.
    `trial` is an earlier trial of the job, which shows how long it takes to start.
    """
    context, bench, fixes = fixing.context, fixing.context.bench, [*earlier, *chosen]
    steps, warmup = fixing.amounts(fixes, trial.startup_seconds)
    pair_seconds = 2 * (trial.startup_seconds + (steps + warmup) * fixing.measured.whole)
    allowance = time_allowance(context, pair_seconds, part)
    arms = fixing.arm(earlier), fixing.arm(fixes)
    if earlier:  # its gain is then not that of all the fixes together
        arms[1].label = "; ".join(fix.change for fix in chosen) + ", on top of the patch"
    question = Question(
        "the suggestion" if chosen[0].risk else "the fix",
        role="fix",
        unit="step",
        precision=context.precision,
        threshold=1 - context.precision,
        device=wording.device(wording.device_name(trial.facts.device)),
        quick=bench.quick,
    )

    def stopping_status(so_far: Experiment) -> StoppingStatus:
        """Say whether the benchmark can stop: it is decided, or 8 pairs confirm a speed-up."""
        comparison = Comparison(so_far, question)
        # A small gain's interval may exclude 1, yet never exclude the precision.
        is_confirmed = finding.fixes([comparison], context.precision)
        if is_confirmed and len(so_far.counted_rounds) >= USUAL_PAIRS:
            return StoppingStatus(decided=True, precise=True)
        return comparison.stopping_status()

    separately = ""
    if fixing.measured.workers or any((fix.overrides or {}).get("num_workers") for fix in fixes):
        # The check for interleaving would fail, and cost six launches.
        separately = "a loader has workers"
    experiment = bench.compare(
        question.name, arms, allowance, stopping_status, steps, warmup, separately=separately
    )
    return Comparison(experiment, question)


def time_allowance(context: Context, pair_seconds: float, part: float) -> TimeAllowance:
    """Return a benchmark's time limits. While undecided, it may use the rest of the budget."""
    progress = context.bench.progress
    left = max(progress.budget_left(), 0.1 * progress.budget) * part
    usual = min(max(USUAL_PAIRS * pair_seconds, LEAST_SECONDS), left)
    if context.has_budget:
        return TimeAllowance(usual, left, left)
    # A job that is slow to start goes beyond the usual time, or it would get no interval.
    least = min((FEWEST_PAIRS + 1) * pair_seconds, progress.ceiling / 2 * part)
    return TimeAllowance(max(usual, least), max(left, least), max(left, least))
