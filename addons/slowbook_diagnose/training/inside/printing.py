"""Record the lines that the job prints, and help to tell its results from times and memory."""

import re
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

from slowbook.worker import patching

true_time = time.monotonic
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
_GPU_MEMORY = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
_ballast: list[bytes] = []


class RecordedStream:
    """Stands in for standard output or error, and passes each finished line to `note`."""

    def __init__(self, stream: Any, note: Callable[[str], None]) -> None:
        self._stream, self._note, self._unfinished = stream, note, ""

    def write(self, text: str) -> int:
        """Write text to the real stream, and note each finished line."""
        written = self._stream.write(text)
        *lines, unfinished = (self._unfinished + text).split("\n")
        self._unfinished = "\r" if "\r" in unfinished else unfinished
        for line in lines:
            if "\r" not in line:  # a progress bar is redrawn as often as the time allows
                self._note(line)
        return written

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def record_lines(steps_taken: Callable[[], int]) -> list[tuple[int, str]]:
    """Start capturing the lines with a digit that the job prints after its first step.

    Return the list of (step, line), which grows as the job runs. Earlier lines mostly show
    settings, such as the number of workers, which a fix may change.
    """
    lines: list[tuple[int, str]] = []

    def note(line: str) -> None:
        """Record a printed line if it has a digit, and comes after the job's first step."""
        if steps_taken() and re.search(r"\d", line):
            lines.append((steps_taken(), line))

    sys.stdout, sys.stderr = RecordedStream(sys.stdout, note), RecordedStream(sys.stderr, note)
    warnings.showwarning = lambda *_, **__: None  # a warning is no result, and a fix may remove it
    return lines


class FastClock:
    """A clock that runs twice as fast as the given one.

    It is a class, so that storing it on another class does not make it a method.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._start = clock, clock()

    def __call__(self) -> float:
        return 2 * self._clock() - self._start


def skew_readings() -> None:
    """Distort this process's clocks and memory use, so that printed times and sizes change.

    Comparing the output with an ordinary run's then shows which printed numbers are not results.
    """
    for name in _CLOCKS:
        setattr(time, name, FastClock(getattr(time, name)))
    _ballast.append(b"x" * (128 << 20))
    readings = ["torch.cuda:" + name for name in _GPU_MEMORY]
    patching.wrap(readings, lambda read, *arguments, **options: 2 * read(*arguments, **options))
