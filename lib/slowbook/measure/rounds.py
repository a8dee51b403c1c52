"""One trial of each arm: taking turns, or one whole run after another."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from slowbook.measure import planning
from slowbook.measure.arm import Arm
from slowbook.measure.launcher import Launcher
from slowbook.measure.processes import TrialProcess
from slowbook.measure.trials import Trial
from slowbook.records.messages import Ending, Start, Target, Windows
from slowbook.records.passes import PassResult
from slowbook.records.steps import Amount, Window
from slowbook.worker import commands

EXIT_GRACE_SECONDS = 2.0


@dataclass
class _Running:
    """A trial's process, and what it has recorded so far."""

    process: TrialProcess
    launched: float
    startup_seconds: float = 0.0
    warmup: Window | None = None
    windows: list[Window] = field(default_factory=list)

    def await_start(self) -> None:
        self.process.reply()
        self.startup_seconds = time.monotonic() - self.launched

    def run(self, warmup: Amount | None, timed: Amount | None) -> None:
        reply: Windows = self.process.ask(commands.Run(warmup, timed))
        self.warmup = reply.warmup or self.warmup
        self.windows += [reply.timed] if reply.timed else []

    def take_turn(self, warmup: Amount | None, timed: Amount | None) -> None:
        self.process.resume()
        self.run(warmup, timed)
        self.process.suspend()


@dataclass
class Round:
    launcher: Launcher
    number: int
    seed: int
    patience_seconds: float
    device: str
    locate: Callable[[Arm], Target]
    keep: Callable[[Trial], None]

    def alone(
        self, arm: Arm, warmup: Amount | None, timed: Amount | None, then: Any = None
    ) -> Trial:
        """Run one whole trial. `then` is an untimed command, whose reply the trial keeps."""
        self.launcher.prepare([arm])
        with self._started(arm, then) as running:
            running.await_start()
            if warmup or timed:
                running.run(warmup, timed)
            found = PassResult() if then is None else running.process.ask(then)
            return self._finish(running, "whole", found)

    def whole(self, arms: Sequence[Arm], plan: planning.Plan) -> None:
        self.launcher.prepare(arms)
        for arm, steps in _shuffled(list(zip(arms, plan.steps, strict=True))):
            self.alone(arm, amount(plan.warmup), amount(steps))

    def turns(self, arms: Sequence[Arm], plan: planning.Plan) -> None:
        self.launcher.prepare(arms)
        with ExitStack() as stack:
            order = _shuffled(list(zip(arms, plan.steps, strict=True)))
            live = []
            # A build may autotune, which on a GPU must not be timed against another's load.
            for group in [order] if self.device == "cpu" else [[each] for each in order]:
                starting = [(stack.enter_context(self._started(arm)), n) for arm, n in group]
                # Waiting is not enough: idle OpenMP threads spin, on the other arm's cores.
                for running, _ in starting:
                    running.await_start()
                    running.process.suspend()
                live += starting
            for running, _ in _shuffled(live):
                running.take_turn(amount(plan.warmup), None)
            for turn in range(plan.turns):
                for running, steps in _shuffled(live):
                    running.take_turn(None, amount(planning.share(steps, plan.turns, turn)))
            for running, _ in live:
                running.process.resume()
                self._finish(running, "turns", PassResult())

    @contextmanager
    def _started(self, arm: Arm, planned: Any = None) -> Iterator[_Running]:
        launched = time.monotonic()
        start = Start(
            target=self.locate(arm),
            device=self.device,
            settings=arm.settings,
            seed=self.seed,
            overrides=arm.outside,
            switches=arm.switches,
            patience_seconds=self.patience_seconds,
            planned=planned,
            checkout=arm.checkout,
        )
        process = self.launcher.launch(arm, self.patience_seconds)
        try:
            process.send(start)
            yield _Running(process, launched)
        finally:
            process.end()

    def _finish(self, running: _Running, method: str, found: PassResult) -> Trial:
        process, began = running.process, time.monotonic()
        has_children = process.has_workers()
        ending: Ending = process.ask(commands.Finish())
        process.end(0 if process.has_ranks else EXIT_GRACE_SECONDS)
        trial = Trial(
            process.label,
            self.number,
            self.seed,
            method,
            startup_seconds=running.startup_seconds + time.monotonic() - began,
            warmup=running.warmup,
            windows=running.windows,
            found=found,
            output=process.output,
            **ending._replace(background=ending.background or has_children)._asdict(),
        )
        self.keep(trial)
        return trial


def amount(steps: int, seconds: float = 0.0) -> Amount | None:
    return Amount(steps, seconds) if steps else None


def _shuffled(items: list) -> list:
    # Not seeded: the same order in every run would turn its luck into a bias.
    return random.SystemRandom().sample(items, len(items))
