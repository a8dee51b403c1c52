"""Which phases and lines got slower, between the variants of a comparison."""

import math
import statistics
from collections import defaultdict
from pathlib import Path

import pandas as pd

from slowbook.book import experiments
from slowbook.book.session import active
from slowbook.explain import wording
from slowbook.explain.comparison import Comparison
from slowbook.explain.results import Result
from slowbook.measure.bench import Bench
from slowbook.records.findings import Named
from slowbook_diagnose.comparing import regression_check
from slowbook_diagnose.pages.rows import LineRow
from slowbook_diagnose.profile import recorder
from slowbook_diagnose.profile.inside.record import RecordProfile
from slowbook_diagnose.profile.inside.timeline import APART, HELD_OUT
from slowbook_diagnose.profile.measurements import Measurements, least_waiting
from slowbook_diagnose.profile.rows import lines, phases

SAMPLED_SECONDS, QUICK_SECONDS = 3.0, 0.5
LEAST_GAIN = 0.015  # share of the baseline's step. A smaller slowdown is sampling noise
LINES_SHOWN = 5
BLOCKS, ERRORS = 6, 3  # blocks of samples; standard errors by which a line must have slowed


class Gains(Result):
    """The phases and lines that got slower, each with the share of the baseline's time `added`.

    The machine's speed drifts between the two profiling runs. So only their shares are used, and
    the candidate's are scaled by the ratio that was measured in pairs.
    """

    def __init__(self, bench: Bench, comparison: Comparison) -> None:
        baseline, *candidates = comparison.experiment.arms
        by_row = zip(comparison.rows(), candidates, strict=True)
        row, candidate = max(by_row, key=lambda pair: pair[0]["time_ratio"])
        asked = RecordProfile(
            QUICK_SECONDS if bench.quick else SAMPLED_SECONDS, only_breakdown=True
        )
        _, as_it_was = recorder.record(
            bench, f"where {baseline.label} spends time", baseline, asked
        )
        name = f"where {candidate.label} loses time"
        self.experiment, as_it_is = recorder.record(bench, name, candidate, asked)
        self._row = row
        old, new = arms = least_waiting(as_it_was), least_waiting(as_it_is)
        folders = [Path(bench.locate(arm).folder).resolve() for arm in (baseline, candidate)]
        scales = [1 / _timed_share(old), row["time_ratio"] / _timed_share(new)]
        before, after = ({r["phase"]: r["share"] for r in phases(measured)} for measured in arms)
        by_phase = [
            {"phase": phase, "added": share * scales[1] - before.get(phase, 0.0) * scales[0]}
            for phase, share in after.items()
            if phase not in APART
        ]
        own_lines = [
            [r | {"share": r["share"] * scale} for r in lines(measured, folder)]
            for measured, folder, scale in zip(arms, folders, scales, strict=True)
        ]
        self.phases = _largest(by_phase)
        # Every line is scaled by the ratio, and so shares its error.
        error = (row["high"] - row["low"]) / 2 if row["high"] and row["low"] else 0.0
        noises = [_standard_errors(measured) for measured in arms]

        def is_beyond_noise(gain: Named) -> bool:
            """Say whether a line's added time exceeds the errors of the ratio and of sampling."""
            before = _total(
                [
                    line_share
                    for line_share in own_lines[0]
                    if line_share["source"] == gain["source"]
                ]
            )
            sampling = (n[gain["source"]] * scale for n, scale in zip(noises, scales, strict=True))
            return gain["added"] > error * before + ERRORS * math.hypot(*sampling)

        self.by_line = _largest(list(filter(is_beyond_noise, line_gains(*own_lines))))[:LINES_SHOWN]
        self.rank = new.recording.rank if len(new.ranks) > 1 else None

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each line that got slower."""
        return pd.DataFrame(self.by_line)

    def details(self) -> Named:
        """Return the phases and source lines that got slower, for the finding's `details`."""
        return {"phases": self.phases, "lines": self.by_line, "rank": self.rank}

    def lines(self) -> list[str]:
        """Return the sentences that name the phases and source lines that got slower."""
        if not self.phases:
            return ["No phase got slower by enough to stand out."]
        listed = ", ".join(
            f"{phase_times['phase']} {self._added(phase_times)}" for phase_times in self.phases
        )
        on_rank = "" if self.rank is None else f" on rank {self.rank}"
        return [
            f"Time added to a step{on_rank}, by phase: {listed}.",
            *(f"{_place(e)} is slower by {self._added(e)}: {e['source']}" for e in self.by_line),
        ]

    def markdown(self) -> str:
        """Return the phases and source lines that got slower as Markdown, for a pull request."""
        rows = [
            [
                regression_check.code(_place(row)),
                row["phase"],
                self._added(row),
                regression_check.code(row["source"]),
            ]
            for row in self.by_line
        ]
        table = regression_check.table(["Line", "Phase", "Slower by", "Source"], rows)
        return self.lines()[0] + (f"\n\n{table}" if rows else "")

    def _added(self, row: Named) -> str:
        """Format how much slower a phase or line got, in seconds and as a percentage of a step."""
        seconds = wording.seconds(row["added"] * self._row["baseline_seconds"])
        return f"{seconds} (+{row['added']:.0%})"


