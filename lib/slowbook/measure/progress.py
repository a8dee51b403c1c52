"""One line that says what is being measured and how long may be left."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Show = Callable[[str], None]


class Progress:
    def __init__(
        self,
        budget: float,
        open_line: Callable[[], Show],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._budget, self._open_line, self._clock = budget, open_line, clock
        self._spent: dict[str, float] = {}
        self._show: Show = lambda text: None
        self._name, self._allowance, self._began = "", 0.0, 0.0

    @contextmanager
    def task(self, name: str, allowance: float = 0.0) -> Iterator[None]:
        self._name, self._allowance, self._began = name, allowance, self._clock()
        self._show = self._open_line()
        self.say("starting")
        try:
            yield
            # What an experiment leaves of its allowance is not spent later.
            self._spent[name] = allowance
        finally:
            self._show("")

    def say(self, detail: str) -> None:
        elapsed = min(self._clock() - self._began, self._allowance)
        # After a cell that is run again, nothing follows.
        unspent = 0.0 if self._name in self._spent else self._budget - sum(self._spent.values())
        left = max(unspent, self._allowance) - elapsed
        self._show(f"{self._name}: {detail}; up to {duration(max(left, 1))} of measuring left")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.0f} h"
