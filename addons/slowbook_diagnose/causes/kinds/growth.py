"""Steps get slower, or memory grows, as the job goes on."""

import collections
import itertools
import math
import re
import statistics
from typing import Any

from slowbook.quantities import seconds, significant
from slowbook.records.location import Location
from slowbook_diagnose.causes.cause import Found, Rule
from slowbook_diagnose.profile import thresholds
from slowbook_diagnose.profile.inside.evidence import GrowingValue, GrowthEvidence
from slowbook_diagnose.profile.inside.timeline import APART, Moment
from slowbook_diagnose.profile.measurements import Measurements

BLOCKS = 5


# It has no least share, since growing memory costs no time until it runs out.
@Rule("growth", least_share=0.0, see_also=("slower_every_step",))
def growth(measured: Measurements) -> Found | None:
    """Find growth in the step time, in a line's result, in memory or in the number of hooks."""
    evidence = measured.evidence.growth
    if not evidence or len(measured.steps) < 2 * BLOCKS:
        return None
    in_time = None if evidence.does_more else _in_time(measured, evidence.growing_values)
    in_time = in_time or _in_a_result(measured)
    return in_time or _in_memory(measured, evidence) or _in_hooks(measured, evidence.growing_values)


def _in_time(measured: Measurements, growing_values: list[GrowingValue]) -> Found | None:
    """Find steps that get steadily slower, in a way that drift in machine speed cannot explain."""
    times = [statistics.median(b) for b in _blocks([s.wait + s.step for s in measured.steps])]
    rises = sum(later > earlier for earlier, later in itertools.pairwise(times))
    line = _growing_line(measured.recording.timeline.moments) or _slow_line_using(
        growing_values, measured
    )
    if not times[0] or rises < BLOCKS - 2:
        return None
    # A machine's speed drifts too, but that slows every line alike.
    is_explained = (line and growing_values) or any(
        growing.unit == "hooks" for growing in growing_values
    )
    least = thresholds.LEAST_SLOWDOWN if is_explained else thresholds.PLAIN_SLOWDOWN
    if times[-1] / times[0] < (
        thresholds.COPYING_SLOWDOWN if _copies_to_grow(line, growing_values) else least
    ):
        return None
    if not (line or is_explained or any("graph" in growing.unit for growing in growing_values)):
        return None
    steps = len(measured.steps)
    a_step = (times[-1] - times[0]) / (steps * (BLOCKS - 1) / BLOCKS)
    text = f"Over {steps:,} steps, a step went from {seconds(times[0])} to {seconds(times[-1])}."
    growing = max(growing_values, key=lambda value: _suspicion(measured, value, line), default=None)
    text += f" The time is added at {line}." if line else ""
    text += (
        f" {_in_words(growing)}" if growing else " None of the job's variables was seen to grow."
    )
    where = growing.where if growing else line
    if (
        growing
        and line
        and growing.unit in ("items", "values")
        and _is_used_at(measured, growing, line)
    ):
        where = line  # the line that goes through the whole value in every step
    first = times[0] - a_step * (steps / BLOCKS / 2 + measured.recording.timeline.numbers[0])
    share = 1 - max(first, times[0] / 2) / times[-1]
    if where == line:
        share = max(share, measured.breakdown.share_of(lambda place: place.location == line))
    sentence = f"every step is slower than the last, which by now takes {share:.0%} of the time"
    phases = measured.breakdown.phases_of(line) if line else ()
    return Found(share, where, "", text, sentence, is_clear=True, phases=phases)


def _in_a_result(measured: Measurements) -> Found | None:
    """Find a slow line that makes a larger array in every step, which no drift can explain."""
    for line in measured.evidence.lines:
        results, share = line.results, measured.breakdown.own_share(line.location)
        is_growing = results and results.is_growing and results.rises == results.calls - 1
        # One that grows only within a step starts again in the next.
        if results and is_growing and line.share_of_steps == 1 and share >= thresholds.CLEAR_SHARE:
            text = f"Its result went from {results.first.shape} to {results.last.shape}."
            sentence = f"making a result that grows with every step takes {share:.0%} of the time"
            return Found(share, line.location, "", text, sentence, is_clear=True)
    return None