def line_gains(old: list[LineRow], new: list[LineRow]) -> list[Named]:
    """Return how much slower each source line of the new version is, as a share of the time.

    Lines move between commits, so they are matched by their text. The time of an old line with no
    match is subtracted from the unmatched new lines of its function, which probably replaced it.
    """
    before, after = _by_text(old), _by_text(new)
    removed: dict[str, float] = defaultdict(float)
    added: dict[str, float] = defaultdict(float)
    for totals, ours, theirs in ((removed, before, after), (added, after, before)):
        for key in ours.keys() - theirs.keys():
            totals[key[0]] += _total(ours[key])
    line_rows = []
    for key, rows in after.items():
        earlier = before.get(key, [])
        replaced = 0.0 if earlier else removed[key[0]] * _total(rows) / added[key[0]]
        leading = max(rows, key=lambda row: row["share"] - _total(earlier, row["phase"]))
        where = {name: dict(leading)[name] for name in ("file", "line", "cell", "phase", "source")}
        line_rows.append(where | {"added": _total(rows) - _total(earlier) - replaced})
    return line_rows


def _standard_errors(measured: Measurements) -> dict[str, float]:
    """Return the standard error of each source line's share of the time, keyed by its text.

    The error is estimated by splitting the profiler's samples into six consecutive blocks.
    """
    moments = [m for m in measured.recording.timeline.moments if m.place.phase not in APART]
    shares: dict[str, list[float]] = defaultdict(lambda: [0.0] * BLOCKS)
    for number in range(BLOCKS):
        block = moments[number * len(moments) // BLOCKS : (number + 1) * len(moments) // BLOCKS]
        total = sum(run.seconds for run in block)
        for run in block:
            shares[measured.source(run.place.location)][number] += run.seconds / total
    errors = {
        text: statistics.stdev(line_shares) / math.sqrt(BLOCKS)
        for text, line_shares in shares.items()
    }
    return defaultdict(float, errors)


def _by_text(rows: list[LineRow]) -> dict[tuple[str, str], list[LineRow]]:
    """Group profiled lines by function and source text, leaving out validation and checkpoints."""
    grouped = defaultdict(list)
    for row in rows:
        if row["phase"] not in APART:
            grouped[row["function"], row["source"]].append(row)
    return grouped


def _total(rows: list[LineRow], phase: str | None = None) -> float:
    """Sum the profiled lines' shares of the time, in one phase or in all phases."""
    return sum(row["share"] for row in rows if phase in (None, row["phase"]))


def _timed_share(measured: Measurements) -> float:
    """Return the share of the time that a comparison times: all but validation and checkpoints."""
    return max(1 - measured.breakdown.share(*APART, HELD_OUT), 1e-6)


def _largest(rows: list[Named]) -> list[Named]:
    """Return the phases or lines that slowed down most, largest first.

    Leave out any that added under a fifth as much as the first, or under 1.5% of a step.
    """
    rows = sorted(rows, key=lambda row: -row["added"])
    return [row for row in rows if row["added"] >= max(LEAST_GAIN, rows[0]["added"] / 5)]


def _place(row: Named) -> str:
    """Format a profiled line's location as "file:line", with its notebook cell if it has one."""
    return f"{row['file']}:{row['line']}" + (f" in cell {row['cell']}" if row["cell"] else "")


def gains(comparison: Comparison) -> Gains:
    """Profile the baseline and slowest candidate, and return the phases and lines that slowed."""
    return experiments.keep_result(Gains(active()[0].bench, comparison))
