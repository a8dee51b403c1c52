"""Time some of the user's lines in every step, to show whether their cost rises."""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any


def record(
    lines: dict[str, list[int]], clock: Callable[[], float], steps_taken: Callable[[], int]
) -> dict[str, dict[str, float]]:
    """Start timing these lines. Return a dict that fills with each one's seconds, by step."""
    seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    def on_call(frame: Any, event: str, _: Any) -> Any:
        """Return the line tracer for a frame in one of the files."""
        path = frame.f_code.co_filename
        if path not in lines:
            return None
        running, began = 0, 0.0

        def on_line(frame: Any, event: str, _: Any) -> Any:
            """Charge the time since the last event to the line that was running."""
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
