"""A trial's processes: what they listen on, and which of the user's lines each came from."""

import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import psutil

from slowbook.records.location import Location
from slowbook.worker import stacks
from slowbook.worker.process import scratch
from slowbook_sandbox.inside.client import STACK_SIGNAL, STACKS

STACK_SECONDS = 0.2
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class Family:
    def __init__(self, trial: psutil.Process, folder: str) -> None:
        self._trial, self._folder = trial, folder
        self._parent = trial.parent()
        self.started_at: dict[int, Location | None] = {}  # the line that started each pid

    def listens_at(self, asker: int, address: Any, is_stream: bool) -> bool:
        """Say whether one of the job's own processes listens at a socket address."""
        if isinstance(address, str):
            return self._has_bound(asker, address)
        if not is_local(address[0]):
            return False
        kind = "tcp" if is_stream else "udp"
        return any(_receives(info, address) for _, info in self._sockets(kind))

    def origin(self, thread: int, repeat: Callable[[], None]) -> tuple[str, Location | None]:
        """Return the program name and the line of the user's code behind a paused system call.

        The name is empty if the program is the job's own Python. `repeat` makes the calling
        `thread` handle its signals, and then make the paused call again.
        """
        with suppress(psutil.Error, OSError):
            process = psutil.Process(int(_status(thread, "Tgid")))
            program = "" if _tells_its_stack(process.pid) else process.name()
            time.sleep(STACK_SECONDS)  # a new subprocess may not have been reported yet
            for ancestor in [process, *process.parents()]:
                if _tells_its_stack(ancestor.pid):
                    earlier = Path(self._folder, STACKS).stat().st_size
                    if ancestor == process and not _has_stack_signal(thread, "SigBlk"):
                        os.kill(thread, STACK_SIGNAL)
                        repeat()
                    else:
                        ancestor.send_signal(STACK_SIGNAL)
                    return program, self._line_after(earlier)
                if ancestor.pid in self.started_at:
                    return program, self.started_at[ancestor.pid]
                if ancestor == self._trial or ancestor == self._parent:
                    return program, None
        return "", None

    def _members(self) -> Iterator[psutil.Process]:
        """Yield every process of this launch of the job, including detached daemons."""
        with suppress(psutil.Error):
            yield self._trial
            children = self._trial.children(recursive=True)
            yield from children
            # A daemon has been adopted by the parent, and is known by what it inherited.
            for child in self._parent.children(recursive=True):
                with suppress(psutil.Error):
                    if child not in children and self._is_ours(child):
                        yield child

    def _is_ours(self, process: psutil.Process) -> bool:
        """Say whether a process, such as a detached daemon, came from this launch of the job."""
        inherited = process.environ().get(scratch.TRIAL_VARIABLE) == self._folder
        with suppress(OSError):
            return inherited or os.getsid(process.pid) == self._trial.pid
        return False

    def _sockets(self, kind: str) -> Iterator[tuple[int, Any]]:
        """Yield (pid, connection) for each of the job's sockets of a kind, such as "tcp"."""
        for member in self._members():
            with suppress(psutil.Error):
                yield from ((member.pid, info) for info in member.net_connections(kind))

    def _has_bound(self, asker: int, path: str) -> bool:
        """Say whether the Unix socket at `path`, as process `asker` sees it, belongs to the job."""
        if path.startswith("\0"):
            shown = path.replace("\0", "@")
            return any(info.laddr == shown for _, info in self._sockets("unix"))
        wanted = _as_seen_by(asker, path)
        if not os.path.exists(wanted):
            return False
        # An overlay's root is itself in our folder, and shows the machine's sockets too.
        root = os.readlink(f"/proc/{asker}/root").rstrip("/")
        real_path = os.path.realpath(wanted).removeprefix(root)
        if real_path.startswith(os.path.dirname(self._folder) + "/"):
            return True
        for pid, info in self._sockets("unix"):
            with suppress(OSError):
                if info.laddr and os.path.samefile(wanted, _as_seen_by(pid, info.laddr)):
                    return True
        return False

    def _line_after(self, earlier_bytes: int) -> Location | None:
        """Return the user's line of code from the newest stack dump, or None if it has none.

        Wait briefly for the dump, and skip the first `earlier_bytes` of the file, which are older.
        """
        time.sleep(STACK_SECONDS)
        dump = Path(self._folder, STACKS).read_bytes()[earlier_bytes:]
        threads = dump.decode(errors="replace").split("\n\n")
        for thread in reversed(threads):  # the main one comes last
            for path, line, function in _FRAME.findall(thread):
                if stacks.is_users_file(path) and not re.search(r"/lib/python3[.\d]*/", path):
                    return Location(path, int(line), function)
        return None


def is_local(host: str) -> bool:
    """Say whether an IP address is one of this machine's own, by trying to bind it."""
    number = _number(host)
    family = socket.AF_INET if number.version == 4 else socket.AF_INET6
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.bind((str(number), 0))
        return not number.is_multicast
    return False


def is_served(asker: int, address: Any, is_stream: bool) -> bool:
    """Say whether any process on this machine would receive data sent to a socket address."""
    if not isinstance(address, str):
        listed = psutil.net_connections("tcp" if is_stream else "udp")
        return any(_receives(info, address) for info in listed)
    if address.startswith("\0"):
        shown = address.replace("\0", "@")
        return any(info.laddr == shown for info in psutil.net_connections("unix"))
    return os.path.exists(_as_seen_by(asker, address))


def _receives(listed: Any, address: Any) -> bool:
    """Say whether a socket from psutil's `net_connections` would receive data sent to `address`."""
    is_waiting = listed.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)
    if not (is_waiting and listed.laddr and listed.laddr.port == address[1]):
        return False
    bound, wanted = _number(listed.laddr.ip), _number(address[0])
    if bound.is_unspecified:  # an IPv6 wildcard socket accepts IPv4 too
        return bound.version >= wanted.version
    return bound == wanted or (wanted.is_unspecified and bound.is_loopback)


def _number(host: str) -> Any:
    """Parse an IP address, unwrapping an IPv4 address that is written as IPv6."""
    number = ip_address(host.partition("%")[0])
    return getattr(number, "ipv4_mapped", None) or number


def _as_seen_by(pid: int, path: str) -> str:
    """Return a path that reaches the file which another process knows by this path."""
    if path.startswith("/proc/self/"):
        return path.replace("self", str(pid), 1)
    return f"/proc/{pid}/root{path}" if path.startswith("/") else f"/proc/{pid}/cwd/{path}"


def _status(pid: int, field: str) -> str:
    """Return one field of a process's /proc status."""
    return Path(f"/proc/{pid}/status").read_text().partition(f"\n{field}:")[2].split()[0]


def _has_stack_signal(pid: int, field: str) -> bool:
    """Say whether slowbook's stack-dump signal is in a process's signal mask, such as "SigBlk"."""
    return bool(int(_status(pid, field), 16) >> (STACK_SIGNAL - 1) & 1)


def _tells_its_stack(pid: int) -> bool:
    """Say whether a process is a Python that dumps its stack when slowbook signals it."""
    is_python = "python" in os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    return is_python and _has_stack_signal(pid, "SigCgt")
