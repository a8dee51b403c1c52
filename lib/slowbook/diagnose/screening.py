"""Try the proposed fixes on top of one another, and keep those that gain."""

import math
from dataclasses import dataclass, field

from slowbook.book import experiments
from slowbook.book.session import active
from slowbook.diagnose.cause import COMPILING, Candidate, Unwritable
from slowbook.diagnose.fixing import Fixing
from slowbook.diagnose.job.screen import OPENING_STEPS, WORTH_KEEPING, Group, Screen, Switched
from slowbook.errors import WorkloadError
from slowbook.measure.trials import Trial
from slowbook.records.steps import Amount

LEAST_BUDGET_TO_COMPILE = 600


@dataclass
class Screened:
    results: dict[str, Switched] = field(default_factory=dict)  # by the change
    winners: list[Candidate] = field(default_factory=list)  # in the order in which they won
    compiling: str = ""  # what that cost, in words

    @property
    def remaining(self) -> float:
        return math.prod(self.results[fix.change].time_ratio for fix in self.winners)

    def worth_confirming(self, risky: bool) -> list[Candidate]:
        """A whole interval must lie beyond the precision, so a gain needs room above that."""
        fixes = [fix for fix in self.winners if bool(fix.risk) == risky]
        return fixes if self.saved_by(fixes) >= 1.5 * active()[0].values["precision"] / 100 else []

    def saved_by(self, fixes: list[Candidate]) -> float:
        return 1 - math.prod(self.results[fix.change].time_ratio for fix in fixes)


def screen(fixing: Fixing, fixes: list[Candidate], seconds: float) -> Screened:
    screened = Screened()
    switched = [
        fix
        for alternatives in _grouped([fix for fix in fixes if fix.switch is not None])
        for fix in alternatives
        if _room_for_a_block(fixing, alternatives) >= 2
    ]
    _by_switching(fixing, switched, seconds, screened)
    rest = [fix for fix in fixes if fix not in switched and fixing.can_apply(fix)]
    rest = [fix for fix in rest if not fix.is_apart]
    for alternatives in sorted(_grouped(rest), key=lambda each: each[0].group == COMPILING):
        if alternatives[0].group == COMPILING and active()[1].budget < LEAST_BUDGET_TO_COMPILE:
            why = f"Compiling can take minutes. Pass --budget {LEAST_BUDGET_TO_COMPILE} to try it."
            active()[1].not_run(alternatives[0].change, why)
        elif not any(_group_of(fix) == _group_of(alternatives[0]) for fix in screened.winners):
            _in_fresh_processes(fixing, alternatives, screened)
    return screened


def _grouped(fixes: list[Candidate]) -> list[list[Candidate]]:
    """Return the alternatives together, the largest gains first.

    Those for the patch come before the rest, so that their gain rests on nothing outside it.
    """
    groups: dict[tuple[str, bool], list[Candidate]] = {}
    for fix in fixes:
        groups.setdefault(_group_of(fix), []).append(fix)
    return sorted(groups.values(), key=lambda g: (g[0].is_apart, bool(g[0].risk), -_saves(g)))


def _group_of(fix: Candidate) -> tuple[str, bool]:
    return fix.group or fix.change, bool(fix.risk)


def _room_for_a_block(fixing: Fixing, alternatives: list[Candidate]) -> float:
    """A whole round must fit into one start of the script. The lead-in counts too."""
    most_steps = fixing.job.span.most_steps
    return (most_steps - OPENING_STEPS) // (len(alternatives) + 1) if most_steps else math.inf


def _saves(alternatives: list[Candidate]) -> float:
    return max(1 - (fix.predicted_time_ratio or 0) for fix in alternatives)


