"""Count a job's steps in shared memory, where slowbook can read them while the job is blocked."""

import ctypes
import mmap
import os
import time

from slowbook.worker.process import scratch


class StepCounter(ctypes.Structure):
    # After its final command, the job is told when the sandbox stops it, and replies.
    _fields_ = (
        ("steps", ctypes.c_int64),
        ("first_step_time", ctypes.c_double),
        ("has_final_command", ctypes.c_bool),
    )

    @classmethod
    def open(cls, trial_folder: str = "") -> "StepCounter":
        """Return the counter that a trial shares with slowbook's own process."""
        with open(os.path.join(trial_folder or scratch.trial_folder(), "steps"), "a+b") as file:
            file.truncate(ctypes.sizeof(cls))
            return cls.from_buffer(mmap.mmap(file.fileno(), ctypes.sizeof(cls)))

    def note(self, steps: int) -> None:
        """Record the number of steps so far, and when the first one ended."""
        if steps == 1:
            self.first_step_time = time.monotonic()
        self.steps = steps
