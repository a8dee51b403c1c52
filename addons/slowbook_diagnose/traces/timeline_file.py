"""Write a timeline in the Trace Event format, which Perfetto opens."""

from collections.abc import Mapping, Sequence

from slowbook.records.findings import Named
from slowbook_diagnose.traces.inside.traced import Bar


def trace_events(bars_by_process: Mapping[str, Sequence[Bar]]) -> Named:
    """Convert timeline bars to JSON data in the Trace Event format, which Perfetto opens.

    Each lane (row of the timeline) of a process becomes a track.
    """
    events: list[Named] = []
    for pid, (process, bars) in enumerate(bars_by_process.items(), start=1):
        events.append({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": process}})
        for tid, lane in enumerate(dict.fromkeys(bar.lane for bar in bars), start=1):
            track = {"pid": pid, "tid": tid}
            events.append({"ph": "M", **track, "name": "thread_name", "args": {"name": lane}})
            for bar in (bar for bar in bars if bar.lane == lane):
                start, end = (round(1e6 * max(0, t)) for t in (bar.start, bar.start + bar.seconds))
                times = {"ts": start, "dur": end - start}
                events.append({"ph": "X", **track, "name": bar.label, **times})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
