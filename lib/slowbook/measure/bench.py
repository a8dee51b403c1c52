"""Run experiments on one device, and store each trial as it ends."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from slowbook import addons, redaction, stock
from slowbook.errors import WorkloadError
from slowbook.measure import device_lock, machine, openings, planning, statistics, targets
from slowbook.measure.arm import KEEP_MEMORY, Arm, check_arms, describe
from slowbook.measure.interpreters import Interpreters, parent_key
from slowbook.measure.progress import Progress
from slowbook.measure.rounds import Round, amount
from slowbook.measure.running import RunningTrial
from slowbook.measure.stopping import PairLoop, StoppingStatus, TimeAllowance
from slowbook.measure.trials import Experiment, Trial
from slowbook.records.steps import Amount
from slowbook.store import Run
from slowbook.worker import commands
from slowbook.worker.process.job import Command, JobSpec, Target

CALIBRATION_WARMUP_SECONDS = 0.1
CALIBRATION_SHARE = 0.05  # of the budget, at most, for each variant
CALIBRATION_STEPS = 110  # enough to see a cost that recurs every 50 steps twice
CALIBRATION_SECONDS = 0.3
GPU_BUSY_STEPS = 5
LONGER_TRIALS_AFTER = (20, 40)  # pairs. Their number is limited, so trials get longer instead
# A comparison's first interpreter launches do not count against its budget, up to these limits.
MOST_SET_UP_SECONDS, MOST_SET_UP_BUDGETS = 60.0, 3


class Bench:
    """Runs and stores all of a run's experiments, such as comparisons and sweeps, on one device."""

    def __init__(
        self,
        run: Run,
        interpreters: Interpreters,
        device: str,
        progress: Progress,
        *,
        seed: int = 0,
        quick: bool = False,
        patience_seconds: float = 60.0,
        allow_network: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.run, self.interpreters, self.device, self.progress = (
            run,
            interpreters,
            device,
            progress,
        )
        self.seed, self.quick, self.patience_seconds = seed, quick, patience_seconds
        self.allow_network, self.clock = allow_network, clock
        self.has_device = self.keeps_memory = False
        self.before_measuring: Callable[[], None] = lambda: None
        self._least_trial_seconds: dict[str, float] = {}  # by workload, as last seen

    def compare(
        self,
        name: str,
        arms: Sequence[Arm],
        allowance: TimeAllowance,
        standing_of: Callable[[Experiment], StoppingStatus],
        steps: int | None = None,
        warmup: int | None = None,
        limit: float = 0.0,
        separately: str = "",
    ) -> Experiment:
        """Time the variants in paired trials, until the result is settled or time runs out.

        `limit` is the slowdown that a regression check allows, as a fraction. `separately` is a
        reason why the variants cannot be interleaved. It needs `steps`, and lets the calibration
        run count as the first pair.
        """
        with self._experiment(name, "compare", arms, allowance.planned) as experiment:
            # Forked processes inherit one memory layout, which biases them all alike. So variants
            # with separate parent processes get new parents for each pair.
            own_parents = experiment.forks and len({parent_key(arm) for arm in arms}) > 1
            began = self.clock()
            self._round(experiment, 0).prepare(arms)
            extra_seconds = self.clock() - began if own_parents else 0.0
            if separately and steps:
                calibrations = self._calibrate(experiment, warmup, amount(steps))
                self._switch_to_sequential(experiment, separately)
                experiment.counted_rounds.append(0)
            else:
                calibrations = self._calibrate_comparison(
                    experiment, allowance.planned, steps, warmup
                )
            began += self._grant_set_up(experiment, allowance)

            def planned() -> planning.Plan:
                """Plan the length of the remaining trials to fit the time left in the budget."""
                left = began + allowance.planned - self.clock()
                plan = planning.for_comparison(calibrations, left, extra_seconds, steps, warmup)
                experiment.partial_epoch |= plan.partial_epoch
                return planning.with_short_slices(plan, calibrations) if limit else plan

            def fitted(plan: planning.Plan) -> planning.Plan:
                """Shorten a plan to fit a script that ends early, unless `steps` was given."""
                return plan if steps else plan.within(experiment.most_steps)

            plan, rounds = fitted(planned()), experiment.counted_rounds
            cost = experiment.seconds_per_round = plan.seconds(calibrations) + extra_seconds
            if self.quick and rounds:
                return experiment
            if not self.quick and self.clock() + cost > began + allowance.cap:
                experiment.method, rounds[:] = "whole", [0]  # only the calibration fits
                return experiment
            loop, costs = PairLoop(allowance, self.clock, began, cost, len(rounds)), list[float]()
            for _ in loop:
                room = allowance.fair_share - loop.elapsed
                affordable = room > 2 * loop.pair_seconds * (statistics.MOST_PAIRS - len(rounds))
                if len(rounds) in LONGER_TRIALS_AFTER and steps is None and affordable:
                    loop.pair_seconds *= 2
                    plan, costs = plan.doubled(), [loop.pair_seconds]
                left = loop.pair_seconds if self.quick else loop.seconds_left()
                self.progress.say(f"pair {len(rounds) + 1}", left)
                round_began, trials_before = self.clock(), len(experiment.trials)
                if own_parents:
                    self.interpreters.close()
                number = self._next_round(experiment, fitted(plan), limit)
                # The first pair may include extra trials, which check that interleaving is safe.
                rounds_run = (len(experiment.trials) - trials_before) / len(arms)
                costs.append((self.clock() - round_began) / rounds_run)
                cost = experiment.seconds_per_round = sum(costs[-3:]) / len(costs[-3:])
                if self.quick:
                    break
                if number == 1 and cost > plan.seconds(calibrations) + extra_seconds:
                    extra_seconds = cost - plan.seconds(calibrations)
                    plan = fitted(planned())
                    cost = plan.seconds(calibrations) + extra_seconds
                loop.pair_seconds, loop.pairs = cost, len(rounds)
                loop.stopping_status = standing_of(experiment)
        return experiment

    def sweep(
        self,
        name: str,
        arms: Sequence[Arm],
        budget: float,
        trials: int,
        steps: int | None = None,
        warmup: int | None = None,
    ) -> Experiment:
        """Time a few trials of each variant, each `steps` long or else sized to the budget."""
        trials = 1 if self.quick else trials
        with self._experiment(name, "sweep", arms, budget) as experiment:
            began = self.clock()
            deadline = began + budget
            seconds = min(planning.LONGEST_TRIAL_SECONDS, budget / 2 / (trials + 1) / len(arms))
            calibrations = self._calibrate(
                experiment, warmup, amount(steps) if steps else amount(2, seconds)
            )
            plan = planning.for_sweep(calibrations, warmup)
            if any(
                calibration.background for calibration in calibrations
            ):  # a sweep has too few trials to be worth checking that interleaving is safe
                self._switch_to_sequential(
                    experiment, "a variant has background threads or workers"
                )
            rounds, number = experiment.counted_rounds, 0
            if experiment.method == "whole" or trials == 1:
                rounds.append(0)  # the calibration run was a sequential run like any other
            while len(rounds) < trials:
                if self.clock() + (self.clock() - began) / (number + 1) > deadline:
                    break
                left = (trials - len(rounds)) * (self.clock() - began) / (number + 1)
                self.progress.say(f"trial {len(rounds) + 1} of {trials}", left)
                number = self._next_round(experiment, plan)
            if rounds in ([], [0]):
                experiment.method, rounds[:] = "whole", [0]
        return experiment

    def once(
        self,
        name: str,
        kind: str,
        arms: Sequence[Arm],
        warmup: int = 0,
        steps: int = 0,
        then: Command | None = None,
        seconds: float = 0.0,
    ) -> Experiment:
        """Run each variant once by itself, for at least `steps` steps and `seconds` seconds.

        `then` is an untimed command, such as profiling, to run after the timed steps.
        """
        with self._experiment(name, kind, arms, self.least_seconds(arms)) as experiment:
            self._round(experiment, 0).prepare(arms)
            for arm in arms:
                self._round(experiment, 0).alone(arm, amount(warmup), amount(steps, seconds), then)
            experiment.counted_rounds.append(0)
        return experiment

    @contextmanager
    def opened(
        self, name: str, kind: str, arm: Arm, asked: Command, expected_seconds: float | None = None
    ) -> Iterator[tuple[Experiment, RunningTrial]]:
        """Launch one variant, and yield its experiment and its running trial.

        The caller can then send commands to the trial. `asked` is the command that the process
        prepares for as it starts. Without `expected_seconds`, no time left is shown.
        """
        if expected_seconds is not None:
            expected_seconds += self.least_seconds([arm])
        with self._experiment(name, kind, [arm], expected_seconds) as experiment:
            with self._round(experiment, 0).opened(arm, asked) as running:
                yield experiment, running
            experiment.counted_rounds.append(0)

    def least_seconds(self, arms: Sequence[Arm]) -> float:
        """Estimate the total time of the shortest possible trial of each variant."""
        known = self._least_trial_seconds
        return sum(known.get(arm.workload, min(known.values(), default=0.0)) for arm in arms)

    def sources(self, arms: Sequence[Arm]) -> dict[str, str]:
        """Return the source code of the variants' files, by path.

        Any `%%workload` cells that those files import are included.
        """
        paths = [Path(name) for arm in arms if (name := self.locate(arm).path)]
        cells = list(self.run.workload_path("_").parent.glob("*.py"))
        sources: dict[str, str] = {}
        for path in paths:  # grows as imports are found
            if str(path) not in sources:
                text = sources[str(path)] = targets.read_source(str(path))
                imported = targets.imported_modules(text) if cells else set()
                paths += [cell for cell in cells if cell.stem in imported]
        return sources

    def edited_since(self, experiment: Experiment) -> bool:
        """Say whether any workload file has changed since the experiment ran."""
        return any(
            not Path(path).is_file() or targets.read_source(path) != text
            for path, text in experiment.sources.items()
        )

    def locate(self, arm: Arm) -> Target:
        """Return the file, function and arguments that a variant runs."""
        target = targets.locate_with_folder(arm.workload, self.run, arm.settings)
        for change in arm.changes:
            target = change.located(target)
        return target

    def profiling(self, steps: int) -> Command:
        """Return the command that runs `steps` steps under the PyTorch profiler.

        The command also asks for a trace, if an add-on that reads GPU times from one is installed.
        """
        return commands.ProfileOperators(steps, "GPU times" in addons.names("services"))

    def _grant_set_up(self, experiment: Experiment, allowance: TimeAllowance) -> float:
        """Record and return the seconds of interpreter start-up that the budget does not count.

        The allowance covers launching enough pairs of trials for a first confidence interval.
        """
        starting = 0.0 if experiment.forks else sum(t.startup_seconds for t in experiment.trials)
        wanted = (statistics.FEWEST_PAIRS + 1) * starting
        most = min(MOST_SET_UP_BUDGETS * allowance.cap, MOST_SET_UP_SECONDS)
        experiment.set_up_seconds = min(wanted, most)
        return experiment.set_up_seconds

    def _job_spec(self, arm: Arm, seed: int) -> JobSpec:
        """Return the message that tells a new process how to run this variant."""
        sources = self.sources([arm])
        in_the_run = [Path(path).is_relative_to(self.run.folder) for path in sources]
        is_a_cell = bool(in_the_run) and all(in_the_run)
        target, changes = self.locate(arm), arm.job_changes
        is_bundled = is_a_cell and all(map(stock.is_a_workload, sources.values()))
        if not (is_bundled and target.function):
            changes.append(addons.service("sandbox", "Running code of your own")(is_a_cell))
        return JobSpec(
            target=target,
            device=self.device,
            settings=arm.settings,
            seed=seed,
            overrides={name: v for name, v in arm.outside.items() if name != KEEP_MEMORY},
            keeps_memory=arm.outside.get(KEEP_MEMORY, self.keeps_memory),
            changes=changes,
            patience_seconds=self.patience_seconds,
            allow_network=self.allow_network,
        )

    def _calibrate_comparison(
        self, experiment: Experiment, seconds: float, steps: int | None, warmup: int | None
    ) -> list[Trial]:
        """Make a comparison's calibration run of each variant, and return the trials."""
        # If `steps` is given, the calibration need not run long enough to find periodic costs.
        limit = min(CALIBRATION_SHARE * seconds, CALIBRATION_SECONDS if steps else seconds)
        timed = Amount(CALIBRATION_STEPS, CALIBRATION_SECONDS, limit)
        busy = self.profiling(GPU_BUSY_STEPS) if self.device != "cpu" else None
        return self._calibrate(experiment, warmup, timed, busy)

    def _calibrate(
        self,
        experiment: Experiment,
        warmup: int | None,
        timed: Amount | None,
        then: Command | None = None,
    ) -> list[Trial]:
        """Run each variant once by itself, and decide whether they can be interleaved."""
        self.progress.say("calibrating")
        lead_in = amount(1, CALIBRATION_WARMUP_SECONDS) if warmup is None else amount(warmup)
        watched = timed and timed._replace(watch=True)
        calibration = self._round(experiment, 0)
        calibration.prepare(experiment.arms)
        calibrations = [calibration.alone(arm, lead_in, watched, then) for arm in experiment.arms]
        experiment.reason_to_run_separately = planning.reason_to_run_separately(
            calibrations, machine.available_bytes()
        )
        experiment.method = "whole" if experiment.reason_to_run_separately else "turns"
        return calibrations

    def _next_round(self, experiment: Experiment, plan: planning.Plan, limit: float = 0.0) -> int:
        """Run one more trial of each variant, and return the number of that round of trials."""
        number = max(trial.round for trial in experiment.trials) + 1
        this = self._round(experiment, number)
        if experiment.method == "whole":
            this.sequential(experiment.arms, plan)
        else:
            try:
                this.interleaved(experiment.arms, plan)
            except WorkloadError as error:
                if not error.crowded:
                    raise
                # Each variant ran alone in the calibration, so sharing must have caused the error.
                self._switch_to_sequential(
                    experiment, "the variants could not share the device or its memory"
                )
                return self._next_round(experiment, plan)
            if not experiment.counted_rounds and not self._interleaving_agrees(
                experiment, plan, limit
            ):
                # Sequential runs seldom decide a regression check, so one disturbed trial gets a
                # second try.
                if not limit or number > 1:
                    why = "a variant's loader ran differently when interleaved than alone"
                    self._switch_to_sequential(experiment, why)
                return self._next_round(experiment, plan)
        experiment.counted_rounds.append(number)
        return number

    def _interleaving_agrees(
        self, experiment: Experiment, plan: planning.Plan, limit: float
    ) -> bool:
        """Say whether interleaving left the timing of variants with background loaders unchanged.

        Each such variant is run once more by itself, and compared with its interleaved trial.
        """
        background = {trial.arm for trial in experiment.trials if trial.background}
        is_interleaved = {trial.arm: trial for trial in experiment.trials}
        check = replace(self._round(experiment, 0), seed=self.seed + experiment.trials[-1].round)
        return all(
            planning.interleaving_agrees(
                check.alone(arm, amount(plan.warmup), amount(steps)),
                is_interleaved[arm.label],
                limit,
            )
            for arm, steps in zip(experiment.arms, plan.steps, strict=True)
            if arm.label in background
        )

    def _switch_to_sequential(self, experiment: Experiment, why: str) -> None:
        """Run the variants sequentially from now on, and discard the interleaved pairs."""
        experiment.method, experiment.reason_to_run_separately = "whole", why
        experiment.counted_rounds.clear()  # pairs of the two methods are never mixed

    def _round(self, experiment: Experiment, number: int) -> Round:
        """Return a `Round`, which runs one trial of each variant and stores the results."""

        def keep(trial: Trial) -> None:
            """Add a finished trial to the experiment, and store it."""
            experiment.trials.append(trial)
            stored = vars(trial) | trial.found._asdict()
            del stored["found"], stored["modules"], stored["trace"], stored["steps"]
            self.run.write(f"{experiment.folder}/trial-{len(experiment.trials):03}.json", stored)
            arm = next(arm for arm in experiment.arms if arm.label == trial.arm)
            if trial.steps:
                least = trial.fixed_seconds + planning.FEWEST_STEPS * trial.seconds_per()
                self._least_trial_seconds[arm.workload] = least
            for change in arm.changes:
                change.check_modules(experiment.arms, arm, trial.modules)

        return Round(
            self.interpreters,
            number,
            self.seed + number,
            experiment.forks,
            self._job_spec,
            experiment.spans,
            keep,
            on_cpu=self.device == "cpu",
        )

    @contextmanager
    def _experiment(
        self, name: str, kind: str, arms: Sequence[Arm], expected_seconds: float | None
    ) -> Iterator[Experiment]:
        """Yield a new experiment, with each variant's set-up, such as a git checkout, active."""
        check_arms(arms)
        with ExitStack() as held:
            for change in (change for arm in arms for change in arm.changes):
                held.enter_context(change.measuring())
            with self._recorded_experiment(name, kind, arms, expected_seconds) as experiment:
                yield experiment

    @contextmanager
    def _recorded_experiment(
        self, name: str, kind: str, arms: Sequence[Arm], expected_seconds: float | None
    ) -> Iterator[Experiment]:
        """Yield a new experiment, lock the device while it runs, and then store its results."""
        self.before_measuring()
        sources = self.sources(arms)
        redaction.learn([[arm.workload, arm.settings, arm.env] for arm in arms])
        for source in sources.values():
            redaction.learn_from_source(source)
        experiment = Experiment(name, kind, tuple(arms), sources, self.run.new_experiment(name))
        # All variants are launched in the same way, so that the launch cannot cause a difference.
        allowed = all(change.allows_forks for arm in arms for change in arm.changes)
        experiment.forks = allowed and all(openings.can_be_forked(self.locate(arm)) for arm in arms)
        self._store(experiment)
        exclusive = device_lock.hold(self.device, self.run.name, self.progress.show_waiting)
        try:
            with (
                nullcontext() if self.has_device else exclusive,
                self.progress.task(name, expected_seconds),
            ):
                began = self.clock()
                others = machine.busy_seconds() - self.interpreters.cpu_seconds()
                yield experiment
        except BaseException:
            self.interpreters.close()
            with suppress(OSError):  # store it again, to redact secrets found while it ran
                self._store(experiment)
            raise
        self.interpreters.close(keep_own=True)
        experiment.seconds = self.clock() - began
        self.progress.spent[name] = experiment.seconds - experiment.set_up_seconds
        others = machine.busy_seconds() - self.interpreters.cpu_seconds() - others
        capacity = max(experiment.seconds, 1.0) * len(machine.allowed_cores())
        experiment.others_share = max(0.0, others / capacity)
        self._store(experiment)

    def _store(self, experiment: Experiment) -> None:
        """Write an experiment's fields, except for its trials, to its experiment.json."""
        stored = vars(experiment) | {"arms": [describe(arm) for arm in experiment.arms]}
        stored["why_whole"] = stored.pop("reason_to_run_separately")  # its name in format 1
        del stored["trials"]
        self.run.write(f"{experiment.folder}/experiment.json", stored)
