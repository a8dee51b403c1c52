"""Time some of the user's lines in every step, to show whether their cost rises."""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any


def record(
    lines: dict[str, list[int]], clock: Callable[[], float], steps_taken: Callable[[], int]
) -> dict[str, dict[str, float]]:
    """Start timing the given source lines, which are line numbers by file path.

    Return a dict that fills as the job runs: the seconds by "path:line", and then by step.
    """
    seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    def on_call(frame: Any, event: str, _: Any) -> Any:
        """Return a line tracer for a new Python frame, if its file has lines to be timed."""
        path = frame.f_code.co_filename
        if path not in lines:
            return None
        running, began = 0, 0.0

        def on_line(frame: Any, event: str, _: Any) -> Any:
            """Add the time since the last tracing event to the source line that was running."""
            nonlocal running, began
            if running:
                seconds[f"{path}:{running}"][str(steps_taken())] += clock() - began
            running = frame.f_lineno if event == "line" and frame.f_lineno in lines[path] else 0
            began = clock()
            return on_line

        return on_line

    threading.settrace(on_call)
    sys.settrace(on_call)
    return seconds
