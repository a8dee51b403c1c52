"""The steps that a job has taken, kept where slowbook can read them while the job is held."""

import mmap
import os
import time

from slowbook.worker.process import scratch


class StepCounter:
    def __init__(self, trial_folder: str = "") -> None:
        path = os.path.join(trial_folder or scratch.trial_folder(), "steps")
        with open(path, "a+b") as file:
            file.truncate(24)
            self._values = memoryview(mmap.mmap(file.fileno(), 24)).cast("q")

    def note(self, steps: int) -> None:
        self._values[0] = steps
        if steps == 1:
            self._values[1] = int(1000 * time.monotonic())

    def note_final_command(self) -> None:
        """From now on the job is told when the guard stops it, and replies."""
        self._values[2] = 1

    @property
    def steps(self) -> int:
        return self._values[0]

    @property
    def seconds(self) -> float:
        """Since the first step."""
        return time.monotonic() - self._values[1] / 1000 if self.steps else 0.0

    @property
    def has_final_command(self) -> bool:
        return bool(self._values[2])
