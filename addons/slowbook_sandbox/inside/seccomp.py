"""Have the Linux kernel pause certain system calls, of this process and all that it starts.

slowbook's supervisor then allows or refuses each. That needs no privilege, so it works in Docker
too. The sandbox's Python hooks mark the calls that they have checked, and those are not paused.
"""

import ctypes
import errno
import os
import struct
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from slowbook_sandbox.inside import kernel

CHECKED = 0x510B00C  # in the three arguments that `connect` does not use
CHECKED_FLAG = 0x400  # MSG_SYN, which no kind of socket reads
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_SECCOMP = (317, 277)
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _HOLD, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
# Without the first flag, Linux may turn off speculative execution for the process, which slows it.
_KEEP_SPECULATING, _WITH_LISTENER, _IGNORE_SIGNALS = 4, 8, 32
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NETLINK_ADDRESS_BYTES = 12  # too few for any address on a network
Instruction = Tuple[int, int, int, int]


class Operand(NamedTuple):
    """The positions of the system call arguments that name one file.

    If `path` is None, `folder` is the position of the open file's own descriptor.
    """

    folder: Optional[int]
    path: Optional[int]
    follows_links: bool = True
    flags: Optional[int] = None  # the argument that can say not to follow symlinks


class Syscall(NamedTuple):
    name: str
    numbers: Tuple[Optional[int], Optional[int]]  # on x86-64 and on Arm
    files: Sequence[Operand] = ()


_PATH, _OPEN = Operand(None, 0), Operand(0, None)
_ENTRY, _SECOND_ENTRY = Operand(None, 0, False), Operand(None, 1, False)
_AT, _ENTRY_AT, _SECOND_ENTRY_AT = Operand(0, 1), Operand(0, 1, False), Operand(2, 3, False)
SENDING = [
    Syscall("connect", (42, 203)),
    Syscall("sendto", (44, 206)),
    Syscall("sendmsg", (46, 211)),
    Syscall("sendmmsg", (307, 269)),
]
MAKING = [
    Syscall("open", (2, None), [_PATH]),
    Syscall("openat", (257, 56), [_AT]),
    Syscall("creat", (85, None), [_PATH]),
    Syscall("mkdir", (83, None), [_ENTRY]),
    Syscall("mkdirat", (258, 34), [_ENTRY_AT]),
    Syscall("mknod", (133, None), [_ENTRY]),
    Syscall("mknodat", (259, 33), [_ENTRY_AT]),
    Syscall("link", (86, None), [_SECOND_ENTRY]),
    Syscall("linkat", (265, 37), [_SECOND_ENTRY_AT]),
    Syscall("symlink", (88, None), [_SECOND_ENTRY]),
    Syscall("symlinkat", (266, 36), [Operand(1, 2, False)]),
    Syscall("rename", (82, None), [_ENTRY, _SECOND_ENTRY]),
    Syscall("renameat", (264, 38), [_ENTRY_AT, _SECOND_ENTRY_AT]),
    Syscall("renameat2", (316, 276), [_ENTRY_AT, _SECOND_ENTRY_AT]),
]
REMOVING = [
    Syscall("unlink", (87, None), [_ENTRY]),
    Syscall("rmdir", (84, None), [_ENTRY]),
    Syscall("unlinkat", (263, 35), [_ENTRY_AT]),
]
# Landlock does not restrict these system calls.
ALTERING = [
    Syscall("truncate", (76, 45), [_PATH]),
    Syscall("chmod", (90, None), [_PATH]),
    Syscall("fchmod", (91, 52), [_OPEN]),
    Syscall("fchmodat", (268, 53), [_AT]),
    Syscall("fchmodat2", (452, 452), [_AT._replace(flags=3)]),
    Syscall("chown", (92, None), [_PATH]),
    Syscall("fchown", (93, 55), [_OPEN]),
    Syscall("lchown", (94, None), [_ENTRY]),
    Syscall("fchownat", (260, 54), [_AT._replace(flags=4)]),
    Syscall("utime", (132, None), [_PATH]),
    Syscall("utimes", (235, None), [_PATH]),
    Syscall("utimensat", (280, 88), [_AT._replace(flags=3)]),
    Syscall("setxattr", (188, 5), [_PATH]),
    Syscall("lsetxattr", (189, 6), [_ENTRY]),
    Syscall("fsetxattr", (190, 7), [_OPEN]),
    Syscall("removexattr", (197, 14), [_PATH]),
    Syscall("lremovexattr", (198, 15), [_ENTRY]),
    Syscall("fremovexattr", (199, 16), [_OPEN]),
]
# These system calls would bypass the filter. Programs do without them, as on an older Linux.
_WITHHELD = [Syscall("io_uring_setup", (425, 425)), Syscall("openat2", (437, 437))]
# A script's last line may shut the machine down.
_WITHHELD += [Syscall("reboot", (169, 142)), Syscall("kexec_load", (246, 104))]
_WITHHELD += [Syscall("kexec_file_load", (320, 294))]


