"""Time some of the user's lines in every step, to show whether their cost rises."""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any


def record(
    lines: dict[str, list[int]], clock: Callable[[], float], steps_taken: Callable[[], int]
) -> dict[str, dict[str, float]]:
    """Return a dict that fills with the seconds of each "path:line", by the steps before."""
    seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    def on_call(frame: Any, event: str, _: Any) -> Any:
        path = frame.f_code.co_filename
        if path not in lines:
            return None
        running, began = 0, 0.0

        def on_line(frame: Any, event: str, _: Any) -> Any:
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
