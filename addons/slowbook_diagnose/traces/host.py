"""What each of the host's threads was doing at any moment, and what launched each kernel."""

import bisect
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from slowbook.records.location import Location
from slowbook_diagnose.traces import names
from slowbook_diagnose.traces.reading import ANNOTATION, FRAME, OPERATOR, RUNTIME, HostEvent

ATTENTION_WITHIN = 8  # operators, on either side of a softmax, among which its products come


class Doing(NamedTuple):
    """What a host thread is doing at one moment."""

    phase: str = ""
    location: Location | None = None
    module: str = ""
    within: str = ""  # a library's function, or an annotation
    operator: str = ""  # the outermost
    innermost: str = ""
    call: str = ""  # of the GPU's runtime
    is_compiling: bool = False


class Launch(NamedTuple):
    """A call of the GPU's runtime, such as a kernel launch or a synchronization."""

    thread: int
    start: float
    end: float
    doing: int
    operation: int  # the outermost operator's place; for a backward one, its forward one's


class Timeline(NamedTuple):
    edges: np.ndarray
    doings: np.ndarray  # from each edge to the next

    def at(self, moments: np.ndarray) -> np.ndarray:
        """Return the index of the interval that holds each moment."""
        return np.searchsorted(self.edges, moments, "right") - 1


class Host:
    """The host's activity over time.

    `doings` lists each activity once, and the rest refer to its index.
    """

    def __init__(self, threads: Iterable[list[HostEvent]]) -> None:
        self.doings, self._places = [Doing()], {Doing(): 0}
        self._derived: dict[tuple[Any, ...], int] = {}
        self.launches: dict[int, Launch] = {}  # by correlation id
        self.calls: list[tuple[Launch, int | None]] = []  # that wait for the GPU, or may
        self.frames: list[Timeline] = []  # these two have one for each thread
        self.operators: list[Timeline] = []
        self.operations: list[str] = []
        self.calls_of: dict[int, int] = {}  # by what it was doing
        self._forward: dict[int, tuple[int, int]] = {}  # by sequence number: doing and operation
        for events in threads:
            events.sort(key=lambda event: event[:3])
            self._add_frames(event for event in events if event[2] == FRAME)
            self._add_operators(event for event in events if event[2] != FRAME)

    def doing_at(self, thread: int, moments: np.ndarray) -> np.ndarray:
        """Return the index of a thread's activity at each moment, from its operators and frames."""
        both = (self.operators[thread], self.frames[thread])
        outer, inner = (each.doings[each.at(moments)] for each in both)
        pairs, places = np.unique(outer * len(self.doings) + inner, return_inverse=True)
        count = len(self.doings)
        joined = [self._joined(*divmod(pair, count)) for pair in pairs.tolist()]
        return np.array(joined, int)[places]

    def launching(self, doing: int, kernel: str) -> int:
        """Return the activity to charge a kernel to. A direct launch is named for the kernel."""
        own = self.doings[doing]
        if own.innermost or not own.call:
            return doing
        return self._place(own._replace(operator=names.shortened(kernel)))

    def in_attention(self) -> set[int]:
        """Return the operations from a product to the next, where a softmax is between them."""
        found = set[int]()
        for place, name in enumerate(self.operations):
            if name == names.UNFUSED_ATTENTION:
                found.add(place)
            elif "softmax" in name and names.SOFTMAX.match(name):
                near = range(max(0, place - ATTENTION_WITHIN), place + ATTENTION_WITHIN + 1)
                products = [
                    n for n in near if names.PRODUCT.match("".join(self.operations[n : n + 1]))
                ]
                cut = bisect.bisect(products, place)
                if 0 < cut < len(products):
                    found.update(range(products[cut - 1], products[cut] + 1))
        return found

    def _add_frames(self, events: Iterator[HostEvent]) -> None:
        """Build a thread's timeline of Python frames."""
        nesting = _Nesting()
        for start, minus_end, _, name, _, _ in events:
            key = nesting.outside(start), name
            if key not in self._derived:
                self._derived[key] = self._place(_in_a_frame(self.doings[key[0]], name))
            nesting.enter(start, -minus_end, self._derived[key])
        self.frames.append(nesting.timeline())

    def _add_operators(self, events: Iterator[HostEvent]) -> None:
        """Build a thread's timeline of operators, and note its launches and waits."""
        nesting, thread, derived = _Nesting(), len(self.operators), self._derived
        frame_edges, in_frames = (each.tolist() for each in self.frames[thread])
        operation, outermost_end = -1, -math.inf
        for start, minus_end, kind, name, link, stack in events:
            outer = nesting.outside(start)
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
            doing = derived.get(key)
            if doing is None:
                doing = derived[key] = self._place(self._in_an_event(*key))
            if kind == RUNTIME:
                launch = Launch(thread, start, -minus_end, doing, operation)
                if link is not None:
                    self.launches[link] = launch
                if "Synchronize" in name or "Memcpy" in name or "Free" in name:
                    self.calls.append((launch, link))
            elif link is not None and link >= 0:
                self._forward[link] = doing, operation
            elif name == names.UNFUSED_ATTENTION:
                self.operations[operation] = name
            self.calls_of[doing] = self.calls_of.get(doing, 0) + 1
            nesting.enter(start, -minus_end, doing)
        self.operators.append(nesting.timeline())

    def _in_an_event(
        self, outer: int, kind: int, name: str, stack: str, forward: int | None, is_unlinked: bool
    ) -> Doing:
        """Return the activity inside an event, given the activity around it."""
        doing, name = self.doings[outer], names.without_folders(name)
        if stack and not doing.operator:
            for each in reversed(stack.split(";")):
                doing = _in_a_frame(doing, each)
        doing = _with_phase(doing, name)
        if kind == ANNOTATION:
            return doing if doing.operator else doing._replace(within=name)
        if kind == RUNTIME:
            return doing._replace(call=name, operator=doing.operator or name)
        if forward is not None:
            made = self.doings[forward]
            phase = "communication" if doing.phase == "communication" else "backward"
            doing = doing._replace(phase=phase, location=made.location, module=made.module)
            doing = doing._replace(operator=made.operator or doing.operator)
        elif not (doing.phase or is_unlinked):  # autograd follows it
            doing = doing._replace(phase="forward")
        called = name.removeprefix("autograd::engine::evaluate_function: ")
        return doing._replace(operator=doing.operator or called, innermost=called)

    def _joined(self, of_operators: int, of_frames: int) -> int:
        """Combine an activity from the operators with one from the frames. Return its index."""
        if not of_frames or self.doings[of_operators].operator:
            return of_operators
        key = "joined", of_operators, of_frames
        if key not in self._derived:
            marked, doing = self.doings[of_operators], self.doings[of_frames]
            phase = marked.phase if marked.phase not in ("", "forward") else doing.phase
            doing = doing._replace(
                phase=phase or marked.phase,
                within=doing.within or marked.within,
                is_compiling=doing.is_compiling or marked.is_compiling,
            )
            self._derived[key] = self._place(doing)
        return self._derived[key]

    def _place(self, doing: Doing) -> int:
        """Return an activity's index, adding it if it is new."""
        if doing not in self._places:
            self._places[doing] = len(self.doings)
            self.doings.append(doing)
        return self._places[doing]