def by_number(calls: Sequence[Syscall]) -> Dict[int, Syscall]:
    """Return a dictionary of the system calls in `calls`, by their numbers on this processor."""
    column = _machine()[0]
    return {call.numbers[column] or 0: call for call in calls if call.numbers[column]}


def hold(calls: Sequence[Syscall]) -> int:
    """Install a seccomp filter that pauses the system calls in `calls` for a supervisor to judge.

    Return the listener: the file descriptor from which paused calls are read. This needs Linux 5.5.
    """
    if tuple(map(int, os.uname().release.split("-")[0].split(".")[:2])) < (5, 5):
        raise OSError("this kernel cannot resume a paused system call")
    try:
        return _install(calls, _HOLD, _KEEP_SPECULATING | _WITH_LISTENER | _IGNORE_SIGNALS)
    except OSError:  # before Linux 5.19
        return _install(calls, _HOLD, _KEEP_SPECULATING | _WITH_LISTENER)


def refuse(calls: Sequence[Syscall]) -> None:
    """Install a seccomp filter that makes the system calls in `calls` fail with ENETUNREACH.

    This is the fallback where Linux cannot pause the calls for a supervisor, as under WSL 2.
    """
    _install(calls, _FAIL | errno.ENETUNREACH, _KEEP_SPECULATING)


def is_available() -> bool:
    """Say whether seccomp filters can be installed here."""
    try:
        kernel.call("syscall", _SECCOMP[_machine()[0]], 1, _KEEP_SPECULATING, None)
    except OSError as error:
        return error.errno == errno.EFAULT  # it got as far as reading the filter
    return False


def connect_checked(descriptor: int, address: bytes) -> None:
    """Call connect(2), marked as already checked so that the seccomp filter lets it through."""
    (number,) = by_number(SENDING[:1])
    kernel.call("syscall", number, descriptor, address, len(address), *[CHECKED] * 3)


def _machine() -> Tuple[int, int]:
    """Return this processor's index into `Syscall.numbers`, and its seccomp architecture id."""
    if os.uname().machine not in _MACHINES:
        raise OSError("its system calls are not known")
    return _MACHINES[os.uname().machine]


def _install(calls: Sequence[Syscall], action: int, flags: int) -> int:
    """Install a seccomp filter that applies `action` to `calls`, and return seccomp(2)'s result.

    The system calls in `_WITHHELD`, such as io_uring_setup and reboot, always fail with ENOSYS.
    """
    absent = (_RETURN, 0, 0, _FAIL | errno.ENOSYS)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _machine()[1]), absent, (_LOAD, 0, 0, 0)]
    for number, call in by_number([*calls, *_WITHHELD]).items():
        checked = [*_exemption(call, action == _HOLD), (_RETURN, 0, 0, action)]
        body = [absent] if call in _WITHHELD else checked
        program += [(_IF_EQUAL, 0, len(body), number), *body]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *op) for op in program))
    kernel.forgo_new_privileges()
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    return kernel.call("syscall", _SECCOMP[_machine()[0]], 1, flags, described)


def _exemption(call: Syscall, is_held: bool) -> List[Instruction]:
    """Return BPF instructions that allow a system call whose arguments show that it is safe.

    Examples are a read-only `open`, and a `connect` marked as checked. Other calls fall through.
    """

    def load(argument: int, high_half: bool = False) -> Instruction:
        """Return the BPF instruction that loads the low or high half of a system call argument."""
        return _LOAD, 0, 0, 16 + 8 * argument + 4 * high_half

    def if_all_are(value: int, *loads: Instruction) -> List[Instruction]:
        """Return BPF instructions that allow a system call if each of `loads` gives `value`."""
        tests = [(_IF_EQUAL, 0, 2 * (len(loads) - n) - 1, value) for n in range(len(loads))]
        return [number for pair in zip(loads, tests) for number in pair] + [allow]

    def if_marked(argument: int) -> List[Instruction]:
        """Return BPF instructions that allow a system call if an argument has `CHECKED_FLAG`."""
        return [load(argument), (_IF_ANY_BIT, 0, 1, CHECKED_FLAG), allow]

    allow = (_RETURN, 0, 0, _ALLOW)
    if call.name == "connect":
        return if_all_are(CHECKED, load(3), load(4), load(5))
    if call.name == "sendto":  # with no address, it is `send`, on a socket that was allowed
        # Listing the network's interfaces, as NCCL does, sends to the kernel by netlink.
        to_netlink = [] if is_held else if_all_are(_NETLINK_ADDRESS_BYTES, load(5))
        return if_all_are(0, load(4), load(4, True)) + if_marked(3) + to_netlink
    if call.name == "sendmsg":
        return if_marked(2)
    if call.name in ("open", "openat"):
        return [load(1 if call.name == "open" else 2), (_IF_ANY_BIT, 1, 0, _WRITING), allow]
    return []
