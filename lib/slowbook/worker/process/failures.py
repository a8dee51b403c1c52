"""Report a job's failure in the user's own terms."""

import contextlib
import multiprocessing
import os
import re
import runpy
import signal
import sys
import threading
import traceback
from typing import Any, Iterator

from slowbook.records.messages import Failure
from slowbook.worker.process import identity
from slowbook.worker.process.channel import Channel
from slowbook.worker.stacks import OURS

_CROWDED = ("out of memory", "can't allocate memory", "_alloc_failed", "busy or unavailable")
_REFUSED = ["read-only file system", "readonly database", "permission denied", "unable to create"]
_REFUSED += [
    "value too large for defined data type"
]  # raised for a folder that an unprivileged overlayfs cannot copy


class Misuse(Exception):
    """The workload breaks one of slowbook's rules, such as what `build` must return.

    It is reported without a traceback, which would add nothing.
    """


class BadSetting(Misuse):
    """Something that the user asked for cannot be done, so it counts as bad input."""


@contextlib.contextmanager
def reported_to(channel: Channel) -> Iterator[None]:
    """Report any exception in the block to slowbook's main process, and exit.

    In a process that the job has forked, the exception is raised as usual.
    """
    try:
        yield
    except BaseException as error:
        if identity.is_a_fork():
            raise
        report_and_exit(channel, error)


def report_and_exit(channel: Channel, error: BaseException) -> None:
    """Send an error to slowbook, and end the job."""
    say_and_exit(channel, _described(error))


def say_and_exit(channel: Channel, message: Any) -> None:
    """Send a last message to slowbook, and end the job's process group."""
    try:
        channel.send(message)
        channel.receive()  # slowbook reads our output, and then ends us
    finally:
        exit_with_group()


def exit_now() -> None:
    """Exit at once. Raising an exception would let the script save files on its way out."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a DataLoader's handler would raise
    # Reaped here, the workers' processor time counts as ours, and not as a busy neighbour's.
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
    sys.stdout.flush()
    os._exit(0)


def exit_with_group() -> None:
    """Kill this process's group if it leads one, and otherwise just exit."""
    if os.getpgid(0) == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _described(error: BaseException) -> Failure:
    """Describe an error for the user: its traceback without our frames, and any advice."""
    if isinstance(error, Misuse):
        return Failure(str(error), bad_input=isinstance(error, BadSetting))
    frames: Any = error.__traceback__
    hidden = (*OURS, contextlib.__file__, "<frozen importlib", "<frozen runpy", runpy.__file__)
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(frames)]
    while frames and frames.tb_frame.f_code.co_filename.startswith(hidden):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if isinstance(error, SystemExit) and "slowbook.worker.function" in modules:
        text += "\nA workload must not exit. Move that call under `if __name__ == '__main__':`."
    if any(words in str(error).lower() for words in _REFUSED):
        text += (
            "\nThe sandbox may have refused a write. Give that output a new relative "
            "path, or switch it off. docs/safety.md says what each level allows."
        )
    if os.environ.get("WANDB_MODE") == "disabled" and re.search("wandb|mlflow|artifact", text):
        text += (
            "\nTrackers are switched off, so the job cannot read from one. Run it once by itself, "
            "so that its artifacts are on this disk, or give it their path."
        )
    crowded = isinstance(error, MemoryError) or any(s in str(error).lower() for s in _CROWDED)
    return Failure(text.encode(errors="replace").decode(), crowded)
