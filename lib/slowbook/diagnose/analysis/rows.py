"""The account of a job's time, in the forms in which a run stores it."""

import collections
import itertools
from pathlib import Path

from slowbook.diagnose.analysis.account import PHASES
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.timeline import HELD_OUT, IMPORTING, WAITING
from slowbook.records.findings import LineRow, Named, PhaseRow
from slowbook.records.location import CELL, KERNEL, Location
from slowbook.records.outline import STARTUP

LEAST_LINE_SHARE = 0.002
LEAST_PART_SHARE = 0.02
STARTUP_LINES = 5


def phases(measured: Measurements) -> list[PhaseRow]:
    if not measured.account.step_seconds:
        return [{"phase": "unexplained", "share": 1.0}]
    shares = measured.account.shares_by(lambda place: reported_phase(place.phase))
    return [{"phase": phase, "share": shares.get(phase, 0.0)} for phase in PHASES]


def ranks(measured: Measurements) -> list[Named]:
    """Return each rank's account, in which waiting is a phase of its own. One process has none."""
    return [
        {
            "rank": each.recording.rank,
            "waiting": each.waiting,
            "time": [
                {"phase": p, "share": each.account.share(p, *[HELD_OUT] * (p == "data"))}
                for p in (*PHASES, WAITING)
            ],
        }
        for each in (measured.ranks if measured.ranks[1:] else ())
    ]


def whole_run(measured: Measurements) -> Named | None:
    """Return the estimate of the whole run. One that has no end has no total."""
    outline, parts = measured.recording.outline, measured.whole_run
    if not (outline and parts):
        return None
    by_line: dict[str, float] = collections.defaultdict(float)
    for _, seconds, _, place in measured.recording.rest.moments:
        by_line[str(place.location)] += seconds * bool(
            place.location and place.phase in (STARTUP, IMPORTING)
        )
    scale = parts[STARTUP] / (sum(by_line.values()) or 1)
    largest = sorted(by_line.items(), key=lambda each: -each[1])[:STARTUP_LINES]
    return {
        "seconds": None if outline.is_endless else sum(parts.values()),
        "steps": None if outline.is_endless else outline.steps,
        "parts": parts,
        "startup_lines": [{"where": at, "seconds": s * scale} for at, s in largest if s * scale],
    }


def reported_phase(phase: str) -> str:
    return {WAITING: "other", HELD_OUT: "data"}.get(phase, phase)


def lines(measured: Measurements, folder: Path) -> list[LineRow]:
    """Return the user's lines, largest first. A file is named from `folder`, where the job runs."""
    rows = []
    shares = measured.account.shares_by(lambda place: (place.location, place.phase))
    # The line that costs most comes first, with all of its phases.
    totals = measured.account.shares_by(lambda place: place.location)
    for (at, phase), share in sorted(shares.items(), key=lambda each: -totals.get(each[0][0], 0)):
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
                within=measured.account.leading_part(at, phase),
            )
            if parts := _parts(measured, at, phase):
                row["parts"] = parts
            rows.append(row)
    return rows


def _parts(measured: Measurements, at: Location, phase: str) -> list[Named]:
    """Return the library's own functions below a line, such as a trainer's below its train()."""
    shares = measured.account.shares_by(lambda place: place.location == at and place.within, phase)
    parts = [{"within": name, "share": s} for name, s in shares.items() if s >= LEAST_PART_SHARE]
    return parts if parts[1:] else []


def trace(measured: Measurements) -> Named:
    """Return the timed stretch in the Trace Event format, which Perfetto opens."""
    origin = min(each.recording.steps[0].start for each in measured.ranks)
    events = [event for each in measured.ranks for event in _events(each, origin)]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _events(measured: Measurements, origin: float) -> list[Named]:
    steps, moments, pid = (
        measured.recording.steps,
        measured.recording.timeline.moments,
        measured.recording.rank + 1,
    )
    tracks = {"steps": 1, "phases": 2, "lines": 3}
    events: list[Named] = [
        {"ph": "M", "pid": pid, "tid": number, "name": "thread_name", "args": {"name": name}}
        for name, number in tracks.items()
    ]
    if measured.ranks[1:]:
        named = {"name": f"rank {measured.recording.rank}"}
        events.append({"ph": "M", "pid": pid, "name": "process_name", "args": named})

    def add(track: str, name: str, start: float, end: float) -> None:
        begins, ends = (round(1e6 * max(0.0, each - origin)) for each in (start, end))
        times = {"ts": begins, "dur": ends - begins}
        events.append({"ph": "X", "pid": pid, "tid": tracks[track], "name": name, **times})

    for number, step in enumerate(steps, start=1):
        seconds = step.wait + step.step + step.validation + step.checkpoint
        add("steps", f"step {number}", step.start, step.start + seconds)
    names = {"phases": lambda m: m.place.phase, "lines": lambda m: str(m.place.location or "")}
    for track, name_of in names.items():
        for name, group in itertools.groupby(moments, name_of):
            first, *rest = group
            last = rest[-1] if rest else first
            add(track, name or "a library", first.start, last.start + last.seconds)
    return events
