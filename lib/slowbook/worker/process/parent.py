"""Start a process for each trial, and end them all if slowbook dies.

A warm parent has imported torch and nothing else, and its trials are forks. It must never touch
CUDA: a fork cannot use a GPU that its parent has initialized. Any other trial is a new interpreter.
"""

import contextlib
import os
import signal
import sys
import time
import traceback
from typing import Set

from slowbook.records.messages import Child, EndTrial, Ready, StartTrial
from slowbook.worker.process import mps, orphans, scratch, serving, shared_memory
from slowbook.worker.process.channel import Channel


def serve(control_descriptor: str, lease_descriptor: str, kind: str) -> None:
    """Run the parent process: start and end trials on request, until slowbook disconnects.

    Holding `lease_descriptor` open keeps the trials' temporary folder from being removed. If `kind`
    is "warm", torch is imported first, so that forked trials start quickly.
    """
    control, lease = Channel.over(int(control_descriptor)), int(lease_descriptor)
    os.set_inheritable(lease, False)
    # An import error is reported by the trial that needs torch, with the user's own import line.
    with contextlib.suppress(Exception):
        if kind == "warm":
            import torch  # noqa: F401
    orphans.adopt()
    children: Set[int] = set()
    try:
        control.send(Ready())
        for request in iter(control.receive, None):
            if isinstance(request, StartTrial):
                pid = _fork(request, control, lease)
                children.add(pid)
                control.send(Child(pid))
            elif isinstance(request, EndTrial):
                status = _end(request.pid, request.grace_seconds)
                children.remove(request.pid)
                if not children:  # until then, an orphan may be serving a trial that is alive
                    orphans.end_all()
                _clear(request.pid)
                control.send(Child(request.pid, status))
    finally:
        for pid in children:
            _end(pid, 0)
        orphans.end_all()
        for pid in children:
            _clear(pid)
        shared_memory.remove_registrations(also_of=os.getpid())
        os._exit(0)  # torch's own teardown is slow, and there is nothing to save


def signal_group(pid: int, number: int) -> None:
    """Send a signal to a trial's process group, or only to its process if it leads no group."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if os.getpgid(pid) == pid:
            os.killpg(pid, number)
        else:
            os.kill(pid, number)


def _fork(request: StartTrial, control: Channel, lease: int) -> int:
    """Start a trial as a fork or as a new interpreter, and return its process id."""
    commands, given, output = received = control.received_descriptors[:]
    del control.received_descriptors[:]
    pid = os.fork()
    if pid:
        for descriptor in received:
            os.close(descriptor)
        return pid
    try:
        os.setsid()
        control.connection.close()
        for source, target in ((given, 0), (output, 1), (output, 2)):
            os.dup2(source, target)
        for descriptor in (lease, given, output):
            os.close(descriptor)
        os.chdir(request.folder)
        if request.command:
            os.execve(request.command[0], [*request.command, str(commands)], request.variables)
        for name in [name for name in os.environ if name.startswith(scratch.OWN_VARIABLES)]:
            del os.environ[name]
        os.environ.update(request.variables)
        serving.serve(str(commands))
    except BaseException:
        traceback.print_exc(file=sys.stderr)
    os._exit(1)


def _end(pid: int, grace_seconds: float) -> int:
    """Kill a trial's process group, and return its exit code, or minus the signal.

    The process is reaped last, so that its id cannot be reused meanwhile.
    """
    deadline = time.monotonic() + grace_seconds
    while time.monotonic() < deadline and hasattr(os, "waitid"):
        if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            break
        time.sleep(0.002)
    if mps.pipe_folder():  # pause the trial, so that its GPU work drains before it is killed
        signal_group(pid, signal.SIGSTOP)
        time.sleep(mps.DRAINING_SECONDS)
    signal_group(pid, signal.SIGKILL)
    status = os.waitpid(pid, 0)[1]
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _clear(pid: int) -> None:
    """Remove an ended trial's temporary folder and shared memory."""
    shared_memory.remove_claimed(scratch.of_trial(pid))
    shared_memory.remove_registrations()
    scratch.remove(scratch.of_trial(pid))
