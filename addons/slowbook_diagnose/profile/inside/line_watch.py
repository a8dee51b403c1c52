"""Watch some of the user's lines as they run: how often, what they call, and what they make."""

import contextlib
import functools
import itertools
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from slowbook.records.location import Location
from slowbook.worker import stacks
from slowbook.worker.process import identity
from slowbook.worker.recorder import Recorder
from slowbook_diagnose.profile.inside import statements
from slowbook_diagnose.profile.inside.evidence import ArrayInfo, Callee, ResultHistory, WatchedLine
from slowbook_diagnose.profile.inside.phases import innermost, library_name
from slowbook_diagnose.profile.inside.sampler import snapshot

_NOT_OPERATORS = ("get", "set", "dim", "size", "numel", "len", "backward", "grad")
ITEMS_SEEN = 8  # of a tuple, list or dict that may hold tensors
_innermost = functools.lru_cache(maxsize=4096)(innermost)


class Tally:
    """The calls of one function or operator, or the runs of one line, with what they made."""

    def __init__(self) -> None:
        self.calls: Counter[int] = Counter()  # by the step
        self.seconds = 0.0
        # By dtype and number of dimensions.
        self._by_kind: dict[tuple[str, int], ResultHistory] = {}

    def note_result(self, result: Any) -> None:
        """Record the shape and size of a result, and whether it is larger than the last."""
        if not (made := _largest_array(result)):
            return
        kind = made.dtype, len(made.shape)
        known = self._by_kind.get(kind, ResultHistory(made, made, made, 0, 0))
        largest = max(known.largest, made, key=lambda array: array.nbytes)
        rises = known.rises + int(made.nbytes > known.last.nbytes)
        self._by_kind[kind] = ResultHistory(known.first, made, largest, known.calls + 1, rises)

    @property
    def results(self) -> ResultHistory | None:
        """The first, last and largest results, for the dtype and ndim that had the most bytes."""
        return max(self._by_kind.values(), key=lambda r: r.largest.nbytes, default=None)

    def as_callee(self, name: str, all_steps: int, within: str = "") -> Callee:
        """Summarize a function's calls per step, their time and their results as a `Callee`."""
        # The median leaves out a validation that fell into one of the few steps.
        steps, calls = len(self.calls), statistics.median_low(self.calls.values())
        return Callee(name, calls, steps / all_steps, self.results, within, self.seconds / steps)


class LineTally:
    """The runs, calls and results of one watched source line, counted so far."""

    def __init__(self, location: Location, functions: set[str]) -> None:
        self.location, self.statement = location, statements.at(location.path, location.line)
        self.steps: set[int] = set()  # that reached it
        self.callers: set[Location | None] = set()
        self.own = Tally()
        self.functions = {name: Tally() for name in functions}
        self.operators: dict[tuple[str, str], Tally] = defaultdict(Tally)  # by function and name

    def holds(self, line_number: int) -> bool:
        """Say whether a line number lies within the watched line's statement."""
        statement = self.statement
        return bool(statement and statement.location.line <= line_number <= statement.last_line)

    def assigned(self, variables: dict[str, Any]) -> list[Any]:
        """Return the values that the watched statement just assigned to locals or to `self`."""
        attributes = getattr(variables.get("self"), "__dict__", {})
        return [
            attributes.get(name[len("self.") :]) if "." in name else variables.get(name)
            for name in (self.statement.replaces if self.statement else ())
        ]

    def summary(self, all_steps: int) -> WatchedLine:
        """Summarize how often the watched line ran, what it called and what it made."""
        return WatchedLine(
            self.location,
            statistics.median_low(self.own.calls[step] for step in self.steps),
            len(self.steps) / all_steps,
            next(iter(self.callers)) if len(self.callers) == 1 else None,
            self.own.results,
            [
                tally.as_callee(name, all_steps)
                for name, tally in self.functions.items()
                if tally.calls
            ],
            [
                tally.as_callee(name, all_steps, within)
                for (within, name), tally in self.operators.items()
                if tally.calls
            ],
        )


