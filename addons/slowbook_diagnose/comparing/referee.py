"""Check that a comparison's variants train the same, and time what lies outside their steps."""

import math

from slowbook.book import experiments
from slowbook.book.session import active
from slowbook.errors import BadInput
from slowbook.explain.comparison import Comparison
from slowbook.measure.arm import Arm
from slowbook.measure.bench import Bench
from slowbook.measure.rounds import shuffled
from slowbook.measure.statistics import FEWEST_PAIRS
from slowbook.measure.stopping import PairLoop, StoppingStatus, TimeAllowance
from slowbook.records.findings import ComparisonRow
from slowbook_diagnose.comparing import scope
from slowbook_diagnose.comparing.referee_result import RefereeResult
from slowbook_diagnose.comparing.rising import rising_lines
from slowbook_diagnose.comparing.run_times import EstimatedTimes, RunTimes
from slowbook_diagnose.training import coverage, verdicts, whole_run
from slowbook_diagnose.training.check import TrainingCheck
from slowbook_diagnose.training.inside.outline import STARTUP
from slowbook_diagnose.training.inside.records import FULL_RUN, OUT_OF_TIME, STOPPED, TrainingRun
from slowbook_diagnose.training.verdicts import RunPair

PAIRS_FOR_A_REGRESSION_CHECK = (
    6  # however small the budget. The interval of fewer is too wide even for 1.5×
)
NEGLIGIBLE_SHARE = 0.005  # of the steps' time. If all else takes less, it is not timed again


def referee(comparison: Comparison) -> RefereeResult:
    """Check whether a comparison's variants train the same, by full runs if they fit the budget.

    If the comparison has a slowdown limit, the result's `gate` says whether the regression check
    passed, judged on as much of the job as could be run.
    """
    if not isinstance(comparison, Comparison):
        raise BadInput("Pass what compare() returned.")
    state, experiment = active()[0], comparison.experiment
    baseline, *candidates = arms = [arm.but(arm.label) for arm in experiment.arms]
    for arm in arms:
        arm.span = experiment.spans.get(arm.label, arm.span)
    is_regression_check, reached = comparison.gate is not None, scope.steps_reached(experiment)
    check = TrainingCheck(state.bench, baseline, safe_steps=reached)
    checked = check.of(*candidates)
    times, doubts = dict[str, RunTimes](), dict[str, str]()
    for arm, row, judged in zip(candidates, comparison.rows(), checked.judged, strict=True):
        if state.bench.locate(arm).function or state.bench.quick:
            continue
        is_full = judged.original.kind == FULL_RUN and (
            judged.changed.reached_end or judged.changed.ending == OUT_OF_TIME
        )
        is_cheap = 2 * FEWEST_PAIRS * judged.original.seconds < check.seconds
        is_wanted = is_cheap or (judged.is_proven and state.values.get("require_same_training"))
        if is_full and (is_regression_check or is_wanted):
            times[arm.label] = RunTimes(row, len(candidates))
        elif is_regression_check and comparison.gate != "tripped":
            if doubt := _doubt(judged) or _rising_cost(check, arm, judged, reached):
                doubts[arm.label] = doubt
            if _has_more_than_steps(judged):
                times[arm.label] = _estimated_times(comparison, arm, row, judged, reached)
    _time_runs(check, state.bench, arms, times)
    for label in [label for label in times if len(times[label].runs) < FEWEST_PAIRS]:
        del times[label]
        if is_regression_check:
            doubts.setdefault(label, "a run that was to time more than its steps did not finish")
    result = RefereeResult(checked, comparison, times, doubts)
    if result.gate == "passed" or (result.gate == "undecided" and comparison.gate == "passed"):
        scope.require_all_measured(experiment, check.trials)
    return experiments.keep_result(result)


def _estimated_times(
    comparison: Comparison, arm: Arm, row: ComparisonRow, judged: RunPair, reached: int
) -> EstimatedTimes:
    """Return an empty estimator of a long job's total time, to which short runs can be added."""
    experiment = comparison.experiment
    ours, theirs = (
        experiment.counted(variant)[0].epoch_steps for variant in (experiment.arms[0], arm)
    )
    is_known = all(map(whole_run.has_known_length, (judged.original, judged.changed)))
    candidates, steps = len(experiment.arms) - 1, comparison.step_seconds(arm)
    return EstimatedTimes(row, candidates, steps, (ours, theirs), reached, is_known)


