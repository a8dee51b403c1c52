"""What each of the host's threads was doing at any moment, and what launched each kernel."""

import bisect
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from slowbook.records.location import Location
from slowbook_diagnose.traces import names
from slowbook_diagnose.traces.reading import ANNOTATION, FRAME, OPERATOR, RUNTIME, HostEvent

ATTENTION_WITHIN = 8  # look this many operators before and after a softmax for its matrix products


class Activity(NamedTuple):
    """What a host thread is doing at one moment."""

    phase: str = ""
    location: Location | None = None
    module: str = ""
    within: str = ""  # a library's function, or an annotation
    operator: str = ""  # the outermost
    innermost: str = ""
    call: str = ""  # of the GPU's runtime
    is_compiling: bool = False


class RuntimeCall(NamedTuple):
    """A call of the GPU's runtime, such as a kernel launch or a synchronization."""

    thread: int
    start: float
    end: float
    activity: int
    operation: int  # the outermost operator's index; for a backward operator, its forward one's


class ActivityTimeline(NamedTuple):
    edges: np.ndarray
    activities: np.ndarray  # from each edge to the next

    def at(self, moments: np.ndarray) -> np.ndarray:
        """Return the index of the timeline's interval that contains each timestamp."""
        return np.searchsorted(self.edges, moments, "right") - 1


class Host:
    """What each CPU thread in a trace was doing over time, and which code launched each GPU kernel.

    `activities` lists each distinct activity once, and the other attributes hold indices into it.
    """

    def __init__(self, threads: Iterable[list[HostEvent]]) -> None:
        self.activities, self._places = [Activity()], {Activity(): 0}
        self._derived: dict[tuple[Any, ...], int] = {}
        self.launches: dict[int, RuntimeCall] = {}  # by correlation id
        self.calls: list[tuple[RuntimeCall, int | None]] = []  # that may wait for the GPU
        self.frames: list[ActivityTimeline] = []  # these two have one for each thread
        self.operators: list[ActivityTimeline] = []
        self.operations: list[str] = []
        self.calls_of: dict[int, int] = {}  # the number of events, by activity index
        self._forward: dict[int, tuple[int, int]] = {}  # (activity, operation) by sequence number
        for events in threads:
            events.sort(key=lambda event: event[:3])
            self._add_frames(event for event in events if event[2] == FRAME)
            self._add_operators(event for event in events if event[2] != FRAME)

    def activity_at(self, thread: int, moments: np.ndarray) -> np.ndarray:
        """Return what a CPU thread was doing at each timestamp, as indices into `activities`.

        Each activity combines the running operator with the Python call stack.
        """
        both = (self.operators[thread], self.frames[thread])
        outer, inner = (trace.activities[trace.at(moments)] for trace in both)
        pairs, places = np.unique(outer * len(self.activities) + inner, return_inverse=True)
        count = len(self.activities)
        joined = [self._joined(*divmod(pair, count)) for pair in pairs.tolist()]
        return np.array(joined, int)[places]

    def launching(self, activity: int, kernel: str) -> int:
        """Return the index of the host activity that a GPU kernel's time is attributed to.

        A kernel that was launched outside any operator gets an activity named after the kernel.
        """
        current = self.activities[activity]
        if current.innermost or not current.call:
            return activity
        return self._index_of(current._replace(operator=names.shortened(kernel)))

    def in_attention(self) -> set[int]:
        """Return the indices of the operator calls that make up unfused attention.

        Those are the calls from one matrix product to the next with a softmax between them, and
        calls of the math backend of `scaled_dot_product_attention`.
        """
        inside = set[int]()
        for place, name in enumerate(self.operations):
            if name == names.UNFUSED_ATTENTION:
                inside.add(place)
            elif "softmax" in name and names.SOFTMAX.match(name):
                near = range(max(0, place - ATTENTION_WITHIN), place + ATTENTION_WITHIN + 1)
                products = [
                    n for n in near if names.PRODUCT.match("".join(self.operations[n : n + 1]))
                ]
                cut = bisect.bisect(products, place)
                if 0 < cut < len(products):
                    inside.update(range(products[cut - 1], products[cut] + 1))
        return inside

    def _add_frames(self, events: Iterator[HostEvent]) -> None:
        """Build a thread's timeline of Python frames."""
        nesting = _Nesting()
        for start, minus_end, _, name, _, _ in events:
            key = nesting.advance(start), name
            if key not in self._derived:
                self._derived[key] = self._index_of(_in_a_frame(self.activities[key[0]], name))
            nesting.enter(start, -minus_end, self._derived[key])
        self.frames.append(nesting.timeline())

    def _add_operators(self, events: Iterator[HostEvent]) -> None:
        """Build a thread's timeline of operators, and record its kernel launches and GPU waits."""
        nesting, thread, derived = _Nesting(), len(self.operators), self._derived
        frame_edges, in_frames = (frame.tolist() for frame in self.frames[thread])
        operation, outermost_end = -1, -math.inf
        for start, minus_end, kind, name, link, stack in events:
            outer = nesting.advance(start)
            kind = ANNOTATION if kind == OPERATOR and "#" in name else kind  # as it was in 2021
            if kind != ANNOTATION and start >= outermost_end:
                outer = self._joined(outer, in_frames[bisect.bisect(frame_edges, start) - 1])
                # A compiled region, or a module's own, holds operators that are the job's calls.
                if not name.startswith(names.COMPILED_REGION):
                    operation, outermost_end = len(self.operations), -minus_end
                    self.operations.append(name)
                else:
                    kind = ANNOTATION
            forward = None
            if kind == OPERATOR and link is not None and link < 0:
                forward, operation = self._forward.get(~link, (0, operation))
            key = outer, kind, name, stack, forward, link is None
            activity = derived.get(key)
            if activity is None:
                activity = derived[key] = self._index_of(self._in_an_event(*key))
            if kind == RUNTIME:
                launch = RuntimeCall(thread, start, -minus_end, activity, operation)
                if link is not None:
                    self.launches[link] = launch
                if "Synchronize" in name or "Memcpy" in name or "Free" in name:
                    self.calls.append((launch, link))
            elif link is not None and link >= 0:
                self._forward[link] = activity, operation
            elif name == names.UNFUSED_ATTENTION:
                self.operations[operation] = name
            self.calls_of[activity] = self.calls_of.get(activity, 0) + 1
            nesting.enter(start, -minus_end, activity)
        self.operators.append(nesting.timeline())

    def _in_an_event(
        self, outer: int, kind: int, name: str, stack: str, forward: int | None, is_unlinked: bool
    ) -> Activity:
        """Return what a CPU thread is doing within an operator, annotation or CUDA runtime call.

        `outer` is the index of the enclosing activity, which the result extends.
        """
        activity, name = self.activities[outer], names.without_folders(name)
        if stack and not activity.operator:
            for entry in reversed(stack.split(";")):
                activity = _in_a_frame(activity, entry)
        activity = _with_phase(activity, name)
        if kind == ANNOTATION:
            return activity if activity.operator else activity._replace(within=name)
        if kind == RUNTIME:
            return activity._replace(call=name, operator=activity.operator or name)
        if forward is not None:
            made = self.activities[forward]
            phase = "communication" if activity.phase == "communication" else "backward"
            activity = activity._replace(phase=phase, location=made.location, module=made.module)
            activity = activity._replace(operator=made.operator or activity.operator)
        elif not (activity.phase or is_unlinked):  # autograd records this operator
            activity = activity._replace(phase="forward")
        called = name.removeprefix("autograd::engine::evaluate_function: ")
        return activity._replace(operator=activity.operator or called, innermost=called)

    def _joined(self, of_operators: int, of_frames: int) -> int:
        """Merge what a thread's operator events and its Python stack say that it is doing.

        The arguments and the result are indices into `activities`.
        """
        if not of_frames or self.activities[of_operators].operator:
            return of_operators
        key = "joined", of_operators, of_frames
        if key not in self._derived:
            marked, activity = self.activities[of_operators], self.activities[of_frames]
            phase = marked.phase if marked.phase not in ("", "forward") else activity.phase
            activity = activity._replace(
                phase=phase or marked.phase,
                within=activity.within or marked.within,
                is_compiling=activity.is_compiling or marked.is_compiling,
            )
            self._derived[key] = self._index_of(activity)
        return self._derived[key]

    def _index_of(self, activity: Activity) -> int:
        """Return the index of a thread's activity in `activities`, appending it if it is new."""
        if activity not in self._places:
            self._places[activity] = len(self.activities)
            self.activities.append(activity)
        return self._places[activity]


