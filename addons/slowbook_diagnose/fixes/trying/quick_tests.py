"""Quick A/B tests: try the proposed fixes on top of one another, and keep the faster ones."""

import math
from dataclasses import dataclass, field

from slowbook.errors import WorkloadError, last_line
from slowbook.measure.rounds import shuffled
from slowbook.measure.running import RunningTrial
from slowbook.measure.statistics import FEWEST_PAIRS, Estimate, estimate
from slowbook.measure.stopping import StoppingStatus, TimeAllowance
from slowbook.measure.trials import Trial
from slowbook.records.findings import Ratio
from slowbook.records.steps import Amount
from slowbook_diagnose.fixes.inside.switching import OPENING_STEPS, NamedSwitch, TimeSwitches
from slowbook_diagnose.fixes.patching import Unwritable
from slowbook_diagnose.fixes.proposal import COMPILING, Proposal
from slowbook_diagnose.fixes.trying.fixing import Fixer
from slowbook_diagnose.profile.context import InterventionFailed, ask

# Time ratios.
WORTH_KEEPING = 0.97
CLEAR_GAIN = 0.8  # kept even with a wide interval, since the final benchmark decides
HOPELESS = 2.0  # not tried again. One round can be that far off by chance, so it takes twice this
SIMPLER_FIRST = 1.07  # a quick test cannot rank two similar fixes, so the earlier is favoured
MOST_ROUNDS = 40
ROUNDS_TO_GIVE_UP = 6  # on a fix that has shown no speed-up so far
LONGER = 3  # times the usual test time, for a fix that seems faster
SECOND_LOOKS = 2  # at undecided fixes, unless the user gave a budget to spend
QUICK_TEST_SHARE = 0.45  # of the budget
NO_GAIN = "no gain"
LEAST_BUDGET_TO_COMPILE = 600


@dataclass
class QuickResults:
    """The results of the quick A/B tests."""

    precision: float
    results: dict[str, Estimate] = field(default_factory=dict)  # by the change
    winners: list[Proposal] = field(default_factory=list)  # in the order in which they won
    suggested: list[Proposal] = field(default_factory=list)  # which are never in a patch
    unsafe: list[tuple[Proposal, str]] = field(default_factory=list)  # each with why
    untried: dict[str, str] = field(default_factory=dict)  # why, by the change
    compiling: str = ""  # what torch.compile cost, in words

    def ratio(self, fix: Proposal) -> Ratio:
        """Return a fix's time ratio from its quick A/B test, with the confidence interval."""
        result = self.results[fix.change]
        return Ratio(time_ratio=result.time_ratio, low=result.low, high=result.high)

    def least_ratio(self, fix: Proposal) -> float:
        """Return the low end of a fix's time ratio interval if that includes 1, and otherwise 1."""
        result = self.results.get(fix.change)
        return result.low if result and result.low and (result.high or 0) >= 1 else 1.0

    def has_a_winner(self, fix: Proposal) -> bool:
        """Say whether this fix, or an alternative to it, has already won its quick A/B test."""
        sets_threads = any((winner.overrides or {}).get("threads") for winner in self.winners)
        groups = set(map(_group_of, self.winners))
        return _group_of(fix) in groups or (fix.group == "threads" and sets_threads)

    def saved_by(self, fixes: list[Proposal]) -> float:
        """Return the share of the time that these fixes save together."""
        return 1 - math.prod(self.results[fix.change].time_ratio for fix in fixes)