class LineWatch:
    """Watches the lines in `wanted`, and counts their calls of the listed library functions.

    Python's trace function sees the lines and functions, and a torch function mode the operators.
    """

    def __init__(self, recorder: Recorder, wanted: dict[Location, set[str]]) -> None:
        self._recorder, self.step = recorder, 0
        self.lines = {location: LineTally(location, names) for location, names in wanted.items()}
        self._scopes = {(location.path, location.function) for location in wanted}
        names = (name.partition(" ")[0] for numbers in wanted.values() for name in numbers)
        self._function_names = {name.rpartition(".")[2] for name in names}

    def summaries(self) -> list[WatchedLine]:
        """Return a summary of the runs, calls and results of each watched line that ran."""
        return [line.summary(self.step) for line in self.lines.values() if line.steps]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Trace the lines, functions and operators for the length of the block."""
        import torch

        watch, earlier = self, sys.gettrace()

        class OperatorWatch(torch.overrides.TorchFunctionMode):
            def __torch_function__(
                self, function: Any, _: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                return watch.call_operator(function, args, kwargs or {})

        for frame in stacks.frames(sys._getframe()):
            frame.f_trace = frame.f_trace or self._trace_lines(frame)
        sys.settrace(self._on_call)
        try:
            with OperatorWatch():
                yield
        finally:
            sys.settrace(earlier)
            for frame in stacks.frames(sys._getframe()):
                if getattr(frame.f_trace, "__module__", None) == __name__:
                    frame.f_trace = None

    def call_operator(self, function: Any, arguments: Any, options: Any) -> Any:
        """Call a torch function, and time it if a watched line is running."""
        name = getattr(function, "__name__", "").strip("_")
        line = self._running_line() if name not in _NOT_OPERATORS else None
        if line is None:
            return function(*arguments, **options)
        tally = line.operators[_innermost(snapshot(sys._getframe()))[1], name]
        self._recorder.device.synchronize()
        began = self._recorder.clock()
        result = function(*arguments, **options)
        self._recorder.device.synchronize()
        tally.seconds += self._recorder.clock() - began
        tally.calls[self.step] += 1
        tally.note_result(result)
        return result

    def _running_line(self) -> LineTally | None:
        """Return the watched line that is running, if any."""
        location = stacks.caller() if identity.is_training_thread() else None
        line = self.lines.get(location) if location else None
        if line:
            line.steps.add(self.step)
        return line

    def _on_call(self, frame: Any, event: str, argument: Any) -> Any:
        """Handle a Python call: count it if it is a watched function, or trace its lines."""
        if identity.is_a_fork():  # a worker that started meanwhile
            sys.settrace(None)
            return None
        is_wanted = frame.f_code.co_name in self._function_names
        # A Python function of torch is entered a second time, by our own mode.
        is_wanted = is_wanted and frame.f_back.f_code is not self.call_operator.__code__
        line = self._running_line() if is_wanted else None
        tally = line.functions.get(library_name(frame.f_code)) if line else None
        if tally is None:
            return self._trace_lines(frame)
        tally.calls[self.step] += 1
        frame.f_trace_lines = False

        def on_return(frame: Any, event: str, result: Any) -> None:
            """Record a watched function's result."""
            if event == "return":
                tally.note_result(result)

        return on_return

    def _trace_lines(self, frame: Any) -> Any:
        """Return a `sys.settrace` function for a frame, or None if it has no watched line."""
        code = frame.f_code
        if (code.co_filename, code.co_name) not in self._scopes:
            return None
        users = (caller for caller in stacks.frames(frame.f_back) if stacks.is_users(caller.f_code))
        caller = next((stacks.location(caller.f_code, caller.f_lineno) for caller in users), None)
        running: LineTally | None = None
        # Python comes back to a line within one statement, as for each item of a comprehension.
        counted: set[LineTally] = set()

        def on_event(frame: Any, event: str, result: Any) -> Any:
            """Count a watched line as it starts, and record what it made as it ends."""
            nonlocal running
            if running and (event == "return" or not running.holds(frame.f_lineno)):
                made = running.assigned(frame.f_locals)
                running.own.note_result(made or result)
                running = None
                counted.clear()
            if event == "line" and (line := self.lines.get(stacks.location(code, frame.f_lineno))):
                if line not in counted:
                    line.own.calls[self.step] += 1
                    counted.add(line)
                line.callers.add(caller)
                line.steps.add(self.step)
                running = line
            return on_event

        return on_event


def _largest_array(value: Any, depth: int = 2) -> ArrayInfo | None:
    """Describe a tensor or an array, or the largest among a container's first items."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor) or type(value).__name__ == "ndarray":
        # A sparse or nested tensor has no plain size.
        with torch._C.DisableTorchFunction(), contextlib.suppress(RuntimeError):  # noqa: SLF001
            dtype = str(value.dtype).rpartition(".")[2]
            return ArrayInfo([int(size) for size in value.shape], dtype, int(value.nbytes))
    if not (depth and isinstance(value, (tuple, list, dict))):
        return None
    items = itertools.islice(value.values() if isinstance(value, dict) else value, ITEMS_SEEN)
    arrays = filter(None, (_largest_array(item, depth - 1) for item in items))
    return max(arrays, key=lambda made: made.nbytes, default=None)
