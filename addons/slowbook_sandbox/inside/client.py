"""The job's side of the connection to the supervisor, which runs in slowbook's process."""

import contextlib
import faulthandler
import os
import signal
import sys
from typing import Any, Optional, Sequence, Set, Tuple

from slowbook.records.location import Location
from slowbook.worker import patching, stacks
from slowbook.worker.process import scratch, shared_memory, sockets
from slowbook.worker.process.channel import Channel
from slowbook_sandbox.inside.messages import Listener, Program, Variable

SOCKET, STACKS = "supervisor.socket", "stacks"
STACK_SIGNAL = signal.SIGRTMIN + 7  # one that no trainer uses
_told: Set[Tuple[str, str]] = set()


def ask(request: Any, descriptors: Sequence[int] = ()) -> Any:
    """Send the supervisor a request on a new connection, and return its reply."""
    with sockets.connect(scratch.trial_folder(), SOCKET) as connection:
        channel = Channel(connection)
        channel.send(request, descriptors)
        return channel.receive()


def can_pause(protects_files: bool) -> bool:
    """Say whether the supervisor can read this process's memory, where a call's arguments are."""
    return ask(Listener(os.getpid(), protects_files))


def hand_over(listener: int, protects_files: bool) -> None:
    """Give the seccomp listener to the supervisor."""
    ask(Listener(os.getpid(), protects_files), [listener])
    os.close(listener)


def keep_informed() -> None:
    """Report new variables and programs to the supervisor, and let it ask for our stack."""
    path = os.path.join(scratch.trial_folder(), STACKS)
    faulthandler.register(STACK_SIGNAL, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    patching.wrap("os:_Environ.__setitem__", _setting_variable)
    patching.wrap("subprocess:Popen.__init__", _starting_program)


def note_shared_memory() -> None:
    """Record the shared memory that the job creates, so that it can be removed."""
    patching.wrap("_posixshmem:shm_open", _opening_shared_memory)


def line() -> Optional[Location]:
    """Return the user's running line, or the outermost library line in a library's thread."""
    frames = stacks.frames(sys._getframe())
    installed = [frame for frame in frames if "-packages" in frame.f_code.co_filename]
    others = [f for f in installed if not f.f_code.co_filename.startswith((*stacks.OURS, "<"))]
    outermost = stacks.location(others[-1].f_code, others[-1].f_lineno) if others else None
    return stacks.caller() or outermost


def _setting_variable(assign: Any, variables: Any, name: Any, value: Any) -> None:
    """Set an environment variable, and report it, since it may be a secret."""
    assign(variables, name, value)
    pair = os.fsdecode(name), os.fsdecode(value)
    is_new = pair not in _told and not pair[0].startswith(scratch.OWN_VARIABLES)
    if is_new and len(value) > 5:  # a shorter one is no secret that could be sought
        _told.add(pair)
        _tell(Variable(*pair))


def _starting_program(construct: Any, program: Any, *arguments: Any, **options: Any) -> None:
    """Start a subprocess, and report the line that did so."""
    construct(program, *arguments, **options)
    _tell(Program(program.pid, line()))


def _tell(news: Any) -> None:
    """Send the supervisor a message, ignoring any failure."""
    with contextlib.suppress(OSError):  # the job's own call must not fail for it
        ask(news)


def _opening_shared_memory(original: Any, name: str, flags: int, *rest: Any, **options: Any) -> int:
    """Open shared memory, and record it if it is new."""
    descriptor = original(name, flags, *rest, **options)
    if flags & os.O_EXCL:
        shared_memory.claim(name.lstrip("/"), scratch.trial_folder())
    return descriptor