def _by_switching(
    fixing: Fixing, waiting: list[Candidate], seconds: float, screened: Screened
) -> None:
    """It takes one process, and one more for each fix with which the job fails."""
    (state, run), by_change = active(), {fix.change: fix for fix in waiting}
    while waiting:
        groups = [_group(fixing, each, seconds) for each in _grouped(waiting)]
        winners = [fix.switch for fix in screened.winners]
        asked = Screen(groups, seconds, winners, screened.remaining, state.values["quick"])
        asked = asked._replace(step_seconds=fixing.seen.whole)
        try:
            expected = seconds * len(groups)
            experiment = experiments.once(
                "screening", "screen", [fixing.original], then=asked, expected_seconds=expected
            )
        except WorkloadError as error:
            if len(groups) == 1:
                run.not_run(waiting[0].change, f"The job failed with it: {last_line(error)}")
            for alternatives in _grouped(waiting) if groups[1:] else ():  # to learn whose it was
                _by_switching(fixing, alternatives, seconds, screened)
            return
        failed = None
        for result in experiment.trials[0].found.screened:
            fix = by_change[result.change]
            if result.error:
                failed = fix
                run.not_run(fix.change, f"The job failed with it: {result.error.splitlines()[0]}")
                continue
            screened.results[fix.change] = result
            if result.is_winner and not fix.is_apart:
                screened.winners.append(fix)
        untried = [f for f in waiting if f.change not in screened.results and f is not failed]
        waiting = untried if failed else []


def blocks(seconds: float, of_loader: bool) -> tuple[Amount, Amount]:
    """Return the untimed lead-in, and the block that follows it."""
    if of_loader:  # workers must start, and then deliver in bursts
        return Amount(3, seconds / 50), Amount(16, seconds / 16, seconds / 4)
    return Amount(1, seconds / 250), Amount(2, seconds / 40)


def _group(fixing: Fixing, alternatives: list[Candidate], seconds: float) -> Group:
    switches = {fix.change: fix.switch for fix in alternatives}
    cycle, of_loader = fixing.cycle_steps, hasattr(alternatives[0].switch, "counterpart")
    lead_in, block = blocks(seconds, of_loader)
    if cycle > 1 and (of_loader or fixing.counts_everything):
        cycles = max(1, round(block.seconds / (cycle * fixing.seen.whole)))
        lead_in, block = Amount(1), Amount(cycles * cycle)
    if (room := _room_for_a_block(fixing, alternatives)) < math.inf:
        lead_in = lead_in._replace(most_steps=max(1, room // 4))
        block = block._replace(most_steps=room - lead_in.most_steps)
    return Group(switches, _saves(alternatives), lead_in, block, not alternatives[0].is_apart)


def _in_fresh_processes(fixing: Fixing, alternatives: list[Candidate], screened: Screened) -> None:
    def once(fixes: list[Candidate]) -> Trial:
        arm, (steps, warmup) = fixing.arm(fixes), fixing.amounts([*fixes, *alternatives])
        return experiments.trace(
            arm, steps=steps, warmup=warmup, name=f"screen {arm.label}"
        ).counted()[0]

    usual, gains = None, []
    for place, fix in enumerate(alternatives):
        try:
            usual = usual or once(screened.winners)
            trial = once([*screened.winners, fix])
        except (WorkloadError, Unwritable) as error:
            active()[1].not_run(fix.change, f"The job failed with it: {last_line(error)}")
            continue
        ratio = trial.seconds_per() / usual.seconds_per()
        screened.results[fix.change] = Switched(fix.change, ratio)
        if ratio < WORTH_KEEPING:
            gains.append((ratio * 1.1**place, fix))
        if ratio < WORTH_KEEPING and fix.group == COMPILING:
            cost = max(0.0, trial.fixed_seconds - usual.fixed_seconds)
            steps = math.ceil(cost / (usual.seconds_per() - trial.seconds_per()))
            screened.compiling = f"Compiling took {cost:.0f} s, which {steps:,} steps pay for."
    if gains:
        screened.winners.append(min(gains, key=lambda each: each[0])[1])


def last_line(error: Exception) -> str:
    return str(error).splitlines()[-1]
