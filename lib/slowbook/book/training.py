"""Check that arms train as a baseline does."""

from collections.abc import Sequence
from functools import cached_property

from slowbook.explain.training import SameTraining
from slowbook.measure.arm import Arm
from slowbook.measure.bench import Bench
from slowbook.measure.trials import Experiment
from slowbook.records.passes import PassResult, Training
from slowbook.worker.commands import RecordTraining

STEPS = 4
SAMPLE_SECONDS = 4.0


class TrainingCheck:
    """Runs the baseline once, however many arms it checks. `workers` is what loaders then have."""

    def __init__(
        self,
        bench: Bench,
        baseline: Arm,
        steps: int = STEPS,
        workers: int = 0,
        lists_samples: bool = True,
    ) -> None:
        self._bench, self._baseline = bench, baseline
        self._asked = RecordTraining(steps, workers, SAMPLE_SECONDS if lists_samples else 0.0)

    def of(self, *arms: Arm) -> SameTraining:
        original = self._original
        result = SameTraining(self._record(f"training of {arms[-1].label}", arms, self._asked))
        result.baseline, result.original, result.nudged = self._baseline.label, original, None
        result.steps_checked = self._asked.steps
        if any(trial.found.training != original.training for trial in result.counted()):
            result.nudged = self._nudged
        return result

    @cached_property
    def _original(self) -> PassResult:
        name = f"training of {self._baseline.label}"
        return self._record(name, [self._baseline], self._asked).trials[0].found

    @cached_property
    def _nudged(self) -> Training | None:
        asked = self._asked._replace(nudged=True, sample_seconds=0.0)
        return self._record("what rounding does", [self._baseline], asked).trials[0].found.training

    def _record(self, name: str, arms: Sequence[Arm], asked: RecordTraining) -> Experiment:
        return self._bench.once(name, "training", arms, then=asked)
