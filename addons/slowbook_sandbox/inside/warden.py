"""The job's side of its talk with the warden, which watches the trial from slowbook's process."""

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
from slowbook_sandbox.inside.messages import Held, Program, Variable

SOCKET, STACKS = "warden.socket", "stacks"
STACK_SIGNAL = signal.SIGRTMIN + 7  # one that no trainer uses
_told: Set[Tuple[str, str]] = set()


def ask(request: Any, descriptors: Sequence[int] = ()) -> Any:
    """Each request has a connection of its own, so any thread or fork may ask."""
    with sockets.connect(scratch.trial_folder(), SOCKET) as connection:
        channel = Channel(connection)
        channel.send(request, descriptors)
        return channel.receive()


def can_hold(protects_files: bool) -> bool:
    """Say whether it may read this process's memory, where a held call's arguments are."""
    return ask(Held(os.getpid(), protects_files))


def hand_over(listener: int, protects_files: bool) -> None:
    ask(Held(os.getpid(), protects_files), [listener])
    os.close(listener)


def keep_informed() -> None:
    """Let it learn the job's secrets, and the line that a native call or a program comes from."""
    path = os.path.join(scratch.trial_folder(), STACKS)
    faulthandler.register(STACK_SIGNAL, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    patching.wrap("os:_Environ.__setitem__", _setting_variable)
    patching.wrap("subprocess:Popen.__init__", _starting_program)


def note_shared_memory() -> None:
    patching.wrap("_posixshmem:shm_open", _opening_shared_memory)


def line() -> Optional[Location]:
    """Return the user's line that is running or else, as in a library's thread, its outermost."""
    frames = stacks.frames(sys._getframe())
    installed = [frame for frame in frames if "-packages" in frame.f_code.co_filename]
    others = [f for f in installed if not f.f_code.co_filename.startswith((*stacks.OURS, "<"))]
    outermost = stacks.location(others[-1].f_code, others[-1].f_lineno) if others else None
    return stacks.caller() or outermost


def _setting_variable(assign: Any, variables: Any, name: Any, value: Any) -> None:
    assign(variables, name, value)
    pair = os.fsdecode(name), os.fsdecode(value)
    is_new = pair not in _told and not pair[0].startswith(scratch.OWN_VARIABLES)
    if is_new and len(value) > 5:  # a shorter one is no secret that could be sought
        _told.add(pair)
        _tell(Variable(*pair))


def _starting_program(construct: Any, program: Any, *arguments: Any, **options: Any) -> None:
    construct(program, *arguments, **options)
    _tell(Program(program.pid, line()))


def _tell(news: Any) -> None:
    with contextlib.suppress(OSError):  # the job's own call must not fail for it
        ask(news)


def _opening_shared_memory(original: Any, name: str, flags: int, *rest: Any, **options: Any) -> int:
    descriptor = original(name, flags, *rest, **options)
    if flags & os.O_EXCL:
        shared_memory.claim(name.lstrip("/"), scratch.trial_folder())
    return descriptor
