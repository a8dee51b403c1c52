"""Judge the arms of a comparison over their whole runs: for their time, and for their training."""

from slowbook.book import experiments
from slowbook.book.session import active
from slowbook.book.training import TrainingCheck
from slowbook.errors import BadInput
from slowbook.explain import scope, whole_run
from slowbook.explain.comparison import Comparison
from slowbook.explain.ruling import Ruling, RunPair
from slowbook.measure.arm import Arm
from slowbook.measure.statistics import FEWEST_PAIRS
from slowbook.records.outline import END, Outline
from slowbook.records.rehearsal import Rehearsal

MOST_PAIRS = 12
LONGER_TURNS = 12  # of each loop, in a rehearsal that is only timed
LEAST_DEFERRED_SECONDS = 0.004


def referee(comparison: Comparison) -> Ruling:
    """Rehearse its arms to their ends. Say whether they train the same, and how long each takes.

    If the comparison has a limit, the result's `gate` is decided on the whole run.
    """
    if not isinstance(comparison, Comparison):
        raise BadInput("Pass what compare() returned.")
    bench, experiment = active()[0].bench, comparison.experiment
    arms = [arm.but(arm.label) for arm in experiment.arms]
    for arm in arms:
        arm.span = experiment.spans.get(arm.label, arm.span)
    check = TrainingCheck(bench, arms[0])
    training = check.of(*arms[1:])
    pairs, reached = [], scope.steps_reached(experiment)
    for arm, row, judged in zip(arms[1:], comparison.rows(), training.judged, strict=True):
        if judged.is_whole and not bench.locate(arm).function:
            pair = RunPair(row, reached, comparison.step_seconds(arm), len(arms) - 1)
            pair.add(*map(_outline, (judged.original, judged.changed)))
            _count_deferred_work(check, arm, pair, judged.changed)
            pairs.append(pair)
            _decide(check, arms[0], arm, pair)
    ruling = Ruling(training, comparison, pairs)
    if ruling.gate == "passed":
        scope.require_all_measured(experiment, check.trials)
    return experiments.kept(ruling)


def _decide(check: TrainingCheck, baseline: Arm, arm: Arm, pair: RunPair) -> None:
    """Measure again whichever part could decide it: the steps, or all the rest."""
    bench = active()[0].bench
    allowed = bench.clock() + max(bench.progress.seconds_left(), bench.progress.budget)
    while not bench.quick and pair.rests_on_the_rest and pair.count < MOST_PAIRS:
        if bench.clock() > allowed and pair.count >= FEWEST_PAIRS:
            break
        both = {each.label: check.rehearse(each) for each in (arm, baseline)[:: (-1) ** pair.count]}
        if not all(each.is_whole for each in both.values()):
            break
        pair.add(_outline(both[baseline.label]), _outline(both[arm.label]))
    limit = pair.deciding_step_ratio
    if limit and not bench.quick and bench.progress.seconds_left() > 0:
        name = f"the steps of {arm.label}, measured again"
        again = experiments.compare(baseline, arm, name=name, role="why", limit=100 * (limit - 1))
        pair.use_steps(again.rows()[0])


def _count_deferred_work(check: TrainingCheck, arm: Arm, pair: RunPair, first: Rehearsal) -> None:
    """Work that piles up for a thread, or for the end, makes the end longer with every step."""
    ours, theirs = (_end_seconds(each) for each in pair.outlines[0])
    if theirs - ours < max(LEAST_DEFERRED_SECONDS, ours / 4):
        return
    longer = check.rehearse(arm, turns=LONGER_TURNS)
    more_steps = len(longer.steps) - len(first.steps)
    if longer.is_whole and more_steps > 0:
        added = _end_seconds(_outline(longer)) - theirs
        if added > (theirs - ours) * more_steps / len(first.steps) / 2:
            pair.deferred_seconds = (
                added / more_steps * (pair.outlines[0][1].steps - len(first.steps))
            )


def _end_seconds(outline: Outline) -> float:
    return sum(part.seconds for part in outline.parts if part.kind == END)


def _outline(rehearsal: Rehearsal) -> Outline:
    return whole_run.Weighted(rehearsal).outline(rehearsal.is_endless)