class QuickTester:
    """Runs the quick A/B tests. `seconds` is about how long each group of alternatives gets."""

    def __init__(self, fixing: Fixer, seconds: float) -> None:
        self._fixing, self._context, self._seconds = fixing, fixing.context, seconds
        self._quick_results = QuickResults(fixing.context.precision)
        self._ratios: dict[str, list[float]] = {}  # of each round, by the change
        progress = self._context.bench.progress
        allowed = min(QUICK_TEST_SHARE * progress.budget, progress.seconds_left() / 2)
        self._deadline = self._context.bench.clock() + allowed

    def of(self, fixes: list[Proposal]) -> QuickResults:
        """Run a quick A/B test of each fix, and return the results.

        A fix is switched on and off in one running job where possible, and otherwise timed in new
        processes.
        """
        known, fixes = [fix for fix in fixes if fix.ratios], [f for f in fixes if not f.ratios]
        switched = [fix for fix in fixes if fix.switch is not None and not fix.needs_new_process]
        groups = [group for group in _grouped(switched) if self._steps_per_switch(group) >= 2]
        try:
            self._by_switching(groups)
        except WorkloadError as error:
            why = f"The job could not be started again: {last_line(error)}"
            self._context.not_run("the remaining quick A/B tests", why)
        rest = [fix for fix in fixes if not any(fix in group for group in groups)]
        for fix in [fix for fix in rest if fix.changes_results or not self._fixing.can_apply(fix)]:
            has_a_switch = fix.switch is not None
            obstacle = "the job is too short" if has_a_switch else self._fixing.obstacle(fix)
            self._quick_results.untried[fix.change] = obstacle
            rest.remove(fix)
        for alternatives in sorted(_grouped(rest), key=lambda group: group[0].group == COMPILING):
            first, budget = alternatives[0], self._context.bench.progress.budget
            if first.group == COMPILING and budget < LEAST_BUDGET_TO_COMPILE:
                why = f"It can take minutes. Pass --budget {LEAST_BUDGET_TO_COMPILE} to try it."
                self._context.not_run(first.change, why)
                self._quick_results.untried[first.change] = (
                    f"it needs --budget {LEAST_BUDGET_TO_COMPILE}"
                )
            elif self._quick_results.has_a_winner(first):
                self._leave(alternatives, "another change to the same thing was faster")
            elif self._could_gain(alternatives):
                self._in_new_processes(alternatives)
        for fix in known:
            result = estimate([1.0] * len(fix.ratios), fix.ratios)
            self._quick_results.results[fix.change] = result
            if result.time_ratio < WORTH_KEEPING and self._fixing.can_apply(fix):
                self._keep(fix)
        return self._quick_results

    def _leave(self, fixes: list[Proposal], why: str) -> None:
        """Record why these fixes are not tried."""
        self._quick_results.untried |= {fix.change: why for fix in fixes}

    def _fail(self, change: str, why: str) -> None:
        """Record that a fix failed, and why."""
        self._context.not_run(change, why)
        self._quick_results.untried[change] = why[0].lower() + why[1:].rstrip(".")

    def _keep(self, fix: Proposal) -> None:
        """Record a faster fix as a winner, or as a suggestion if it changes the job's results."""
        kept = self._quick_results.suggested if fix.changes_results else self._quick_results.winners
        if fix.change not in [earlier.change for earlier in kept]:  # two groups may hold one change
            kept.append(fix)

    def _could_gain(self, alternatives: list[Proposal]) -> bool:
        """Say whether a group of alternative fixes is worth testing, and record why if not.

        The fixes must be able to save enough of the job's time, and there must be time left to
        test.
        """
        remaining = 1 - self._quick_results.saved_by(self._quick_results.winners)
        bench, share = self._context.bench, _share(alternatives)
        # The fewest rounds, each with a lead-in and a timed step for each switch.
        least = FEWEST_PAIRS * 2 * (len(alternatives) + 1) * self._fixing.measured.total
        if 1 - share / remaining >= WORTH_KEEPING:
            self._leave(alternatives, f"it could save {share:.0%} at most")
        elif bench.clock() + least / 2 > self._deadline and not bench.quick:
            self._leave(alternatives, "the time ran out; raise the budget")
        else:
            for fix in alternatives:
                self._quick_results.untried.pop(fix.change, None)
            return True
        return False

    def _by_switching(self, groups: list[list[Proposal]]) -> None:
        """Test each group of alternative fixes by switching them on and off in one running job."""
        if not list(filter(self._could_gain, groups)):
            return
        bench, arm, planned = self._context.bench, self._fixing.original, self._round(groups[0], [])
        opened = bench.opened("quick tests", "screen", arm, planned, self._seconds * len(groups))
        with opened as (experiment, running):
            self._deadline += running.startup_seconds
            for alternatives in groups:
                if self._quick_results.has_a_winner(alternatives[0]):
                    self._leave(alternatives, "the threads were chosen with the workers")
                elif self._could_gain(alternatives):
                    self._try(running, alternatives)
            self._look_again(running, [fix for group in groups for fix in group])
            bench.run.write(f"{experiment.folder}/rounds.json", {"time_ratios": self._ratios})

    def _look_again(self, running: RunningTrial, fixes: list[Proposal]) -> None:
        """Use the remaining time to retest fixes with unclear results, the most promising first."""
        quick_results, bench = self._quick_results, self._context.bench
        hopes = {fix.change: max(quick_results.least_ratio(fix), 1 - fix.share) for fix in fixes}
        undecided = [
            fix
            for fix in sorted(fixes, key=lambda fix: hopes[fix.change])
            if hopes[fix.change] < 1 - quick_results.precision and not fix.changes_results
        ]
        looks_left = math.inf if self._context.has_budget else SECOND_LOOKS
        for fix in [] if bench.quick else undecided:
            has_time = bench.clock() + 2 * LONGER * self._seconds < self._deadline
            if looks_left and has_time and not quick_results.has_a_winner(fix):
                looks_left -= 1
                self._ratios[fix.change] = []  # the winners since then have changed its baseline
                self._try(running, [fix], is_second_look=True)

    def _try(
        self, running: RunningTrial, alternatives: list[Proposal], is_second_look: bool = False
    ) -> None:
        """Test a group of alternative fixes in the running job, which is relaunched on failure."""
        try:
            self._run_rounds(running, alternatives, is_second_look)
        except WorkloadError as error:
            why = f"The job failed with it switched off: {last_line(error)}"
            self._fail(alternatives[0].change, why)
            running.relaunch()

    def _run_rounds(
        self, running: RunningTrial, alternatives: list[Proposal], is_second_look: bool
    ) -> None:
        """Time alternative fixes in rounds until the best is decided, and keep it if it is faster.

        Each round times every remaining fix against the baseline. After two rounds, only the best
        fix continues.
        """
        quick_results, bench = self._quick_results, self._context.bench
        began, usual = bench.clock(), self._seconds * math.sqrt(len(alternatives))
        going_on = alternatives
        while going_on := self._run_round(running, alternatives, going_on):
            best = self._best(going_on)
            result, rounds = quick_results.results[best.change], len(self._ratios[best.change])
            seems_to_gain = result.time_ratio < WORTH_KEEPING
            is_gain = (result.high or 1) < 1 and seems_to_gain
            allowed = LONGER * usual if seems_to_gain or is_second_look else usual
            is_late = bench.clock() > min(began + allowed, self._deadline)
            is_over = rounds >= MOST_ROUNDS or (rounds >= FEWEST_PAIRS and is_late)
            if not is_second_look:
                is_over |= rounds >= ROUNDS_TO_GIVE_UP and result.time_ratio > 1
            if bench.quick or is_gain or is_over or (result.low or 0) > WORTH_KEEPING:
                # The patch is confirmed afresh, so a likely gain is enough for a place in it.
                error = result.spread / math.sqrt(rounds) if rounds > 1 else math.inf
                is_likely = seems_to_gain and math.log(result.time_ratio) + 1.5 * error < 0
                if is_gain or is_likely or result.time_ratio < CLEAR_GAIN:
                    self._keep(best)
                return
            going_on = going_on if rounds < 2 else [best]
            limit = HOPELESS if rounds > 1 else 2 * HOPELESS
            going_on = [f for f in going_on if quick_results.results[f.change].time_ratio < limit]

    def _run_round(
        self, running: RunningTrial, alternatives: list[Proposal], going_on: list[Proposal]
    ) -> list[Proposal]:
        """Time each fix in `going_on` once against the baseline, and return those that ran."""
        while going_on:
            try:
                times = ask(running, self._round(alternatives, going_on))[0]
            except InterventionFailed as failure:
                if not any(fix.change == failure.name for fix in going_on):  # an earlier winner
                    raise WorkloadError(failure.why) from failure
                self._fail(failure.name, failure.why.replace("the job", "The job", 1))
                self._quick_results.results.pop(failure.name, None)
                going_on = [fix for fix in going_on if fix.change != failure.name]
                running.relaunch()
                continue
            for fix in going_on:
                ratios = self._ratios.setdefault(fix.change, [])
                ratios.append(times[fix.change][0] / times[""][0])
                self._quick_results.results[fix.change] = estimate([1.0] * len(ratios), ratios)
            break
        return going_on

    def _best(self, fixes: list[Proposal]) -> Proposal:
        """Return the fastest fix, preferring an earlier and simpler one when they are close."""
        ratios = [self._quick_results.results[fix.change].time_ratio for fix in fixes]
        return fixes[min(range(len(fixes)), key=lambda n: ratios[n] * SIMPLER_FIRST**n)]

    def _round(self, alternatives: list[Proposal], going_on: list[Proposal]) -> TimeSwitches:
        """Return the command that times these fixes against the baseline, in a random order."""
        switches = [
            NamedSwitch("", alternatives[0].against),
            *(NamedSwitch(f.change, f.switch) for f in going_on),
        ]
        held = [NamedSwitch(fix.change, fix.switch) for fix in self._quick_results.winners]
        amounts = self._amounts(alternatives)
        return TimeSwitches(shuffled(switches), held, *amounts, self._fixing.measured.whole)

    def _amounts(self, alternatives: list[Proposal]) -> tuple[Amount, Amount]:
        """Return how many untimed and then timed steps to run for each fix in one test round."""
        seconds, cycle = self._seconds, self._fixing.cycle_steps
        lead_in, timed = Amount(1, seconds / 250), Amount(2, seconds / 40, seconds / 4)
        if renews_loader := alternatives[0].against is not None:
            # Workers must start, and then deliver in bursts.
            lead_in = Amount(3, seconds / 50, seconds / 4)
            timed = Amount(16, seconds / 16, seconds / 4)
        has_rollouts = self._fixing.measured.breakdown.rollout_steps
        if cycle > 1 and (renews_loader or has_rollouts or self._fixing.counts_everything):
            cycles = max(1, round(timed.seconds / (cycle * self._fixing.measured.whole)))
            lead_in, timed = Amount(1), Amount(cycles * cycle)
        if (room := self._steps_per_switch(alternatives)) < math.inf:
            lead_in = lead_in._replace(most_steps=max(1, room // 4))
            timed = timed._replace(most_steps=room - lead_in.most_steps)
        return lead_in, timed

    def _steps_per_switch(self, alternatives: list[Proposal]) -> float:
        """Return the most steps that each fix can get, if a round must end before the job does."""
        most_steps = self._fixing.job.span.most_steps
        return (most_steps - OPENING_STEPS) // (len(alternatives) + 1) if most_steps else math.inf

    def _in_new_processes(self, alternatives: list[Proposal]) -> None:
        """Time each alternative fix in one pair of new processes, and keep the best if faster.

        This is for fixes that cannot be switched on and off in a running job.
        """
        quick_results, gaining = self._quick_results, []
        for fix in alternatives:
            try:
                usual, trial = self._one_pair(fix)
            except Unwritable as error:
                self._fail(fix.change, f"It could not be written, since {error}.")
                continue
            except WorkloadError as error:
                failing = "with it" if fix.change in str(error) else "without it too"
                self._fail(fix.change, f"The job failed {failing}: {last_line(error)}")
                continue
            ratio = trial.seconds_per() / usual.seconds_per()
            quick_results.results[fix.change] = Estimate(ratio)
            gaining += [fix] if ratio < WORTH_KEEPING else []
            if ratio < WORTH_KEEPING and fix.group == COMPILING:
                cost = max(0.0, trial.fixed_seconds - usual.fixed_seconds)
                steps = math.ceil(cost / (usual.seconds_per() - trial.seconds_per()))
                quick_results.compiling = (
                    f"Compiling took {cost:.0f} s, which {steps:,} steps pay for."
                )
        quick_results.winners += [self._best(gaining)] if gaining else []

    def _one_pair(self, fix: Proposal) -> list[Trial]:
        """Run and return two trials: one with the fixes kept so far, and one with `fix` added."""
        winners = self._quick_results.winners
        arms = self._fixing.arm(winners), self._fixing.arm([*winners, fix])
        return self._context.bench.compare(
            f"quick test of {arms[1].label}",
            arms,
            TimeAllowance(0, 0, 0),
            lambda _: StoppingStatus(),
            *self._fixing.amounts([*winners, fix]),
            separately="this fix cannot be switched",
        ).trials


def _grouped(fixes: list[Proposal]) -> list[list[Proposal]]:
    """Group the fixes that are alternatives to each other, the largest possible saving first.

    Groups that may go in the patch come before the rest, so that their measured speed-up does not
    depend on a fix outside the patch.
    """
    groups: dict[tuple[str, bool], list[Proposal]] = {}
    # Specific fixes before settings.
    for fix in sorted(fixes, key=lambda fix: fix.overrides is not None):
        groups.setdefault(_group_of(fix), []).append(fix)
    return sorted(
        groups.values(), key=lambda g: (g[0].changes_results, bool(g[0].risk), -_share(g))
    )


def _group_of(fix: Proposal) -> tuple[str, bool]:
    """Return the key that a fix shares with its alternatives."""
    return fix.group or fix.change, bool(fix.risk)


def _share(alternatives: list[Proposal]) -> float:
    """Return the largest share of the time that any of these fixes could save."""
    return max(fix.share for fix in alternatives)
