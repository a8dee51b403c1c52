"""State what was measured at a line: its time, what it calls, and what it makes.

Nothing here judges. Each sentence rests on the samples, or on the calls that were watched.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

from slowbook.quantities import count, seconds, size
from slowbook.records.location import Location
from slowbook_diagnose.profile.inside.evidence import ArrayInfo, Callee, ResultHistory, WatchedLine
from slowbook_diagnose.profile.inside.timeline import (
    APART,
    HELD_OUT,
    IN_BACKWARD,
    PAGE_FAULT_SECONDS,
    LineTime,
)
from slowbook_diagnose.profile.measurements import Measurements

LEAST_SHARE = 0.05  # of a step, for a line to be among the slow ones
LEAST_PART = 0.15  # of a line's time, for a callee or an observation to be given
MOST_CALLEES = 2
MANY_CALLS = 20
K = TypeVar("K")


def slowest_lines(measured: Measurements) -> list[Location]:
    """Return the user's source lines that take at least 5% of a step, slowest first.

    A line that mostly waits for batches is followed by the slowest line of the workers or threads
    that make them.
    """
    breakdown, slowest = measured.breakdown, []
    for line, share in breakdown.shares_by(lambda place: place.location).items():
        if line and share >= LEAST_SHARE:
            slowest.append(line)
            if _waiting_share(measured, line) > share / 2:
                slowest += list(_background_shares(measured))[:1]
    return list(dict.fromkeys(slowest))


def heading(measured: Measurements, line: Location) -> str:
    """Return a sentence on how much time a source line takes, or "" if it takes little itself."""
    share, background = measured.breakdown.own_share(line), _background_shares(measured)
    repeated = measured.evidence.repeated
    if repeated and repeated.defined_at and line == repeated.called_at and repeated.share > share:
        return ""  # its time is in the function that it calls
    if share >= LEAST_SHARE:
        times = f"{seconds(share * measured.whole)} of {seconds(measured.whole)}"
        on_rank = f" on rank {measured.recording.rank}" if len(measured.ranks) > 1 else ""
        return f"{line.short} takes {share:.0%} of each step{on_rank} ({times})."
    if line in background and (waiting := _waiting_share(measured)) >= LEAST_SHARE:
        return (
            f"{line.short} takes {background[line]:.0%} of the time in which batches are made "
            f"in the background. The step waits for them {waiting:.0%} of the time."
        )
    return ""


def facts(measured: Measurements, line: Location) -> list[str]:
    """Return sentences on how often a source line runs, what it calls and what it makes.

    For a line that mostly waits for batches, say so, and name the work that it waits for.
    """
    if _waiting_share(measured, line) > measured.breakdown.own_share(line) / 2:
        parts = _shares((entry.within, entry.seconds) for entry in _background(measured))
        largest = [f"{part:.0%} in {name}" for name, part in parts.items() if name][:MOST_CALLEES]
        spent = f" That work is {' and '.join(largest)}." if largest else ""
        return [f"It waits for batches, which are made in the background.{spent}"]
    return list(LineFacts(measured, line).sentences())


class LineFacts:
    def __init__(self, measured: Measurements, line: Location) -> None:
        self._measured, self._breakdown, self._line = measured, measured.breakdown, line
        self._share = measured.breakdown.own_share(line)
        self._is_in_background = self._share < LEAST_SHARE and line in _background_shares(measured)
        unseen = WatchedLine(line, 0, 1, None, None, [], [])
        self._watched = next((w for w in measured.evidence.lines if w.location == line), unseen)

    def sentences(self) -> Iterator[str]:
        """Yield how often the line runs, what it calls, what it makes, and what else was seen."""
        watched = self._watched
        caller = f"called from {watched.called_from.short}" if watched.called_from else ""
        if watched.runs >= 2:
            per = self._per(watched.share_of_steps, "in a typical step")
            runs = f"It runs {watched.runs:,.0f} times {per}"
            yield f"{runs}, {caller}." if caller else f"{runs}."
        elif caller:
            yield f"It is {caller}."
        # A line that only sets up what is slow has no time of its own to divide.
        callees = list(self._callees()) if heading(self._measured, self._line) else []
        yield from callees
        results = watched.results
        if results and results.last.shape and not any("making" in callee for callee in callees):
            yield f"It makes {_made(results)}."
        yield from self._observations()

    def _callees(self) -> Iterator[str]:
        """Yield a sentence for each operator or library function that takes much of the line's
        time.
        """
        direct = [operator for operator in self._watched.operators if not operator.within]
        for operator in sorted(direct, key=lambda callee: -callee.seconds)[:MOST_CALLEES]:
            if operator.seconds * operator.share_of_steps >= LEAST_PART * self._running_seconds():
                yield f"It calls torch's {operator.name}: {self._calls(operator)}."
        functions = dict(list(self._function_parts().items())[:MOST_CALLEES])
        for name, part in functions.items():
            if part >= LEAST_PART or part * self._share >= LEAST_SHARE:
                suffix = " and its backward pass" if self._has_backward_time(name) else ""
                yield f"{part:.0%} of its time is in {self._function(name, suffix)}."
        for phase, share in self._shares_by("phase").items():
            part = share / self._share
            if phase == "backward" and part >= LEAST_PART:
                yield f"Backward passes are {part:.0%} of its time in all."
            elif phase in (*APART, HELD_OUT) and part >= LEAST_PART:
                name = self._breakdown.leading_part(self._line, phase) if part < 0.9 else ""
                inside = (
                    f", whose largest part is {name if name in functions else self._function(name)}"
                )
                yield f"{part:.0%} of its time is {phase}{inside if name else ''}."

    def _function(self, name: str, suffix: str = "") -> str:
        """Return a library function's name for a report, with its call count if it has one."""
        seen = [function for function in self._watched.functions if function.name == name]
        return f"{name}{suffix}: {self._calls(seen[0])}" if seen else f"{name}{suffix}"

    def _has_backward_time(self, function: str) -> bool:
        """Say whether the line's time in a library function includes a backward pass."""
        wanted = (self._line, function, "backward")
        return self._breakdown.share_of(lambda at: (at.location, at.within, at.phase) == wanted) > 0

    def _function_parts(self) -> dict[str, float]:
        """Return the share of the line's time in each library function, the largest first."""
        if not self._is_in_background:
            shares = self._shares_by("within")
            return {name: shares[name] / self._share for name in shares if name != IN_BACKWARD}
        background = [
            entry for entry in _background(self._measured) if entry.location == self._line
        ]
        parts = _shares((entry.within, entry.seconds) for entry in background)
        return {name: part for name, part in parts.items() if name}

    def _running_seconds(self) -> float:
        """Return the line's time in a step or a batch, without its backward pass."""
        measured = self._measured
        if not self._is_in_background:
            return (self._share - self._shares_by("phase").get("backward", 0.0)) * measured.whole
        batches = measured.in_process.seconds if measured.in_process else [math.inf]
        return _background_shares(measured)[self._line] * statistics.fmean(batches)

    def _calls(self, callee: Callee) -> str:
        """Describe how often a function is called, and what it makes."""
        calls = "1 call" if round(callee.calls) == 1 else f"{callee.calls:,.0f} calls"
        text = f"{calls} {self._per(callee.share_of_steps)}"
        return f"{text}, making {_made(callee.results)}" if callee.results else text

    def _per(self, share_of_steps: float, every_step: str = "a step") -> str:
        """Return the unit for a count, such as "a step" or "a batch"."""
        if self._is_in_background:
            return "a batch"
        return every_step if share_of_steps >= 1 else "in each step that has any"

    def _observations(self) -> Iterator[str]:
        """Yield sentences on repeated calls, unused results, zero gradients and page faults."""
        line, measured, breakdown = self._line, self._measured, self._breakdown
        repeated = measured.evidence.repeated
        if repeated and line == repeated.called_at:
            yield (
                f"{repeated.name} gave the same result whenever it had the same inputs: "
                f"{repeated.calls:,} calls had {count(repeated.distinct, 'set')} of them."
            )
        step_seconds, steps = self._share * measured.whole, len(breakdown.timeline.numbers)
        # A GPU's operators are timed as they are launched, so their seconds say nothing.
        operations = [] if measured.recording.on_gpu else breakdown.operations
        operations = [entry for entry in operations if entry.place.location == line]
        if sum(entry.unread_seconds for entry in operations) > step_seconds / 2:
            yield "No later call of torch reads most of what it computes."
        if sum(entry.ungraded_seconds for entry in operations) > step_seconds / 2:
            yield "Most rows of its result get a gradient of zero."
        faults = breakdown.page_faults()[line] / max(steps, 1)
        if faults * PAGE_FAULT_SECONDS > LEAST_PART * step_seconds > 0:
            yield f"It has {faults:,.0f} page faults a step, from newly allocated memory."

    def _shares_by(self, field: str) -> dict[str, float]:
        """Return the line's share of the step time, grouped by phase or by library function.

        `field` is "phase" or "within".
        """
        return self._breakdown.shares_by(
            lambda place: getattr(place, field) if place.location == self._line else ""
        )


