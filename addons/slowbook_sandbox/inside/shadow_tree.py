"""Path redirection: a folder tree that receives a job's changes when there is no overlay.

A folder is shadowed when something in it is first changed. Its copy holds a placeholder, a symlink,
for each real entry. So Linux itself renames, removes and lists there, no data is copied until a
file is written, and every process of the job sees the same files.
"""

import contextlib
import errno
import fcntl
import itertools
import mmap
import os
import posix
import stat
import types
from typing import Any, Dict, Iterator, Optional, Set, Tuple

from slowbook.worker.process import scratch, shared_memory
from slowbook_sandbox.inside import kernel

real: Any = types.SimpleNamespace(**vars(posix))  # the original `os` functions, not redirected

ROOT_VARIABLE = "SLOWBOOK_SHADOW_TREE"  # tells child Python processes where the tree is
PLACEHOLDER = "/./."  # comes before the real path in a placeholder's target
LARGEST_COPY_BYTES = 256 << 20
TOO_LARGE = "slowbook protects this file, which is too large to copy. Open it only to read"
_MOST_LINKS = 40
_ENTRIES_SEARCHED_FOR_LINKS = 1000


class ShadowTree:
    """A temporary folder tree that receives the job's file changes in place of the real files.

    In this class, a *name* is a path as the job knows it, and a *place* is where the file really
    is.
    """

    @classmethod
    def create(cls, folder: str) -> "ShadowTree":
        """Create, in `folder`, a new tree to receive the job's file changes, and return it."""
        for name, size in (("/began", 0), ("/changes", 8)):
            with open(folder + name, "wb") as file:
                file.write(bytes(size))
        root = os.environ[ROOT_VARIABLE] = "{}/{}".format(folder, real.urandom(3).hex())
        _fill(root, "/")
        return cls(root)

    def __init__(self, root: str) -> None:
        self.root, self._own = root, scratch.command_folder() + "/"
        self._changes_path = os.path.dirname(root) + "/changes"
        self._began = real.stat(os.path.dirname(root) + "/began").st_ctime
        with open(self._changes_path, "r+b") as file:
            # Any process that moves or shadows a folder changes this, and all then look again.
            self.changes = memoryview(mmap.mmap(file.fileno(), 8)).cast("Q")
        self.changes_seen = self.changes[0]
        self.untouched: Set[str] = set()  # folders, as they were spelt, that can be read directly
        self._has_links: Dict[str, bool] = {}

    def changes_in(self, folder: str) -> str:
        """Return the path of the sandbox's copy of a folder, or an empty string if it has none."""
        return self.root + folder if self.locate(folder, True)[1] == self.root + folder else ""

    def is_users(self, place: str) -> bool:
        """Say whether a path on disk is one of the user's real files, which must not change."""
        return not ((place + "/").startswith(self._own) or self._is_kernels(place))

    def name_of(self, place: str) -> str:
        """Convert a path in the sandbox's tree of copies to the path by which the job knows it."""
        is_inside = (place + "/").startswith(self.root + "/")
        return (place[len(self.root) :] or "/") if is_inside else place

    def locate(self, path: str, missing_ok: bool = False, follow: bool = True) -> Tuple[str, str]:
        """Resolve a path, and return it both as the job knows it and as it really is on disk.

        Symlinks are followed as the job sees them. With `follow=False`, a final symlink is not.
        """
        whole = self.name_of(path if path[:1] == "/" else real.getcwd() + "/" + path)
        parts, trail, links = whole.rstrip("/").split("/")[::-1], [("", self.root)], 0
        while parts:
            part, (name, place) = parts.pop(), trail[-1]
            if not (missing_ok or stat.S_ISDIR(real.stat(place).st_mode)):
                raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
            if part in ("", ".", ".."):
                del trail[max(1, len(trail) - 1 if part == ".." else len(trail)) :]
                continue
            if self._is_kernels(name + "/" + part):
                return ("/".join([name, part] + parts[::-1]),) * 2
            place, target = self._entry(name, place, part)
            if target is None or not (parts or follow):
                trail.append((name + "/" + part, place))
                continue
            links += 1
            if links > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            parts += self.name_of(target).rstrip("/").split("/")[::-1]
            trail = trail[:1] if target[:1] == "/" else trail
        return trail[-1][0] or "/", trail[-1][1]

    def to_read(self, path: str, follow: bool = True) -> str:
        """Return where to read `path` from: the sandbox's copy, if any, or else the real file."""
        if self.changes[0] != self.changes_seen:
            self.changes_seen = self.changes[0]
            self.untouched.clear()
        folder, _, last = path.rpartition("/")
        if folder in self.untouched and last != "..":
            return path
        name, place = self.locate(path, follow=follow)
        if name != place and self.is_users(place) and stat.S_ISDIR(mode_at(place)):
            return self.own_folder(name)  # as opening it would, so that the two agree
        if folder and last not in ("", ".", "..") and self.is_untouched(folder):
            self.untouched.add(folder)
        return place

    def to_add(self, path: str) -> str:
        """Return the path in the sandbox at which to create a new file, folder or link.

        Raise FileExistsError if the job can already see something at `path`.
        """
        name, place = self.locate(path, follow=False)
        if mode_at(place):
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
        return self._own_entry(name, place)

    def to_move(self, path: str) -> str:
        """Return the path in the sandbox of a file or folder to be removed, renamed or replaced."""
        name, place = self.locate(path, follow=False)
        mode = mode_at(place)
        shadow_path = self.own_folder(name) if stat.S_ISDIR(mode) else self._own_entry(name, place)
        if stat.S_ISDIR(mode) or stat.S_ISLNK(mode):
            self._note_change()
        return shadow_path

    def to_change(self, path: str, follow: bool = True, keep: bool = True) -> str:
        """Return the path of the sandbox's own copy of a file, making the copy if needed.

        With `keep=False`, a new copy starts empty instead of with the file's contents.
        """
        name, place = self.locate(path, follow=follow)
        mode = mode_at(place)
        if stat.S_ISDIR(mode):
            return self.own_folder(name)
        if not self.is_users(place):
            return place
        shadow_path = self._own_entry(name, place)
        if mode and not stat.S_ISLNK(mode):
            with self._changing(os.path.dirname(shadow_path)):
                if not stat.S_ISREG(mode_at(shadow_path)):  # or another process has just copied it
                    _copy_file(place, shadow_path, keep)
        return shadow_path

    def to_open(self, path: str, flags: int) -> str:
        """Return the path to open in place of `path`, given the flags for `os.open`.

        A user's file that is opened for writing is first copied into the sandbox.
        """
        exclusive = flags & os.O_EXCL and flags & os.O_CREAT
        name, place = self.locate(path, follow=not (exclusive or flags & os.O_NOFOLLOW))
        mode, writes = mode_at(place), flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC)
        if stat.S_ISDIR(mode):
            unnamed_file = flags & kernel.O_TMPFILE
            # A descriptor gives only its path on disk, which does not show a folder's new name.
            return self.own_folder(name) if unnamed_file or name != place else place
        if exclusive or (not mode and flags & os.O_CREAT):
            return self.to_add(name)
        if writes and stat.S_ISFIFO(mode) and self.is_users(place):  # a service may be reading it
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        if not (writes and stat.S_ISREG(mode)):
            return place
        if not real.access(place, os.W_OK) and not real.statvfs(place).f_flag & os.ST_RDONLY:
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        return self.to_change(name, keep=not flags & os.O_TRUNC)

    def own_folder(self, path: str) -> str:
        """Return the path of the sandbox's copy of a folder, creating the copy if needed.

        The copy starts with a placeholder symlink for each entry, so no data is copied.
        """
        name, place = self.locate(path)
        if not (self.is_users(place) and stat.S_ISDIR(mode_at(place))):
            return place
        shadow_path = self._own_entry(name, place)
        with self._changing(os.path.dirname(shadow_path)):
            if not stat.S_ISDIR(mode_at(shadow_path)):
                aside = _beside(shadow_path)
                _fill(aside, place)
                _swap(aside, shadow_path)
                if mode_at(aside):  # the placeholder that the folder has replaced
                    real.unlink(aside)
                self._note_change()
        return shadow_path

    def _own_entry(self, name: str, place: str) -> str:
        """Return a path at which a directory entry can be changed without touching the original.

        The parent folder gets a copy in the sandbox if needed. A new entry of /dev/shm is used
        directly, and is recorded so that it is removed later.
        """
        if not self.is_users(place):
            entry = shared_memory.entry_of(place)
            if entry and not mode_at(shared_memory.FOLDER + "/" + entry):
                shared_memory.claim(entry, scratch.trial_folder())
            return place
        folder, last = os.path.split(name)
        return self.own_folder(folder) + "/" + last

    def _entry(self, folder_name: str, folder: str, part: str) -> Tuple[str, Optional[str]]:
        """Look up the entry `part` in a folder, and return its path on disk and its link target.

        The target is None unless the job sees the entry as a symlink. The sandbox's placeholder
        links are followed to the real file.
        """
        name, place = folder_name + "/" + part, folder + "/" + part
        if name + "/" == self._own:
            return name, None
        # A folder that we cannot change may have entries that it does not list.
        redirected = (folder + "/").startswith(self.root + "/")
        if redirected and not mode_at(place) and _is_beyond_us(folder_name or "/"):
            place = name if mode_at(name) else place
        try:
            target = real.readlink(place)
        except OSError:
            return place, None
        if target.startswith(PLACEHOLDER + "/") and place.startswith(self._own):
            return target[len(PLACEHOLDER) :], None
        return place, target

    def _is_kernels(self, name: str) -> bool:
        """Say whether a path is in /dev, /proc or /sys, and so is used without redirection.

        In /dev/shm, only entries that are missing or newer than the sandbox count.
        """
        if (name + "/").startswith(self._own) or self._own.startswith(name + "/"):
            return False
        if name.startswith("/dev/shm/"):
            try:
                return real.lstat("/".join(name.split("/")[:4])).st_ctime >= self._began
            except OSError:
                return True
        return name.startswith(("/proc/", "/sys/", "/dev/")) and name != "/dev/shm"

    def is_untouched(self, folder: str) -> bool:
        """Say whether a folder is unchanged and has no symlinks, so reads need no redirection."""
        with contextlib.suppress(OSError):
            place = self.locate(folder)[1]
            if self.is_users(place) and os.path.samestat(real.stat(place), real.stat(folder)):
                if place not in self._has_links:
                    with real.scandir(place) as entries:
                        first = itertools.islice(entries, _ENTRIES_SEARCHED_FOR_LINKS)
                        self._has_links[place] = any(entry.is_symlink() for entry in first)
                return not self._has_links[place]
        return False

    def _note_change(self) -> None:
        """Tell the job's processes that a folder or link changed, so they resolve paths again."""
        self.changes[0] = int.from_bytes(real.urandom(8), "little")

    @contextlib.contextmanager
    def _changing(self, folder: str) -> Iterator[None]:
        """Lock the sandbox's tree of copies, and make `folder` writable, within a `with` block."""
        with contextlib.ExitStack() as undo:
            lock = real.open(self._changes_path, os.O_RDONLY)
            undo.callback(real.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
            undo.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a fork may hold the descriptor too
            mode = real.stat(folder).st_mode
            real.chmod(folder, mode | 0o700)
            undo.callback(real.chmod, folder, mode)
            yield


def mode_at(place: str) -> int:
    """Return a path's `st_mode` without following symlinks, or 0 if the path is missing."""
    try:
        return real.lstat(place).st_mode
    except OSError:
        return 0


def _is_beyond_us(folder: str) -> bool:
    """Say whether a real folder exists, but this process lacks read or write permission on it."""
    return stat.S_ISDIR(mode_at(folder)) and not real.access(folder, os.R_OK | os.W_OK)


def _beside(place: str) -> str:
    """Return a random temporary path in the same folder as the path `place`."""
    return "{}/.slowbook-{}".format(os.path.dirname(place), real.urandom(6).hex())


def _fill(copy: str, folder: str) -> None:
    """Create the folder `copy`, with a placeholder symlink to each entry of the real `folder`."""
    real.mkdir(copy)
    for entry in real.scandir(folder) if real.access(folder, os.R_OK) else ():
        with contextlib.suppress(FileNotFoundError, PermissionError):
            target = real.readlink(entry.path) if entry.is_symlink() else PLACEHOLDER + entry.path
            real.symlink(target, copy + "/" + entry.name)
    _copy_status(folder, copy)


def _copy_file(place: str, shadow_path: str, keep: bool) -> None:
    """Copy a real file into the sandbox, replacing the symlink that stood in for it.

    With `keep=False`, the copy is empty.
    """
    if not stat.S_ISREG(mode_at(place)):
        raise OSError(errno.EPERM, "slowbook protects this special file")
    if keep and real.stat(place).st_size > LARGEST_COPY_BYTES:
        raise OSError(errno.EACCES, TOO_LARGE)
    aside = _beside(shadow_path)
    with contextlib.ExitStack() as stack:
        target = real.open(aside, os.O_WRONLY | os.O_CREAT, 0o600)
        stack.callback(real.close, target)
        if keep:
            source = real.open(place, os.O_RDONLY)
            stack.callback(real.close, source)
            while real.sendfile(target, source, None, LARGEST_COPY_BYTES):
                pass
    _copy_status(place, aside)
    real.rename(aside, shadow_path)


def _copy_status(place: str, copy: str) -> None:
    """Give a copy the original's times, and the permissions this process has on the original."""
    status = real.stat(place)
    mode = stat.S_IMODE(status.st_mode)
    if status.st_uid != real.geteuid() and real.geteuid():  # the copy is ours, and the real is not
        mode = mode | 0o600 if real.access(place, os.W_OK) else mode & ~0o200
    real.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
    real.chmod(copy, mode)


def _swap(new: str, old: str) -> None:
    """Swap two paths, atomically if Linux allows it, since another thread may be reading them."""
    try:
        kernel.exchange(new, old)
    except OSError:
        aside = _beside(old)
        for source, target in ((old, aside), (new, old), (aside, new)):
            with contextlib.suppress(FileNotFoundError):
                real.rename(source, target)
