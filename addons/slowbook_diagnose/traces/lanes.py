"""Build one step's timeline bars: the host's threads, the GPU, and why the GPU is idle."""

import itertools

import numpy as np

from slowbook_diagnose.traces import names
from slowbook_diagnose.traces.host import Activity, Host
from slowbook_diagnose.traces.idling import LONG_PAUSE, Pieces, computes_on_the_cpu
from slowbook_diagnose.traces.inside.traced import Bar
from slowbook_diagnose.traces.spans import Spans

POINTS, MOST_THREADS = 1500, 3
IDLE_LANE = "GPU idle, for"


def bars(
    host: Host, step: tuple[float, float], threads: list[int], parts: dict[str, Spans], idle: Pieces
) -> list[Bar]:
    """Return the bars of one step's timeline plot, for the host's threads and the GPU.

    The activity of each is sampled at even intervals.
    """
    moments, tick = np.linspace(*step, POINTS, endpoint=False), 1e-6 * (step[1] - step[0]) / POINTS
    lanes: dict[str, list[str]] = {}
    for place, thread in enumerate(threads[:MOST_THREADS]):
        activities = [host.activities[n] for n in host.activity_at(thread, moments).tolist()]
        lanes[f"host, thread {place + 1}" if place else "host"] = [
            _phase(activity, not place) for activity in activities
        ]
    if "host" in lanes:  # the main thread waits while autograd's thread runs the backward pass
        rest = [labels for lane, labels in lanes.items() if lane != "host"]
        backward = [n for labels in rest for n, label in enumerate(labels) if label == "backward"]
        for n in range(min(backward, default=0), max(backward, default=0)):
            lanes["host"][n] = "" if lanes["host"][n] == "other" else lanes["host"][n]
    if parts:
        lanes["GPU"] = np.select(
            [spans.contain(moments) for spans in parts.values()], list(parts), ""
        ).tolist()
        pieces = (np.searchsorted(idle.starts, moments, "right") - 1).tolist()
        is_slow_call = idle.periods > LONG_PAUSE
        is_host_work = idle.is_paused | computes_on_the_cpu(host, idle) | is_slow_call
        lanes[IDLE_LANE] = [
            ""
            if busy or n < 0
            else _why_idle(host.activities[idle.activities[n]], is_host_work[n], idle.is_stalled[n])
            for busy, n in zip(lanes["GPU"], pieces, strict=True)
        ]
    result = []
    for lane, labels in lanes.items():
        first = 0
        for label, run in itertools.groupby(labels):
            count = len(list(run))
            result += [Bar(lane, label, tick * first, tick * count)] if label else []
            first += count
    return result


def _phase(activity: Activity, is_the_main_thread: bool) -> str:
    """Return the timeline label, such as "forward" or "data", for what a CPU thread is doing."""
    if names.WAITS.match(activity.call):
        return "waits for the GPU"
    return activity.phase or ("other" if activity.operator or is_the_main_thread else "")


def _why_idle(activity: Activity, is_host_work: bool, is_stalled: bool) -> str:
    """Return the timeline label for why the GPU is idle, such as "data" or "launches"."""
    reasons = {
        "copying": "Memcpy" in activity.call,
        "no known reason": is_stalled,
        "compiling": activity.is_compiling,
        "the allocator": names.ALLOCATES.match(activity.call),
        activity.phase: activity.phase in ("data", "checkpoint"),
        "host work": is_host_work,
    }
    return next((reason for reason, holds in reasons.items() if holds), "launches")
