"""The time that a run has left, and one line that says what is being measured."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from slowbook.quantities import duration

Show = Callable[[str], None]
# When estimating the time left, one experiment counts as at most this share of the run's budget.
LARGEST_PART = 0.25
REMINDER_SECONDS = 4.0


class Progress:
    """Tracks the time that a run has spent measuring, and shows a progress line.

    `budget` is the seconds that the run should usually take, and `ceiling` is its hard limit.
    """

    def __init__(
        self,
        budget: float,
        ceiling: float,
        open_line: Callable[[], Show],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.budget, self.ceiling, self._open_line, self._clock = budget, ceiling, open_line, clock
        self.spent: dict[str, float] = {}  # by experiment
        self.more_follows = False  # whether the run shares its time among several experiments
        self._show: Show = lambda text: None
        self._name, self._expected, self._began = "", 0.0, 0.0
        self._said = object()  # replaced by each message, so that `_remind` can detect silence

    def budget_left(self) -> float:
        """Return the seconds left in the run's time budget, which are negative if overspent."""
        return self.budget - sum(self.spent.values())

    def seconds_left(self, name: str = "") -> float:
        """Return the seconds left before the run's hard time limit.

        Time already spent on the experiment called `name` is not counted, so it can be repeated.
        """
        return max(0.0, self.ceiling - sum(s for n, s in self.spent.items() if n != name))

    @contextmanager
    def task(self, name: str, expected_seconds: float | None = None) -> Iterator[None]:
        """Show a progress line labelled `name` during the block.

        Without `expected_seconds`, the line has no estimate of the time left.
        """
        self._name, self._began = name, self._clock()
        self._expected = -1.0 if expected_seconds is None else expected_seconds
        self._show("")  # any line about waiting
        self._show = self._open_line()
        self.say("starting")
        ended = threading.Event()
        reminding = threading.Thread(target=self._remind, args=(ended,), daemon=True)
        reminding.start()
        try:
            yield
        finally:
            ended.set()
            reminding.join()
            self._show("")

    def show_waiting(self, text: str) -> None:
        """Show `text`, such as a notice that the device is busy, until the next task begins."""
        self._show = self._open_line()
        self._show(text)

    def _remind(self, ended: threading.Event) -> None:
        """Show "still running" every few seconds of silence, so a task does not look stuck."""
        message = self._said
        while not ended.wait(REMINDER_SECONDS):
            if message is self._said:
                so_far = duration(self._clock() - self._began)
                with suppress(OSError):  # the next write to the run will report the error
                    self._show(f"{self._name}: still running, after {so_far}")
            message = self._said

    def say(self, detail: str, seconds_to_go: float | None = None) -> None:
        """Update the progress line with this detail, and an estimate of the time left."""
        self._said = object()
        if self._expected < 0:
            self._show(f"{self._name}: {detail}")
            return
        elapsed, part = self._clock() - self._began, LARGEST_PART * self.budget
        if seconds_to_go is not None:
            self._expected = elapsed + seconds_to_go
        elif self.more_follows:
            self._expected = min(self._expected, part)
        left = max(self._expected - elapsed, 1)
        if self.more_follows:
            done = (self.spent | {self._name: self._expected}).values()
            left += max(0.0, self.budget - sum(min(seconds, part) for seconds in done))
        most = self.seconds_left(self._name) - elapsed
        limit = f" (at most {duration(most)})" if most > left else ""
        left = min(left, most) if most >= 1 else left
        self._show(f"{self._name}: {detail}; about {duration(left)} of measuring left{limit}")


def time_allowed(budget: float, ceiling: float) -> str:
    """Return a phrase that says how long a run may measure for."""
    if ceiling > budget:
        return f"until it has its answers, about {duration(budget)} and at most {duration(ceiling)}"
    return f"for up to {duration(ceiling)}, not counting set-up or any training checks"
