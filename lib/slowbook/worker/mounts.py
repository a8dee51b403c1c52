"""Make folders read-only for this process and its children alone, where Linux allows it."""

import ctypes
import os
from typing import List, Optional

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
_KEPT = 0x2 | 0x4 | 0x8  # nosuid, nodev and noexec, which a user may not clear


def make_read_only(folders: List[str], but: str) -> bool:
    """Call it while the process has one thread."""
    try:
        library = ctypes.CDLL(None)

        def mount(source: Optional[str], target: str, flags: int) -> None:
            paths = source and os.fsencode(source), os.fsencode(target)
            if library.mount(*paths, None, ctypes.c_ulong(flags), None):
                raise OSError("cannot mount " + target)

        user, group, here = os.geteuid(), os.getegid(), os.getcwd()
        if library.unshare(_NEW_MOUNTS):
            if user == 0 or _is_restricted() or library.unshare(_NEW_USERS | _NEW_MOUNTS):
                return False
            maps = ["deny", "{0} {0} 1".format(user), "{0} {0} 1".format(group)]
            for name, text in zip(("setgroups", "uid_map", "gid_map"), maps):
                with open("/proc/self/" + name, "w") as file:
                    file.write(text)
        mount(None, "/", _RECURSIVE | _PRIVATE)  # first, so that no other process sees the rest
        mount(but, but, _BIND)
        for folder in sorted({os.path.realpath(folder) for folder in folders}):
            mount(folder, folder, _BIND | _RECURSIVE)
            mount(None, folder, _REMOUNT | _BIND | _READ_ONLY | os.statvfs(folder).f_flag & _KEPT)
        os.chdir(here)
        return bool(os.statvfs(".").f_flag & os.ST_RDONLY)
    except (OSError, AttributeError):
        return False


def _is_restricted() -> bool:
    """Ubuntu lets a process enter a namespace of users, and then leaves it there with no name."""
    try:
        with open("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") as file:
            return file.read().strip() == "1"
    except OSError:
        return False
