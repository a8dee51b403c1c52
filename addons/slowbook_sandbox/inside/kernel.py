"""The Linux calls that Python's standard library lacks. Each raises OSError when refused."""

import ctypes
import os
import re
from typing import Any, Dict, Optional

READ_ONLY, REMOUNT, BIND, RECURSIVE = 0x1, 0x20, 0x1000, 0x4000
UNBINDABLE, PRIVATE = 0x20000, 0x40000
O_PATH, O_TMPFILE = 0o10000000, 0o20000000  # which some of conda's Pythons lack
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_LOCKED_FLAGS = 0x2 | 0x4 | 0x8  # nosuid, nodev and noexec, which a user may not clear
_DETACH, _HERE, _EXCHANGE = 2, -100, 2
_CAPABILITIES_VERSION, _NO_NEW_PRIVILEGES = 0x20080522, 38
_library = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: Any) -> int:
    """Call a function of the C library, and raise OSError if it fails."""
    if not hasattr(_library, name):
        raise OSError("this system has no " + name)
    encoded = [os.fsencode(a) if isinstance(a, str) else a for a in arguments]
    converted = [ctypes.c_long(a) if isinstance(a, int) else a for a in encoded]
    result = getattr(_library, name)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def mount(
    source: Optional[str], target: str, flags: int, kind: Optional[str] = None, options: str = ""
) -> None:
    """Call mount(2)."""
    call("mount", source, target, kind, flags, options or None)


def bind_read_only(source: str, target: str) -> None:
    """Bind-mount a file or folder at another path, read-only."""
    mount(source, target, BIND)
    try:
        mount(None, target, REMOUNT | BIND | READ_ONLY | os.statvfs(source).f_flag & _LOCKED_FLAGS)
    except OSError:
        unmount(target)
        raise


def unmount(target: str) -> None:
    """Detach a mount."""
    call("umount2", target, _DETACH)


def exchange(first: str, second: str) -> None:
    """Swap two paths atomically."""
    call("renameat2", _HERE, first, _HERE, second, _EXCHANGE)


def mount_table() -> Dict[str, str]:
    """Return the type of file system at each mount point."""
    with open("/proc/thread-self/mountinfo", errors="surrogateescape") as file:
        rows = [line.split(" ") for line in file]
    return {
        re.sub(r"\\(\d{3})", lambda code: chr(int(code.group(1), 8)), row[4]): row[kind]
        for row, kind in ((row, row.index("-") + 1) for row in rows)
    }


def forgo_new_privileges() -> None:
    """Set no_new_privs, which an unprivileged process needs before restricting itself."""
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)


def take_own_mounts() -> None:
    """Enter a new mount namespace."""
    call("unshare", _NEW_MOUNTS)


def take_own_mounts_as_user() -> None:
    """Enter new user and mount namespaces, keeping the same user and group ids."""
    user, group = os.geteuid(), os.getegid()
    # Root would lose its rights over other users' files.
    if user == 0 or _users_are_restricted():
        raise OSError("a user namespace could not be created")
    call("unshare", _NEW_USERS | _NEW_MOUNTS)
    maps = ["deny", "{0} {0} 1".format(user), "{0} {0} 1".format(group)]
    for name, text in zip(("setgroups", "uid_map", "gid_map"), maps):
        with open("/proc/self/" + name, "w") as file:
            file.write(text)


def drop_capabilities() -> None:
    """Drop the capabilities that a user namespace grants, such as writing read-only files."""
    call("capset", (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)())


def _users_are_restricted() -> bool:
    """Say whether AppArmor restricts user namespaces, as Ubuntu does."""
    try:
        with open("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") as file:
            return file.read().strip() == "1"
    except OSError:
        return False
