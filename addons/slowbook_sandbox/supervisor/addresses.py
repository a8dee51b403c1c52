"""Decide which socket addresses a native library or another program may connect or send to."""

import errno
import os
import re
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import psutil

from slowbook.worker.process import mps
from slowbook_sandbox.supervisor import family as families
from slowbook_sandbox.supervisor.paused import PausedCall

# The C library asks these for the names of hosts and users, and CUDA needs its daemons.
_NEEDED = re.compile(
    r"/nscd/|/sss/pipes/nss|/systemd/(resolve|userdb)/|/nslcd/|/winbindd/|/avahi-daemon/"
    r"|nvidia-(persistenced|mps|fabricmanager)"
)
# Libraries try the desktop and the system's log by themselves, and do without them.
_DISPENSABLE = re.compile(
    r"\.X11-unix|\.ICE-unix|wayland|dbus|/bus$|pulse|pipewire|/log$|/journal/"
)
_MESSAGE_BYTES, _LONGEST_ADDRESS, _DNS_PORT = 64, 128, 53


@dataclass(frozen=True)
class Destination:
    family: int
    address: Any  # as Python's sockets take it
    is_stream: bool

    def __str__(self) -> str:
        if isinstance(self.address, tuple):
            return "{}:{}".format(*self.address)
        return self.address.replace("\0", "@") or f"an address of family {self.family}"


def of_call(call: PausedCall) -> Iterator[Destination]:
    """Yield the socket addresses that a paused system call would connect or send to."""
    given = call.arguments
    if call.kind.name in ("connect", "sendto"):
        places = [given[1:3] if call.kind.name == "connect" else given[4:6]]
    else:
        count = 1 if call.kind.name == "sendmsg" else min(given[2] & 0xFFFFFFFF, 1024)
        headers = (call.read(given[1] + n * _MESSAGE_BYTES, 12) for n in range(count))
        places = [list(struct.unpack("QI", header)) for header in headers]
    for pointer, size in places:
        if pointer and size & 0xFFFFFFFF >= 2:
            yield _destination(call, call.read(pointer, min(size & 0xFFFFFFFF, _LONGEST_ADDRESS)))


def judge(destination: Destination, call: PausedCall, family: families.Family) -> int | None:
    """Decide whether a paused system call may connect or send to a socket address.

    Return 0 to allow it, an errno to refuse it quietly, or None to stop the job.
    """
    address, is_stream = destination.address, destination.is_stream
    if destination.family in (socket.AF_UNSPEC, socket.AF_NETLINK):
        return 0
    if not address:
        return None
    if family.listens_at(call.pid, address, is_stream):
        return 0
    if destination.family == socket.AF_UNIX:
        if _NEEDED.search(address) or _is_of_mps(address, call):
            return 0
        stops = not _DISPENSABLE.search(address) and _is_anothers(address, is_stream, call, family)
        return None if stops else errno.ECONNREFUSED
    if address[1] == _DNS_PORT and address[0] in _name_servers():
        return 0
    if not is_stream:  # the C library and ping connect a UDP socket only to look up routes
        return errno.ENETUNREACH if call.kind.name == "connect" else None
    if not families.is_local(address[0]) or _is_anothers(address, is_stream, call, family):
        return None
    return errno.ECONNREFUSED  # a rank may connect before its peer listens, and will then retry


def _is_of_mps(address: str, call: PausedCall) -> bool:
    """Say whether an address is a socket of NVIDIA's Multi-Process Service."""
    with suppress(psutil.Error):
        variables = psutil.Process(call.pid).environ()
        return address.startswith("/") and mps.is_mps_file(address, variables)
    return False


def _is_anothers(address: Any, is_stream: bool, call: PausedCall, family: families.Family) -> bool:
    """Say whether a program outside the job listens at a socket address.

    The address is checked twice, since one of the job's own sockets may open or close meanwhile.
    """
    return (
        families.is_served(call.pid, address, is_stream)
        and not family.listens_at(call.pid, address, is_stream)
        and families.is_served(call.pid, address, is_stream)
    )


def _destination(call: PausedCall, packed: bytes) -> Destination:
    """Parse a packed socket address."""
    (family,), rest = struct.unpack_from("H", packed), packed[2:].ljust(26, b"\0")
    protocol = os.getxattr(call.descriptor(0), "system.sockprotoname")
    is_stream = b"TCP" in protocol or b"STREAM" in protocol
    address: Any = ""
    if family == socket.AF_UNIX:
        address = os.fsdecode(packed[2:] if rest[0] == 0 else rest.partition(b"\0")[0])
    elif family in (socket.AF_INET, socket.AF_INET6):
        host = rest[2:6] if family == socket.AF_INET else rest[6:22]
        address = str(ip_address(host)), int.from_bytes(rest[:2], "big")
    return Destination(family, address, is_stream)


def _name_servers() -> list[str]:
    """Return the addresses of the machine's DNS servers."""
    with suppress(OSError):
        listed = Path("/etc/resolv.conf").read_text(errors="replace")
        return re.findall(r"(?m)^nameserver\s+([^\s%]+)", listed) or ["127.0.0.1"]
    return ["127.0.0.1"]