class _Nesting:
    """Turns nested events into a flat timeline."""

    def __init__(self) -> None:
        self._edges, self._doings = [-math.inf], [0]
        self._open = [(math.inf, 0)]

    def outside(self, moment: float) -> int:
        """Close the events that have ended by this moment, and return the activity that is still
        open.
        """
        opened = self._open
        while opened[-1][0] <= moment and opened[1:2]:
            self._edges.append(opened.pop()[0])
            self._doings.append(opened[-1][1])
        return opened[-1][1]

    def enter(self, start: float, end: float, doing: int) -> None:
        """Open an event."""
        self._edges.append(start)
        self._doings.append(doing)
        self._open.append((min(end, self._open[-1][0]), doing))

    def timeline(self) -> Timeline:
        """Close all events, and return the timeline."""
        self.outside(math.inf)
        return Timeline(np.array(self._edges), np.array(self._doings))


def _in_a_frame(doing: Doing, name: str) -> Doing:
    """Return the activity inside a Python frame, given the activity around it."""
    if name.startswith("nn.Module: "):
        return _with_phase(doing, name)._replace(module=name.removeprefix("nn.Module: "))
    line, library = names.frame(name)
    if line:
        return doing._replace(location=line, within="")
    return _with_phase(doing, library)._replace(within=doing.within or library)


def _with_phase(doing: Doing, name: str) -> Doing:
    """Update an activity's phase from an event's name. Data loading and validation stay."""
    phase = names.phase(name)
    is_kept = doing.phase in ("data", "validation") or (
        phase == "forward" and doing.phase == "backward"
    )
    return doing._replace(
        phase=doing.phase if is_kept or not phase else phase,
        is_compiling=doing.is_compiling or bool(names.COMPILES.search(name)),
    )