def _in_memory(measured: Measurements, evidence: GrowthEvidence) -> Found | None:
    """Find steady growth in memory use, if a variable that holds tensors grows too."""
    growing_values = [value for value in evidence.growing_values if value.has_tensors]
    if (
        not (growing_values and measured.recording.timeline.trains)
        or len(evidence.memory) < 2 * BLOCKS
    ):
        return None
    floors = [min(block, key=lambda reading: reading[1]) for block in _blocks(evidence.memory)]
    (first, before), (last, after) = floors[1], floors[-1]
    a_step = (after - before) / max(last - first, 1)
    is_steady = all(later[1] > earlier[1] for earlier, later in itertools.pairwise(floors[1:]))
    if not is_steady or a_step / measured.whole < thresholds.LEAST_BYTES_A_SECOND:
        return None
    growing = max(growing_values, key=lambda value: _suspicion(measured, value, None))
    text = f"It grew steadily over {len(measured.steps):,} steps. {_in_words(growing)}"
    sentence = f"memory grows by {a_step / 1024:,.0f} KiB with every step"
    return Found(0.0, growing.where, "", text, sentence, is_clear=True)


def _in_hooks(measured: Measurements, growing_values: list[GrowingValue]) -> Found | None:
    """Find PyTorch hooks that are added in every step, even if their cost does not show yet."""
    growing = next(
        (value for value in growing_values if value.unit == "hooks" and value.where), None
    )
    if growing is None:
        return None
    text = f"{_in_words(growing)} Over {len(measured.steps):,} steps, their cost did not show yet."
    sentence = "more hooks are added with every step, and never removed"
    return Found(0.0, growing.where, "", text, sentence, is_clear=True)


def _blocks(values: list[Any]) -> list[list[Any]]:
    """Split a list into five consecutive blocks."""
    return [
        values[n * len(values) // BLOCKS : (n + 1) * len(values) // BLOCKS] for n in range(BLOCKS)
    ]


def _growing_line(moments: list[Moment]) -> Location | None:
    """Return the line whose share of the time has grown most, if that is beyond chance."""
    in_steps = [moment for moment in moments if moment.place.phase not in (*APART, "unexplained")]
    if len(in_steps) < 10 * BLOCKS:
        return None
    blocks = _blocks(in_steps)
    shares = []
    for block in (blocks[0], blocks[-2] + blocks[-1]):
        by_line: Any = collections.Counter()
        total = sum(moment.seconds for moment in block)
        for moment in block:
            by_line[moment.place.location] += moment.seconds / total
        shares.append(by_line)
    line = max(shares[1], key=lambda location: shares[1][location] - shares[0][location])
    mean = (shares[0][line] + shares[1][line]) / 2
    error = math.sqrt(max(mean * (1 - mean), 1e-6) * 1.5 / len(blocks[0]))
    return line if shares[1][line] - shares[0][line] > thresholds.GROWTH_ERRORS * error else None


def _slow_line_using(growing_values: list[GrowingValue], measured: Measurements) -> Location | None:
    """Return a slow source line that uses a growing variable, or None.

    Such a line already takes so much of a step that its share can hardly be seen to grow.
    """
    for line, share in measured.breakdown.shares_by(lambda place: place.location).items():
        if share >= thresholds.LARGE_SHARE and any(
            _is_used_at(measured, growing, line) for growing in growing_values
        ):
            return line
    return None


def _copies_to_grow(line: Location | None, growing_values: list[GrowingValue]) -> bool:
    """Say whether this line makes an array longer, which copies all of it.

    The longer the array already is, the smaller the slowdown from step to step looks.
    """
    return any(growing.unit == "values" and _grows_at(growing, line) for growing in growing_values)


def _grows_at(growing: GrowingValue, line: Location | None) -> bool:
    """Say whether `line` is the source line that makes a growing variable larger."""
    return bool(growing.where and line and growing.where[:2] == line[:2])


def _is_used_at(measured: Measurements, growing: GrowingValue, line: Location | None) -> bool:
    """Say whether a source line makes a growing variable larger, or mentions its name."""
    return _grows_at(growing, line) or growing.what in re.findall(r"\w+", measured.source(line))


def _suspicion(
    measured: Measurements, growing: GrowingValue, growing_line: Location | None
) -> tuple[bool, ...]:
    """Return a sort key for how likely a growing variable is to be the cause of the slowdown."""
    is_used_there = _is_used_at(measured, growing, growing_line)
    return growing.unit == "hooks", is_used_there, "graph" in growing.unit, growing.has_tensors


def _in_words(growing: GrowingValue) -> str:
    """Return a sentence on how much a variable grows in each step, and at which line."""
    gained = f"{significant(growing.a_step)} {growing.unit}"
    return f"With each step, {growing.what} gains {gained}, at {growing.where}."
