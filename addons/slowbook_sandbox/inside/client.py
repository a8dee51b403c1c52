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
    """Send a request to the sandbox's supervisor on a new connection, and return its reply."""
    with sockets.connect(scratch.trial_folder(), SOCKET) as connection:
        channel = Channel(connection)
        channel.send(request, descriptors)
        return channel.receive()


def can_pause(protects_files: bool) -> bool:
    """Say whether the sandbox's supervisor can read this process's memory.

    It needs to, in order to read the arguments of paused system calls.
    """
    return ask(Listener(os.getpid(), protects_files))


def hand_over(listener: int, protects_files: bool) -> None:
    """Send the seccomp listener's descriptor to the sandbox's supervisor, and close it here."""
    ask(Listener(os.getpid(), protects_files), [listener])
    os.close(listener)


def keep_informed() -> None:
    """Install hooks that report new environment variables and subprocesses to the supervisor.

    Also register a signal with which the sandbox's supervisor can make this process dump its stack.
    """
    path = os.path.join(scratch.trial_folder(), STACKS)
    faulthandler.register(STACK_SIGNAL, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    patching.wrap("os:_Environ.__setitem__", _setting_variable)
    patching.wrap("subprocess:Popen.__init__", _starting_program)


def note_shared_memory() -> None:
    """Record the shared memory that the job creates, so that it can be removed."""
    patching.wrap("_posixshmem:shm_open", _opening_shared_memory)


def line() -> Optional[Location]:
    """Return the location of the line of the user's code that is running in this thread.

    In a library's thread, which has no such line, return the outermost line of library code.
    """
    frames = stacks.frames(sys._getframe())
    installed = [frame for frame in frames if "-packages" in frame.f_code.co_filename]
    others = [f for f in installed if not f.f_code.co_filename.startswith((*stacks.OURS, "<"))]
    outermost = stacks.location(others[-1].f_code, others[-1].f_lineno) if others else None
    return stacks.caller() or outermost


def _setting_variable(assign: Any, variables: Any, name: Any, value: Any) -> None:
    """Set an environment variable, and send its name and value to slowbook's process.

    The value may be a secret, which slowbook must then redact from its output.
    """
    assign(variables, name, value)
    pair = os.fsdecode(name), os.fsdecode(value)
    is_new = pair not in _told and not pair[0].startswith(scratch.OWN_VARIABLES)
    if is_new and len(value) > 5:  # a shorter value is too short to search for and redact
        _told.add(pair)
        _tell(Variable(*pair))


def _starting_program(construct: Any, program: Any, *arguments: Any, **options: Any) -> None:
    """Start a subprocess, and tell the sandbox's supervisor which line of code started it."""
    construct(program, *arguments, **options)
    _tell(Program(program.pid, line()))


def _tell(news: Any) -> None:
    """Send a message to the sandbox's supervisor, ignoring any OSError."""
    with contextlib.suppress(OSError):  # a failed report must not make the job's own call fail
        ask(news)


def _opening_shared_memory(original: Any, name: str, flags: int, *rest: Any, **options: Any) -> int:
    """Call `shm_open`, and record newly created shared memory so that it is removed later."""
    descriptor = original(name, flags, *rest, **options)
    if flags & os.O_EXCL:
        shared_memory.claim(name.lstrip("/"), scratch.trial_folder())
    return descriptor
