"""Choose the slowest lines, here and in the loader's workers, and watch them for some steps."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable

from slowbook.records.location import Location
from slowbook.worker.overrides import changed_copy
from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside.evidence import WatchedLine
from slowbook_diagnose.profile.inside.line_watch import LineWatch
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.probes.probe import Probe

LEAST_SHARE = 0.02  # of the samples, for a line or a function to be watched
LEAST_AWAITED_SHARE = 0.15  # for a line that runs only now and then, as a validation's does
FEWEST_STEPS, USUAL_STEPS, BATCHES = 2, 12, 2


class SlowLines(Probe):
    def look(self, live: LiveJob) -> Routine:
        """Trace the slowest lines for some steps, and return each one's runs, calls and results."""
        in_workers = _watch_workers(live)
        if not live.timeline.operations:  # a compiled job would be compiled again
            return in_workers
        shares = _line_shares(
            (m.place.location, m.place.within, m.seconds) for m in live.timeline.moments
        )
        watch, recorder = LineWatch(live.recorder, _wanted(shares)), live.recorder
        awaited = [key for key, share in shares.items() if share >= LEAST_AWAITED_SHARE]
        began, most = recorder.clock(), max(1, live.steps_left / 4)

        def needs_more() -> bool:
            """Say whether to trace the slow lines for another step."""
            spent = recorder.clock() - began
            if watch.step < (FEWEST_STEPS - 1 if live.is_slow else FEWEST_STEPS):
                return True
            if all(_was_seen(watch, *key) for key in awaited):
                return watch.step < USUAL_STEPS and spent < live.seconds / 5
            return spent < live.seconds

        with watch.watching():
            while watch.step < most and recorder.team.goes_on(needs_more()):
                yield
                watch.step += 1
        return watch.summaries() + in_workers


def _watch_workers(live: LiveJob) -> list[WatchedLine]:
    """Trace the DataLoader workers' slow lines, by loading a few batches in this process."""
    sampled = [
        line_time
        for line_time in live.evidence.get("workers") or ()
        if line_time.during == "worker"
    ]
    wanted = _wanted(
        _line_shares(
            (line_time.location, line_time.within, line_time.seconds) for line_time in sampled
        )
    )
    if not wanted:
        return []
    watch, began = LineWatch(live.recorder, wanted), live.recorder.clock()
    with contextlib.suppress(Exception), watch.watching():  # it may work only in a worker
        alone = changed_copy(live.loader, num_workers=0, pin_memory=False)
        for _ in itertools.islice(alone, BATCHES):
            watch.step += 1
            if live.recorder.clock() - began > live.seconds / 5:
                break
        return [line._replace(called_from=None) for line in watch.summaries()]
    return []


def _line_shares(
    samples: Iterable[tuple[Location | None, str, float]],
) -> dict[tuple[Location, str], float]:
    """Return the share of the time at each user's line, and in each library function it calls."""
    seconds: dict[tuple[Location, str], float] = defaultdict(float)
    total = 0.0
    for location, function, sampled in samples:
        total += sampled
        if location and not location.in_library:
            for name in {"", function}:
                seconds[location, name] += sampled
    return {key: spent / total for key, spent in seconds.items() if spent}


def _wanted(shares: dict[tuple[Location, str], float]) -> dict[Location, set[str]]:
    """Return the lines that are slow enough to watch, each with its slow library functions."""
    wanted: dict[Location, set[str]] = defaultdict(set)
    for (location, function), share in shares.items():
        if share >= LEAST_SHARE:
            # A function's name has its package in brackets. "the backward pass" is no function.
            wanted[location] |= {function} if function.endswith(")") else set()
    return wanted


def _was_seen(watch: LineWatch, location: Location, function: str) -> bool:
    """Say whether a watched line, or a function under it, has run yet."""
    line = watch.lines[location]
    return bool(line.functions[function].calls if function in line.functions else line.steps)
