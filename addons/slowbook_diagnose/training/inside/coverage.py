"""Record which of the user's code runs, in the job and in all its workers and ranks.

From Python 3.12 that is known for each instruction, so that the body of a one-line `if` is told
from its condition. Before, it is known for each line.
"""

import linecache
import os
import sys
import tempfile
import threading
import time
from typing import Any

from slowbook.worker import stacks
from slowbook.worker.process import scratch
from slowbook_diagnose.training.inside.records import CoveredFile
from slowbook_sandbox.inside import call_in_new_pythons

VARIABLE = "SLOWBOOK_COVERAGE"
_TOOL = 4  # a sys.monitoring tool id that no debugger or profiler claims
_monitoring: Any = getattr(sys, "monitoring", None)
_seen: set[tuple[Any, ...]] = set()
_positions: dict[int, tuple[Any, list[Any]]] = {}  # each code object and its positions, by its id
_log: list[int] = []  # the descriptor of the file that all the processes append to
_steps, _began = 0, time.time()


def start() -> None:
    """Start recording which code runs, in this process and in those that it starts."""
    if _log:
        return
    path = os.environ.setdefault(VARIABLE, os.path.join(scratch.trial_folder(), "coverage"))
    call_in_new_pythons(start)
    _log.append(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND))
    if _monitoring:
        _monitoring.use_tool_id(_TOOL, "slowbook")
        _monitoring.register_callback(_TOOL, _monitoring.events.PY_START, _on_function)
        _monitoring.register_callback(_TOOL, _monitoring.events.INSTRUCTION, _on_instruction)
        _monitoring.set_events(_TOOL, _monitoring.events.PY_START)
    else:
        threading.settrace(_trace)
        sys.settrace(_trace)


def note_step(step: int) -> None:
    """Set the count of finished training steps, which is logged with each line that runs.

    After the first step, record all code again, to show which code the training loop runs.
    """
    global _steps
    _steps = step
    if step == 1:
        _seen.clear()
    if step == 1 and _monitoring:
        _monitoring.restart_events()


def collect() -> dict[str, CoveredFile]:
    """Return the code coverage of each of the user's files, merged over all the job's processes."""
    files: dict[str, CoveredFile] = {}
    text = os.fsdecode(os.pread(_log[0], os.fstat(_log[0]).st_size, 0))
    for entry in set(text.split("\0")[:-1]):
        *numbers, path = entry.split(" ", 5)
        if path not in files:
            files[path] = CoveredFile("".join(linecache.getlines(path)), [])
        files[path].ran.append(list(map(int, numbers)))
    return {path: files[path] for path in files if not _is_generated(path)}


def _is_generated(path: str) -> bool:
    """Say whether this run wrote the file to the temporary folder, as PyTorch Geometric does."""
    is_temporary = path.startswith(tempfile.gettempdir()) and os.path.exists(path)
    return is_temporary and os.path.getmtime(path) > _began


def _on_function(code: Any, offset: int) -> Any:
    """Enable per-instruction coverage for a function that is starting, if it is the user's code."""
    if stacks.is_users(code) and code.co_filename:
        _positions[id(code)] = code, list(code.co_positions())
        _monitoring.set_local_events(_TOOL, code, _monitoring.events.INSTRUCTION)
        _note(code.co_filename, 0, 0, 0, 0)  # so that even an empty file is listed
    return _monitoring.DISABLE


def _on_instruction(code: Any, offset: int) -> Any:
    """Log a bytecode instruction's source range as executed, and disable further events for it."""
    line, last_line, column, last_column = _positions[id(code)][1][offset // 2]
    if line and column is not None:
        _note(code.co_filename, line, column, last_line, last_column)
    return _monitoring.DISABLE


def _trace(frame: Any, event: str, _: Any) -> Any:
    """Record the lines that run, on Python before 3.12."""
    if event == "line":
        _note(frame.f_code.co_filename, frame.f_lineno, -1, frame.f_lineno, -1)
    elif event == "call" and not stacks.is_users(frame.f_code):
        return None
    return _trace


def _note(path: str, *position: int) -> None:
    """Append an executed source range to the coverage log, unless it is already logged.

    `position` is the first line and column, then the last. All the job's processes share the log.
    """
    if (path, position) not in _seen:
        _seen.add((path, position))
        entry = "{} {} {} {} {} {}\0".format(*position, _steps, path)
        # This appends without moving the offset, which would look like a dataset's own reading.
        os.pwrite(_log[0], os.fsencode(entry), 0)
