"""The account of a job's time, in the forms in which a run stores it."""

import itertools
from pathlib import Path

from slowbook.diagnose.account import PHASES
from slowbook.diagnose.observation import Observation
from slowbook.diagnose.records import WAITING
from slowbook.records.findings import LineRow, Named, PhaseRow
from slowbook.records.location import CELL

LEAST_LINE_SHARE = 0.002


def phases(seen: Observation) -> list[PhaseRow]:
    if not seen.account.step_seconds:
        return [{"phase": "unexplained", "share": 1.0}]
    shares = seen.account.shares_by(lambda place: _fixed(place.phase))
    return [{"phase": phase, "share": shares.get(phase, 0.0)} for phase in PHASES]


def ranks(seen: Observation) -> list[Named]:
    """Return each rank's account, in which waiting is a phase of its own. One process has none."""
    return [
        {
            "rank": each.job.rank,
            "waiting": each.waiting,
            "time": [{"phase": p, "share": each.account.share(p)} for p in (*PHASES, WAITING)],
        }
        for each in (seen.ranks if seen.ranks[1:] else ())
    ]


def _fixed(phase: str) -> str:
    return "other" if phase == WAITING else phase


def lines(seen: Observation, folder: Path) -> list[LineRow]:
    """Return the user's lines, largest first. A file is named from `folder`, where the job runs."""
    rows = []
    shares = seen.account.shares_by(lambda place: (place.location, place.phase))
    for (at, phase), share in shares.items():
        if at and share >= LEAST_LINE_SHARE:
            name, _, cell = at.path.partition(CELL)
            path = (folder / name).resolve()
            row = LineRow(
                file=str(path.relative_to(folder) if path.is_relative_to(folder) else path),
                line=at.line,
                cell=int(cell) if cell else None,
                phase=_fixed(phase),
                function=at.function,
                share=share,
                source=seen.source(at),
                within=seen.account.leading_part(at, phase),
            )
            rows.append(row)
    return rows


def trace(seen: Observation) -> Named:
    """Return the timed stretch in the Trace Event format, which Perfetto opens."""
    origin = min(each.job.steps[0].start for each in seen.ranks)
    events = [event for each in seen.ranks for event in _events(each, origin)]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _events(seen: Observation, origin: float) -> list[Named]:
    steps, moments, pid = seen.job.steps, seen.job.timeline.moments, seen.job.rank + 1
    tracks = {"steps": 1, "phases": 2, "lines": 3}
    events: list[Named] = [
        {"ph": "M", "pid": pid, "tid": number, "name": "thread_name", "args": {"name": name}}
        for name, number in tracks.items()
    ]
    if seen.ranks[1:]:
        named = {"name": f"rank {seen.job.rank}"}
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
