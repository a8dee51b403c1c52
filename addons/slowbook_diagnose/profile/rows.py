"""Convert the time breakdown to the rows that a run stores."""

import collections
import itertools
from pathlib import Path

from slowbook.records.findings import Named
from slowbook.records.location import CELL, KERNEL, Location
from slowbook_diagnose.pages.rows import LineRow, PhaseRow
from slowbook_diagnose.profile.breakdown import PHASES
from slowbook_diagnose.profile.inside.timeline import HELD_OUT, IMPORTING, WAITING
from slowbook_diagnose.profile.measurements import Measurements
from slowbook_diagnose.traces.inside.traced import Bar
from slowbook_diagnose.traces.timeline_file import trace_events
from slowbook_diagnose.training.inside.outline import STARTUP

LEAST_LINE_SHARE = 0.002
LEAST_PART_SHARE = 0.02
STARTUP_LINES = 5


def phases(measured: Measurements) -> list[PhaseRow]:
    """Return a row for each phase with its share of the step time, for a diagnosis's `time`."""
    if not measured.breakdown.step_seconds:
        return [{"phase": "unexplained", "share": 1.0}]
    shares = measured.breakdown.shares_by(lambda place: reported_phase(place.phase))
    return [{"phase": phase, "share": shares.get(phase, 0.0)} for phase in PHASES]


def ranks(measured: Measurements) -> list[Named]:
    """Return each rank's time by phase, with waiting as a phase. A single process has no rows."""
    return [
        {
            "rank": rank.recording.rank,
            "waiting": rank.waiting,
            "time": [
                {"phase": p, "share": rank.breakdown.share(p, *([HELD_OUT] if p == "data" else []))}
                for p in (*PHASES, WAITING)
            ],
        }
        for rank in (measured.ranks if measured.ranks[1:] else ())
    ]


def whole_run(measured: Measurements) -> Named | None:
    """Return a record of the whole run's estimated time, by part and by start-up line.

    A run that never ends has no total. Return None if there is no estimate.
    """
    outline, parts = measured.recording.outline, measured.whole_run
    if not (outline and parts):
        return None
    by_line: dict[str, float] = collections.defaultdict(float)
    for _, seconds, _, place, _ in measured.recording.rest.moments:
        is_startup = place.location and place.phase in (STARTUP, IMPORTING)
        by_line[str(place.location)] += seconds if is_startup else 0.0
    scale = parts[STARTUP] / (sum(by_line.values()) or 1)
    largest = sorted(by_line.items(), key=lambda item: -item[1])[:STARTUP_LINES]
    return {
        "seconds": None if outline.is_endless else sum(parts.values()),
        "steps": None if outline.is_endless else outline.steps,
        "parts": parts,
        "startup_lines": [{"where": at, "seconds": s * scale} for at, s in largest if s * scale],
    }


def reported_phase(phase: str) -> str:
    """Map an internal phase name to the one that a diagnosis shows to the user."""
    return {WAITING: "other", HELD_OUT: "data"}.get(phase, phase)


def lines(measured: Measurements, folder: Path) -> list[LineRow]:
    """Return a row for each of the user's source lines and phases, the slowest line first.

    File names are relative to `folder`, where the job runs.
    """
    rows = []
    shares = measured.breakdown.shares_by(lambda place: (place.location, place.phase))
    # The line that costs most comes first, with all of its phases.
    totals = measured.breakdown.shares_by(lambda place: place.location)
    for (at, phase), share in sorted(shares.items(), key=lambda item: -totals.get(item[0][0], 0)):
        if at and share >= LEAST_LINE_SHARE:
            name, _, cell = at.path.partition(CELL)
            path = (folder / name).resolve()
            path = folder / KERNEL if path.name == KERNEL else path
            row = LineRow(
                file=str(path.relative_to(folder) if path.is_relative_to(folder) else path),
                line=at.line,
                cell=int(cell) if cell else None,
                phase=reported_phase(phase),
                function=at.function,
                share=share,
                source=measured.source(at),
                within=measured.breakdown.leading_part(at, phase),
            )
            if parts := _parts(measured, at, phase):
                row["parts"] = parts
            rows.append(row)
    return rows


def _parts(measured: Measurements, at: Location, phase: str) -> list[Named]:
    """Return the library functions that a source line spends time in, with their shares.

    An example is a trainer's functions below its train(). With fewer than two, the list is empty.
    """
    shares = measured.breakdown.shares_by(
        lambda place: place.location == at and place.within, phase
    )
    parts = [{"within": name, "share": s} for name, s in shares.items() if s >= LEAST_PART_SHARE]
    return parts if parts[1:] else []


def trace(measured: Measurements) -> Named:
    """Return the timed steps in the Trace Event format, which Perfetto opens."""
    origin = min(rank.recording.steps[0].start for rank in measured.ranks)
    return trace_events({f"rank {r.recording.rank}": _bars(r, origin) for r in measured.ranks})


def _bars(measured: Measurements, origin: float) -> list[Bar]:
    """Return one rank's steps, phases and lines as bars on a timeline."""
    bars = []
    for number, step in enumerate(measured.recording.steps, start=1):
        seconds = step.wait + step.step + step.validation + step.checkpoint
        bars.append(Bar("steps", f"step {number}", step.start - origin, seconds))
    names = {"phases": lambda m: m.place.phase, "lines": lambda m: str(m.place.location or "")}
    for lane, name_of in names.items():
        for name, group in itertools.groupby(measured.recording.timeline.moments, name_of):
            moments = list(group)
            start, end = moments[0].start, moments[-1].start + moments[-1].seconds
            bars.append(Bar(lane, name or "a library", start - origin, end - start))
    return bars
