"""Run one trial of each variant, either interleaved or sequentially."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from slowbook import addons, redaction
from slowbook.measure import planning
from slowbook.measure.arm import Arm
from slowbook.measure.interpreters import Interpreters
from slowbook.measure.processes import TrialProcess
from slowbook.measure.running import RunningTrial
from slowbook.measure.trials import Trial
from slowbook.records.messages import JobLength, TrialSummary
from slowbook.records.passes import OperatorCall, PassResult
from slowbook.records.steps import Amount
from slowbook.worker import commands
from slowbook.worker.process.job import Command, JobSpec

EXIT_GRACE_SECONDS = 2.0
STORED_OUTPUT_CHARACTERS = 20_000


@dataclass
class Round:
    """Runs one trial of each variant, all with the same seed."""

    interpreters: Interpreters
    number: int
    seed: int
    forks: bool  # whether its trials are forked from a process that has already imported torch
    describe: Callable[[Arm, int], JobSpec]  # given the seed
    spans: dict[str, JobLength]  # updated when a script is seen to end
    keep: Callable[[Trial], None]
    on_cpu: bool = True

    def prepare(self, arms: Sequence[Arm]) -> None:
        """Wait for the variants' parent processes, if the trials will be forks."""
        self.interpreters.prepare(arms if self.forks else ())

    def alone(
        self, arm: Arm, warmup: Amount | None, timed: Amount | None, then: Command | None = None
    ) -> Trial:
        """Run one trial of a variant, with no other variant running, and return its record.

        `then` is an untimed command to run afterwards, whose reply is stored in the record.
        """
        self.prepare([arm])
        with self._started(arm, then) as running:
            running.await_launch()
            running.run(warmup, timed)
            result = PassResult() if then is None else running.ask(then)[0]
            if result.trace:
                result = addons.service("GPU times", "Reading a trace")(result)
            return self._finish(running, "whole", result)

    @contextmanager
    def opened(self, arm: Arm, planned: Command) -> Iterator[RunningTrial]:
        """Launch one trial of a variant, and yield it so that the caller can send it commands.

        `planned` is the command that the process prepares for as it starts.
        """
        self.prepare([arm])
        with self._started(arm, planned) as running:
            running.await_launch()
            yield running
            self._finish(running, "whole", PassResult())

    def sequential(self, arms: Sequence[Arm], plan: planning.Plan) -> None:
        """Run the variants' trials one after another, in a random order."""
        self.prepare(arms)
        for arm, steps in shuffled(list(zip(arms, plan.steps, strict=True))):
            self.alone(arm, amount(plan.warmup), amount(steps))

    def interleaved(self, arms: Sequence[Arm], plan: planning.Plan) -> None:
        """Run one trial of each variant, alternating between them a few steps at a time.

        While one variant runs, the others are suspended.
        """
        self.prepare(arms)
        with ExitStack() as stack:
            order = shuffled(list(zip(arms, plan.steps, strict=True)))
            live = []
            # A build may autotune, which on a GPU must not be timed against another's load.
            for group in [order] if self.on_cpu else [[trial] for trial in order]:
                starting = [(stack.enter_context(self._started(arm)), n) for arm, n in group]
                # Waiting is not enough: idle OpenMP threads spin, on another variant's cores.
                for running, _ in starting:
                    running.await_launch()
                    running.process.suspend()
                live += starting
            for running, _ in shuffled(live):
                running.run_slice(amount(plan.warmup), None)
            for slice_index in range(plan.slices):
                for running, steps in shuffled(live):
                    running.run_slice(
                        None, amount(planning.steps_in_slice(steps, plan.slices, slice_index))
                    )
            for running, _ in live:
                running.process.resume()
                self._finish(running, "turns", PassResult())

    @contextmanager
    def _started(self, arm: Arm, planned: Command | None = None) -> Iterator[RunningTrial]:
        """Launch a variant's process, yield the running trial, and end it after the block."""

        def launch(span: JobLength, planned: Command | None) -> TrialProcess:
            """Launch the variant's process, for the first time or after its script has ended."""
            start = self.describe(arm, self.seed)._replace(span=span, planned=planned)
            return self.interpreters.launch(arm, start, self.forks)

        running = RunningTrial(launch, self.spans.get(arm.label, arm.span), planned)
        try:
            yield running
        finally:
            running.process.end()
            self.spans[arm.label] = running.span

    def _finish(self, running: RunningTrial, method: str, result: PassResult) -> Trial:
        """End a running trial, and store and return its record."""
        process, began = running.process, time.monotonic()
        has_children = process.has_workers()
        ending: TrialSummary = process.ask(commands.Finish())
        process.end(EXIT_GRACE_SECONDS if process.exits_when_finished else 0)
        trial = Trial(
            process.label,
            self.number,
            self.seed,
            method,
            startup_seconds=running.startup_seconds + time.monotonic() - began,
            warmup=running.warmup,
            windows=running.windows,
            found=result._replace(calls=list(map(_without_secrets, result.calls))),
            output=redaction.tail(process.output, STORED_OUTPUT_CHARACTERS),
            span=running.span,
            unsent=running.attempts,
            **ending._replace(background=ending.background or has_children)._asdict(),
        )
        self.keep(trial)
        return trial


def amount(steps: int, seconds: float = 0.0) -> Amount | None:
    """Return an `Amount` of at least `steps` steps and `seconds`, or None if `steps` is 0."""
    return Amount(steps, seconds) if steps else None


def _without_secrets(call: OperatorCall) -> OperatorCall:
    """Redact secrets in an operator call's arguments, before they are escaped or shortened."""
    return call._replace(arguments=redaction.redactor()(call.arguments))


def shuffled(items: list) -> list:
    """Return the items in a random order."""
    # Not seeded: the same order in every run would turn its luck into a bias.
    return random.SystemRandom().sample(items, len(items))