def _made(results: ResultHistory) -> str:
    """Describe the tensors that a line or a call makes, such as "[64, 3] float32 (768 bytes)"."""
    first, last, largest, calls, _ = results
    if not largest.shape and calls >= MANY_CALLS:
        return "a single value each time"
    if results.is_growing:
        return f"a result that keeps growing, from {first.shape} to {_array(largest)}"
    return _array(last) if first == last == largest else f"up to {_array(largest)}"


def _array(made: ArrayInfo) -> str:
    """Describe an array's shape, dtype and size."""
    return f"{made.shape} {made.dtype} ({size(made.nbytes)})"


def _background(measured: Measurements) -> list[LineTime]:
    """Return the stack samples of the loader's workers, or threads, that make the batches."""
    return measured.lines("worker") if measured.workers else measured.lines("thread")


def _background_shares(measured: Measurements) -> dict[Location, float]:
    """Return each line's share of the time in which batches are made in the background."""
    return _shares((sample.location, sample.seconds) for sample in _background(measured))


def _shares(amounts: Iterable[tuple[K, float]]) -> dict[K, float]:
    """Total the amounts by key, and return each key's share, largest first."""
    totals: dict[K, float] = defaultdict(float)
    for key, amount in amounts:
        totals[key] += amount
    whole = sum(totals.values())
    return {k: totals[k] / whole for k in sorted(totals, key=lambda k: -totals[k]) if totals[k]}


def _waiting_share(measured: Measurements, line: Location | None = None) -> float:
    """Return the share of the step time spent waiting for batches made in the background.

    If `line` is given, only the wait at that source line counts.
    """
    if not (measured.workers or _background(measured)):
        return 0.0
    return measured.breakdown.share_of(
        lambda place: (
            place.is_fetch
            and place.phase == "data"
            and place.location == place.loop_line
            and line in (None, place.location)
        )
    )