class _Nesting:
    """Turns a thread's nested trace events into a flat timeline of the innermost activity."""

    def __init__(self) -> None:
        self._edges, self._activities = [-math.inf], [0]
        self._open = [(math.inf, 0)]

    def advance(self, moment: float) -> int:
        """Close the trace events that have ended by `moment`.

        Return the activity index of the innermost event that is still open.
        """
        opened = self._open
        while opened[-1][0] <= moment and opened[1:2]:
            self._edges.append(opened.pop()[0])
            self._activities.append(opened[-1][1])
        return opened[-1][1]

    def enter(self, start: float, end: float, activity: int) -> None:
        """Push a trace event onto the stack of open events, and add its start to the timeline."""
        self._edges.append(start)
        self._activities.append(activity)
        self._open.append((min(end, self._open[-1][0]), activity))

    def timeline(self) -> ActivityTimeline:
        """Close all open trace events, and return the thread's flat timeline of activities."""
        self.advance(math.inf)
        return ActivityTimeline(np.array(self._edges), np.array(self._activities))


def _in_a_frame(activity: Activity, name: str) -> Activity:
    """Return a copy of a thread's activity, updated for entering the Python frame called `name`.

    The frame may set the activity's source line, module, library function or training phase.
    """
    if name.startswith("nn.Module: "):
        return _with_phase(activity, name)._replace(module=name.removeprefix("nn.Module: "))
    line, library = names.frame(name)
    if line:
        return activity._replace(location=line, within="")
    return _with_phase(activity, library)._replace(within=activity.within or library)


def _with_phase(activity: Activity, name: str) -> Activity:
    """Return a copy of a thread's activity, with the training phase that an event's name implies.

    Data loading and validation are never overridden, and "forward" never overrides "backward".
    """
    phase = names.phase(name)
    is_kept = activity.phase in ("data", "validation") or (
        phase == "forward" and activity.phase == "backward"
    )
    return activity._replace(
        phase=activity.phase if is_kept or not phase else phase,
        is_compiling=activity.is_compiling or bool(names.COMPILES.search(name)),
    )
