"""Tie each moment in which the GPU is idle to what it is waiting for."""

from typing import NamedTuple

import numpy as np

from slowbook_diagnose.traces.host import Doing, Host, Launch
from slowbook_diagnose.traces.spans import Spans

# In microseconds, as a trace's times are.
LONG_PAUSE = 1000  # with no operator at all, which is then not the cost of launching one
LONG_COMPUTATION = 200  # in one operator's own code. Preparing a launch takes tens
LONG_PREPARATION = 10_000  # if it launches kernels elsewhere, as a foreach operator does slowly
LONG_STALL = 100  # between two kernels that were both in the queue, which is then not their latency
_NOT_LAUNCHED = Launch(0, np.inf, np.inf, 0, -1)


class Pieces(NamedTuple):
    """The time in which the GPU was idle, cut wherever the host turned to something else."""

    starts: np.ndarray
    lengths: np.ndarray
    doings: np.ndarray
    is_paused: np.ndarray  # the host calls no operator
    stretches: np.ndarray  # for how long the host does that without starting or ending any call
    is_stalled: np.ndarray  # the next kernel has long been launched


def idle_pieces(host: Host, idle: Spans, work_starts: np.ndarray, launches: list[Launch]) -> Pieces:
    """Split the GPU's idle time by the activity of the thread that launches the next work."""
    padded = [*launches, _NOT_LAUNCHED]
    following = [padded[n] for n in np.searchsorted(work_starts, idle.ends).tolist()]
    threads, launched, next_doings = (
        np.array([each[field] for each in following], kind)
        for field, kind in ((0, int), (2, float), (3, int))
    )
    used = {0, *threads.tolist()}
    edges = [each[n].edges for n in used for each in (host.operators, host.frames)]
    cuts = np.unique(np.concatenate([idle.starts, idle.ends, launched, *edges]))
    is_idle = idle.hold(cuts[:-1])
    starts = cuts[:-1][is_idle]
    gaps = np.searchsorted(idle.starts, starts, "right") - 1
    doings, is_paused = host.doing_at(0, starts), _is_paused(host, 0, starts)
    stretches = _stretches(host, 0, starts)
    for thread in used - {0}:
        # While autograd's thread has no work, it waits for the main one.
        is_own = (threads[gaps] == thread) & ~_is_paused(host, thread, starts)
        own = host.doing_at(thread, starts[is_own])
        doings[is_own], is_paused[is_own] = np.where(own, own, next_doings[gaps[is_own]]), False
        stretches[is_own] = np.where(own, _stretches(host, thread, starts[is_own]), 0)
    # Once the next kernel is in the queue, the GPU no longer waits for its launch.
    is_queued = starts >= launched[gaps]
    is_stalled = is_queued & (idle.ends - np.maximum(idle.starts, launched) > LONG_STALL)[gaps]
    doings[is_stalled], is_brief = host.doing_at(0, starts[is_stalled]), is_queued & ~is_stalled
    doings[is_brief], is_paused[is_queued] = next_doings[gaps[is_brief]], False
    stretches[is_queued] = 0
    return Pieces(starts, cuts[1:][is_idle] - starts, doings, is_paused, stretches, is_stalled)


def computes_on_the_cpu(host: Host, pieces: Pieces) -> np.ndarray:
    """Say for each piece whether an operator works there for too long to be launching a kernel."""
    launchers = {each.innermost for each in host.doings if "Launch" in each.call}

    def least(doing: Doing) -> float:
        """Return how long an operator must run before it counts as computing on the CPU."""
        if doing.call or not doing.innermost.startswith("aten::"):
            return np.inf
        return LONG_PREPARATION if doing.innermost in launchers else LONG_COMPUTATION

    return pieces.stretches > np.array([least(each) for each in host.doings])[pieces.doings]


def _stretches(host: Host, thread: int, moments: np.ndarray) -> np.ndarray:
    """Return the length of the thread's uninterrupted activity at each moment."""
    timeline = host.operators[thread]
    return np.diff(timeline.edges, append=np.inf)[timeline.at(moments)]


def _is_paused(host: Host, thread: int, moments: np.ndarray) -> np.ndarray:
    """Say for each moment whether the thread is in a long gap between operators."""
    timeline = host.operators[thread]
    is_an_operator = np.array([bool(each.operator) for each in host.doings])
    is_long = np.diff(timeline.edges, append=np.inf) > LONG_PAUSE
    return (is_long & ~is_an_operator[timeline.doings])[timeline.at(moments)]
