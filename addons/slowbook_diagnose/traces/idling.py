"""Tie each moment in which the GPU is idle to what it is waiting for."""

from typing import NamedTuple

import numpy as np

from slowbook_diagnose.traces.host import Activity, Host, RuntimeCall
from slowbook_diagnose.traces.spans import Spans

# In microseconds, as a trace's times are.
LONG_PAUSE = 1000  # a gap this long with no operator is host work, and not launch overhead
LONG_COMPUTATION = 200  # in one operator's own code. Preparing a launch takes only tens of µs
LONG_PREPARATION = 10_000  # the same, for an operator that launches kernels (slowly, if foreach)
LONG_STALL = 100  # a gap this long between two queued kernels is a stall, and not launch latency
_NOT_LAUNCHED = RuntimeCall(0, np.inf, np.inf, 0, -1)


class Pieces(NamedTuple):
    """The GPU's idle intervals, split wherever the host's activity changes, as parallel arrays."""

    starts: np.ndarray
    lengths: np.ndarray
    activities: np.ndarray
    is_paused: np.ndarray  # the host calls no operator
    periods: np.ndarray  # how long the host's activity lasts, with no call starting or ending
    is_stalled: np.ndarray  # the next kernel has long been launched


def idle_pieces(
    host: Host, idle: Spans, work_starts: np.ndarray, launches: list[RuntimeCall]
) -> Pieces:
    """Split the GPU's idle time by the activity of the thread that launches the next work."""
    padded = [*launches, _NOT_LAUNCHED]
    following = [padded[n] for n in np.searchsorted(work_starts, idle.ends).tolist()]
    threads, launched, next_activities = (
        np.array([index[field] for index in following], kind)
        for field, kind in ((0, int), (2, float), (3, int))
    )
    used = {0, *threads.tolist()}
    edges = [timeline[n].edges for n in used for timeline in (host.operators, host.frames)]
    cuts = np.unique(np.concatenate([idle.starts, idle.ends, launched, *edges]))
    is_idle = idle.contain(cuts[:-1])
    starts = cuts[:-1][is_idle]
    gaps = np.searchsorted(idle.starts, starts, "right") - 1
    activities, is_paused = host.activity_at(0, starts), _is_paused(host, 0, starts)
    periods = _idle_periods(host, 0, starts)
    for thread in used - {0}:
        # While autograd's thread has no work, it waits for the main thread.
        is_own = (threads[gaps] == thread) & ~_is_paused(host, thread, starts)
        thread_activities = host.activity_at(thread, starts[is_own])
        activities[is_own] = np.where(
            thread_activities, thread_activities, next_activities[gaps[is_own]]
        )
        is_paused[is_own] = False
        periods[is_own] = np.where(
            thread_activities, _idle_periods(host, thread, starts[is_own]), 0
        )
    # Once the next kernel is in the queue, the GPU no longer waits for its launch.
    is_queued = starts >= launched[gaps]
    is_stalled = is_queued & (idle.ends - np.maximum(idle.starts, launched) > LONG_STALL)[gaps]
    activities[is_stalled] = host.activity_at(0, starts[is_stalled])
    is_brief = is_queued & ~is_stalled
    activities[is_brief], is_paused[is_queued] = next_activities[gaps[is_brief]], False
    periods[is_queued] = 0
    return Pieces(starts, cuts[1:][is_idle] - starts, activities, is_paused, periods, is_stalled)


def computes_on_the_cpu(host: Host, pieces: Pieces) -> np.ndarray:
    """Say for each interval of GPU idle time whether an operator was computing on the CPU.

    An operator counts as computing if it runs for too long to be only launching a kernel.
    """
    launchers = {activity.innermost for activity in host.activities if "Launch" in activity.call}

    def least(activity: Activity) -> float:
        """Return how long an operator must run before it counts as computing on the CPU."""
        if activity.call or not activity.innermost.startswith("aten::"):
            return np.inf
        return LONG_PREPARATION if activity.innermost in launchers else LONG_COMPUTATION

    return (
        pieces.periods
        > np.array([least(activity) for activity in host.activities])[pieces.activities]
    )


def _idle_periods(host: Host, thread: int, moments: np.ndarray) -> np.ndarray:
    """Return, for each timestamp, the length of the thread's uninterrupted activity around it.

    An activity is interrupted when any operator, annotation or runtime call starts or ends.
    """
    timeline = host.operators[thread]
    return np.diff(timeline.edges, append=np.inf)[timeline.at(moments)]


def _is_paused(host: Host, thread: int, moments: np.ndarray) -> np.ndarray:
    """Say for each moment whether the thread is in a long gap between operators."""
    timeline = host.operators[thread]
    is_an_operator = np.array([bool(activity.operator) for activity in host.activities])
    is_long = np.diff(timeline.edges, append=np.inf) > LONG_PAUSE
    return (is_long & ~is_an_operator[timeline.activities])[timeline.at(moments)]
