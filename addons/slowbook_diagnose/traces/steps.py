"""Find a trace's steps, and those of them in which the job is still warming up."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from slowbook_diagnose.traces import names
from slowbook_diagnose.traces.host import Host
from slowbook_diagnose.traces.idling import LONG_PAUSE
from slowbook_diagnose.traces.inside.traced import STEP_MARK
from slowbook_diagnose.traces.reading import FRAME, HostEvent, TraceEvents
from slowbook_diagnose.traces.spans import Spans

Span = tuple[float, float]
WARMING_SHARE = 0.05  # a step is warm-up if slow driver calls idle the GPU for this share of it


class Marked(NamedTuple):
    steps: list[Span]
    threads: list[list[HostEvent]]  # without the step marks; the main thread is first


def marked(events: TraceEvents) -> Marked:
    """Find the steps that a trace marks, as with `ProfilerStep#`, and return their time intervals.

    Also return each CPU thread's events, main thread first, and remove those from `events`.
    """
    marks = {
        thread: [e for e in thread_events if e[3].startswith(("ProfilerStep#", STEP_MARK))]
        for thread, thread_events in events.threads.items()
    }

    def main_first(thread: Any) -> tuple[int, bool, int]:
        """Return a sort key that puts the training thread first."""
        thread_events = events.threads[thread][:20000]
        forward_calls = sum(e[2] != FRAME and (e[4] or 0) >= 0 for e in thread_events)
        return -len(marks[thread]), str(thread[0]) != str(thread[1]), -forward_calls

    order = sorted(marks, key=main_first)
    step_marks = sorted(marks[order[0]], key=lambda e: e[0]) if order else []
    ends = [e[0] for e in step_marks if e[3] == STEP_MARK]
    steps = list(itertools.pairwise(ends)) or [
        (e[0], -e[1]) for e in step_marks if e[3] != STEP_MARK
    ]
    threads = [events.threads.pop(thread) for thread in order] or [[]]
    used = set(step_marks)
    threads[0] = [e for e in threads[0] if e not in used] if used else threads[0]
    # The last profiler.step() opens one more step, which ends with the profiler and holds no work.
    if steps[1:] and not any(
        e[0] >= steps[-1][0] and e[3].startswith("aten::") for e in threads[0]
    ):
        steps.pop()
    return Marked(steps, threads)


def between_updates(main_thread: list[HostEvent]) -> list[Span]:
    """Return the time intervals from the end of one `optimizer.step()` to the end of the next.

    If there are several optimizer classes, only the first to step counts. A wrapper counts as
    stepping before the optimizer that it wraps.
    """
    updates = sorted(e[:4] for e in main_thread if e[3].startswith(names.OPTIMIZER_STEP))
    ends = {-e[1] for e in updates if e[3] == updates[0][3]}
    return list(itertools.pairwise(sorted(ends)))


def warming_up(host: Host, steps: list[Span], busy: Spans) -> int:
    """Count the first steps in which slow calls of the driver keep the GPU idle.

    A kernel's first launch loads its module, and a library's first call frees and allocates. If
    every one of several steps has such calls, they are the job's usual cost, and none is counted.
    """
    calls = [c for c in host.launches.values() if c.end - c.start > LONG_PAUSE]
    counts = []
    for allocates in (False, True):
        driver_calls = [
            call
            for call in calls
            if is_driver_work(name := host.activities[call.activity].call)
            if bool(names.ALLOCATES.match(name)) == allocates
        ]
        idle = (
            Spans([call.start for call in driver_calls], [call.end for call in driver_calls]) - busy
        )
        starts, ends = np.array(steps).T
        is_slow = idle.between(starts, ends) > WARMING_SHARE * (ends - starts)
        recurs = len(steps) > 1 and is_slow.all()
        counts.append(0 if recurs else len(list(itertools.takewhile(bool, is_slow))))
    return max(counts)


def is_driver_work(call: str) -> bool:
    """Say whether `call` names a GPU driver call that neither synchronizes nor copies memory."""
    return bool(call) and not names.WAITS.match(call) and "Memcpy" not in call
