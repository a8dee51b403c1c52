"""Show on standard error the progress that a notebook's Jupyter kernel writes to files."""

import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

POLL_SECONDS = 0.5
LOG_EVERY_SECONDS = 10  # in a log, where a line cannot be rewritten
_CLEAR_LINE = "\r\x1b[K"


@contextmanager
def watching(path: Path, news: Path) -> Iterator[None]:
    """Print a run's progress and early results from a background thread during a `with` block."""
    stop = threading.Event()
    thread = threading.Thread(target=_follow, args=(path, news, stop), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        path.unlink(missing_ok=True)
        news.unlink(missing_ok=True)


def _follow(path: Path, news: Path, stop: threading.Event) -> None:
    """Poll a run's files of progress and early results, and print new text until `stop` is set."""
    terminal, shown, shown_at = sys.stderr.isatty(), "", 0.0
    while not stop.wait(POLL_SECONDS):
        with suppress(OSError):
            contents = news.read_text(encoding="utf-8")
            news.unlink()
            print(_CLEAR_LINE * terminal + contents, file=sys.stderr, flush=True)
        text = ""
        with suppress(OSError):
            text = path.read_text(encoding="utf-8")
        if text in ("", shown):
            continue
        new_experiment = text.partition(":")[0] != shown.partition(":")[0]
        if terminal:
            line = f"  {text}"[: shutil.get_terminal_size().columns - 1]
            print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
        elif new_experiment or time.monotonic() - shown_at > LOG_EVERY_SECONDS:
            print(f"  {text}", file=sys.stderr, flush=True)
        else:
            continue
        shown, shown_at = text, time.monotonic()
    if terminal:
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