def _has_more_than_steps(judged: RunPair) -> bool:
    """Say whether either variant's run has work to time besides its steps.

    That is so if the run reached its end, or spent noticeable time outside its steps and start-up.
    """
    for run in (judged.original, judged.changed):
        if outline := whole_run.outline_of(run):
            rest = sum(part.seconds for part in outline.parts if part.kind != STARTUP)
            if run.reached_end or rest > NEGLIGIBLE_SHARE * run.seconds:
                return True
    return False


def _time_runs(
    check: TrainingCheck, bench: Bench, arms: list[Arm], times: dict[str, RunTimes]
) -> None:
    """Time full or dry runs of the baseline and each candidate, adding each pair to `times`.

    Stop when every candidate is shown to be over or under its slowdown limit, or time runs out.
    """
    baseline, *candidates = arms
    if not (undecided := [arm for arm in candidates if arm.label in times]):
        return
    seconds, fewest_pairs = bench.progress.budget, FEWEST_PAIRS
    if any(run_times.row.get("threshold") for run_times in times.values()):
        seconds = max(seconds, bench.progress.seconds_left())
        fewest_pairs = PAIRS_FOR_A_REGRESSION_CHECK
    loop = PairLoop(
        TimeAllowance(seconds, seconds, math.inf, fewest_pairs), bench.clock, bench.clock()
    )
    for _ in loop:
        runs = {arm.label: check.timed(arm) for arm in shuffled([baseline, *undecided])}
        loop.pairs += 1
        if loop.pairs == FEWEST_PAIRS:
            loop.began = bench.clock()
        for arm in list(undecided):
            pair, arm_times = (runs[baseline.label], runs[arm.label]), times[arm.label]
            if _came_far_enough(pair, arm_times):
                arm_times.add(*pair)
            limit = arm_times.row.get("threshold") or 1
            if (
                len(arm_times.runs) < loop.pairs
                or arm_times.estimate.outcome(limit) != "inconclusive"
            ):
                undecided.remove(arm)
        loop.stopping_status = StoppingStatus(decided=not undecided, precise=True)


def _came_far_enough(pair: tuple[TrainingRun, TrainingRun], times: RunTimes) -> bool:
    """Say whether a baseline run and a candidate run got far enough to compare their times.

    In full runs, a candidate that timed out still counts, as a lower bound.
    """
    baseline, candidate = pair
    if isinstance(times, EstimatedTimes):
        return not times.is_length_known or (baseline.reached_end and candidate.reached_end)
    return baseline.reached_end and (candidate.reached_end or candidate.ending == OUT_OF_TIME)


def _doubt(judged: RunPair) -> str:
    """Return why a candidate's partial run is too incomplete to pass a regression check, or ""."""
    original, changed = judged.original, judged.changed
    for run in (original, changed):
        if not run.coverage:
            return f"it is not known which lines ran, because {verdicts.why_it_ended(run)}"
    if missed := judged.changed_but_not_run:
        return f"changed code did not run, at {coverage.in_words(missed)}"
    is_cut_short = changed.ending not in (original.ending, OUT_OF_TIME) and not changed.reached_end
    if is_cut_short or (changed.ending == STOPPED and changed.steps < original.steps):
        return f"it ended sooner than the baseline, because {verdicts.why_it_ended(changed)}"
    return ""


def _rising_cost(check: TrainingCheck, arm: Arm, judged: RunPair, reached: int) -> str:
    """Time a candidate's changed lines in one more run, and return a message if they get slower.

    Return an empty string if their cost does not rise as the job goes on.
    """
    pieces, lines = dict[str, coverage.Piece](), dict[str, list[int]]()
    for piece in coverage.differing(judged.changed.coverage, judged.original.coverage):
        for line in range(piece.where.line, piece.last_line + 1):
            pieces[f"{piece.where.path}:{line}"] = piece
            lines.setdefault(piece.where.path, []).append(line)
    rising = rising_lines(check.timed(arm, lines), reached) if lines else []
    places = coverage.in_words(pieces[line] for line in rising) if rising else ""
    return places and f"the cost of the changed code at {places} rises as the job goes on"
