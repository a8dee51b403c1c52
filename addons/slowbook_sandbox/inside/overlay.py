"""A copy-on-write overlay of the whole file system, which becomes this process's root."""

import contextlib
import os
import shutil
import stat
import tempfile
from typing import Dict, Iterable, List, Optional

from slowbook.worker.process import mps, scratch, shared_memory
from slowbook.worker.process.shared_memory import FOLDER as SHARED_MEMORY
from slowbook_sandbox.inside import kernel, landlock

_KERNELS_OWN = ("/proc", "/sys", "/dev")
# For root, for a user, and for root before Linux 5.10. "volatile" spares a flush of the disk.
_OVERLAY_OPTIONS = ["redirect_dir=on,metacopy=on,volatile", "userxattr,volatile", "redirect_dir=on"]
_LARGEST_COPY_BYTES = 1 << 20


class Overlay:
    @classmethod
    def enter(cls, places: List[str]) -> Optional["Overlay"]:
        """Move this process into a copy-on-write overlay of the file system, and return it.

        Return None if that fails, or if `places`, the paths where the job is likely to write, would
        not work normally in an overlay.
        """
        start = os.getcwd()
        try:
            # What is mounted on demand would be missing from an earlier overlay, and so would
            # the shared memory of an MPS server, which starts with its first client.
            if (_has_automounts() or mps.pipe_folder()) and landlock.is_available():
                return None
            try:
                kernel.take_own_mounts()
                as_user = False
            except OSError:
                # In a user namespace, an overlay cannot copy files of another owner or group.
                if any(map(_is_shared_with_a_group, places)) and landlock.is_available():
                    return None
                kernel.take_own_mounts_as_user()
                as_user = True
            kernel.mount(None, "/", kernel.RECURSIVE | kernel.PRIVATE)  # keep later mounts private
            overlay = cls(places, as_user)
            overlay._move_in()
            return overlay
        except OSError:
            os.chdir(start)
            return None

    def __init__(self, places: List[str], as_user: bool) -> None:
        self._places, self._as_user = places, as_user
        self._mounts = kernel.mount_table()
        self._options = _OVERLAY_OPTIONS[1:2] if as_user else _OVERLAY_OPTIONS
        self._folder = tempfile.mkdtemp(dir=scratch.folder())
        # An overlay's changes cannot be kept on another overlay, or on NFS, as TMPDIR may be.
        file_system = self._mounts.get(_deepest(self._mounts, self._folder), "")
        is_unfit = file_system.startswith(("overlay", "nfs", "lustre", "gpfs", "fuse"))
        self._needs_memory = is_unfit and not landlock.is_available()
        self._top = self._new_folder("root")
        self._uppers: Dict[str, str] = {}  # where the changes below each overlaid folder go

    def _move_in(self) -> None:
        """Mount a copy-on-write view of the file system under a new root, and chroot into it."""
        try:
            kernel.mount(self._top, self._top, kernel.BIND)
            kernel.mount(None, self._top, kernel.UNBINDABLE)
            self._show("/")
            # Through an overlay, a socket refuses connections, and writing a file copies it.
            for path in _sockets() + mps.own_files() + shared_memory.files_of_cuda():
                with contextlib.suppress(OSError):
                    kernel.mount(path, self._top + path, kernel.BIND)
            shared = scratch.command_folder()
            kernel.mount(shared, self._top + shared, kernel.BIND)
            os.chroot(self._top)
        except OSError:
            self._discard()
            raise
        finally:
            if self._as_user:
                kernel.drop_capabilities()

    def changes_in(self, folder: str) -> str:
        """Return the folder in the overlay's upper layer that holds what was written to `folder`.

        Return an empty string if no overlay covers `folder`.
        """
        overlaid = _deepest(self._uppers, folder)
        return overlaid and os.path.join(self._uppers[overlaid], os.path.relpath(folder, overlaid))

    def _show(self, path: str) -> None:
        """Mount a path and the mounts below it in the sandbox's root, as overlays if possible."""
        target, below = self._top + path, self._mounts_below(path)
        if path in _KERNELS_OWN:
            kernel.mount(path, target, kernel.BIND | kernel.RECURSIVE)
            below = [SHARED_MEMORY] if path == "/dev" and os.path.isdir(SHARED_MEMORY) else []
        elif not os.path.isdir(path):
            self._show_file(path)
        elif os.statvfs(path).f_flag & os.ST_RDONLY:
            kernel.mount(path, target, kernel.BIND | kernel.RECURSIVE)
        elif not self._overlay(path):
            if below:  # a user may not overlay a folder that has mounts within it
                return self._show_each_entry(path)
            if any(_holds(path, place) for place in self._places):
                raise OSError("cannot overlay " + path)
            kernel.bind_read_only(path, target)
        for mounted in filter(os.path.exists, below):
            self._show(mounted)

    def _show_file(self, path: str) -> None:
        """Bind-mount one file into the sandbox's root. A regular file is mounted read-only."""
        if os.path.isfile(path):
            kernel.bind_read_only(path, self._top + path)
        elif os.path.exists(path):
            kernel.mount(path, self._top + path, kernel.BIND)

    def _show_each_entry(self, path: str) -> None:
        """Rebuild a folder that cannot be overlaid in the sandbox's root, one entry at a time.

        Small writable files are copied, and other files and subfolders are mounted.
        """
        copy = self._new_folder("entries")
        kernel.mount(copy, self._top + path, kernel.BIND)
        for entry in os.scandir(path):
            copied = os.path.join(copy, entry.name)
            if entry.is_symlink():
                os.symlink(os.readlink(entry.path), copied)
            elif os.path.isdir(entry.path):
                os.mkdir(copied)
                if os.access(entry.path, os.X_OK):
                    self._show(entry.path)
            elif _is_small_and_writable(entry.path):
                shutil.copy2(entry.path, copied)
            else:
                open(copied, "w").close()
                self._show_file(entry.path)
        self._uppers[path] = copy
        _copy_rights(path, copy)

    def _overlay(self, path: str) -> bool:
        """Mount an overlay of a folder in the sandbox's root. Return whether that worked."""
        if self._as_user and self._mounts_below(path):
            return False
        layers = self._new_folder("layers")
        if path == SHARED_MEMORY:  # which must stay in memory, and be no larger than it is
            size = "size={}".format(shutil.disk_usage(path).total)
            kernel.mount("tmpfs", layers, 0, "tmpfs", size)
        elif self._needs_memory:
            kernel.mount("tmpfs", layers, 0, "tmpfs")
        upper, work = os.path.join(layers, "upper"), os.path.join(layers, "work")
        for folder in (upper, work):
            os.mkdir(folder)
        if self._as_user:
            self._copy_ancestors(path, upper)
        _copy_rights(path, upper)
        # By descriptor, since a name may have a comma or a colon.
        opened = [os.open(folder, kernel.O_PATH) for folder in (path, upper, work)]
        named = "lowerdir={0}{1},upperdir={0}{2},workdir={0}{3},".format("/proc/self/fd/", *opened)
        try:
            for options in self._options:
                with contextlib.suppress(OSError):
                    kernel.mount("overlay", self._top + path, 0, "overlay", named + options)
                    self._uppers[path] = upper
                    return True
            return False
        finally:
            for descriptor in opened:
                os.close(descriptor)

    def _copy_ancestors(self, path: str, upper: str) -> None:
        """Create, in an overlay's upper layer, the folders above where the job is likely to write.

        The Linux kernel would copy those folders up by itself only for root.
        """
        ancestors = {folder for place in self._places for folder in _ancestors(place)} - {path}
        folders = [folder for folder in ancestors if _holds(path, folder) and os.path.isdir(folder)]
        copies = [(f, os.path.join(upper, os.path.relpath(f, path))) for f in sorted(folders)]
        for _, copy in copies:
            os.mkdir(copy)
        for folder, copy in reversed(copies):
            _copy_rights(folder, copy)

    def _mounts_below(self, path: str) -> List[str]:
        """Return the nearest mount points below a path."""
        below = [mount for mount in self._mounts if _holds(path, mount) and mount != path]
        return [mount for mount in below if not set(_ancestors(mount)[1:]).intersection(below)]

    def _new_folder(self, purpose: str) -> str:
        """Create a folder for the overlay's own use."""
        return tempfile.mkdtemp(prefix=purpose + "-", dir=self._folder)

    def _discard(self) -> None:
        """Unmount and remove an overlay that could not be finished."""
        # Every mount goes first: removing files below one would remove the real ones.
        while True:
            mounts = [mount for mount in kernel.mount_table() if _holds(self._folder, mount)]
            if not mounts:
                return scratch.remove(self._folder)
            kernel.unmount(min(mounts, key=len))


def _holds(folder: str, path: str) -> bool:
    """Say whether `path` is `folder` itself, or is anywhere below it."""
    return (path + "/").startswith(folder.rstrip("/") + "/")


def _deepest(folders: Iterable[str], path: str) -> str:
    """Return the deepest of the folders that contains `path`, or an empty string."""
    return max((folder for folder in folders if _holds(folder, path)), key=len, default="")


def _ancestors(path: str) -> List[str]:
    """Return the path itself, and then each folder above it."""
    return [path] + ([] if path == "/" else _ancestors(os.path.dirname(path)))


def _copy_rights(real: str, copy: str) -> None:
    """Give a copy the original's owner, permissions and times, as far as this process may."""
    status = os.stat(real)
    mode = stat.S_IMODE(status.st_mode)
    try:
        os.chown(copy, status.st_uid, status.st_gid)
    except OSError:  # it stays ours, so the owner's rights must be those that we really have
        mode = mode & ~0o700 | (0o700 if os.access(real, os.W_OK) else 0o500)
    os.chmod(copy, mode)
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


def _is_small_and_writable(path: str) -> bool:
    """Say whether a path is a writable file that is small enough to copy."""
    writable = os.path.isfile(path) and os.access(path, os.R_OK | os.W_OK)
    return writable and os.path.getsize(path) <= _LARGEST_COPY_BYTES


def _is_shared_with_a_group(place: str) -> bool:
    """Say whether a path's nearest folder is writable, but is owned by another user or group.

    A folder with the sticky bit, such as /tmp, does not count.
    """
    folder = next(filter(os.path.isdir, _ancestors(place)))
    status = os.stat(folder)
    foreign = (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())
    return foreign and os.access(folder, os.W_OK) and not status.st_mode & stat.S_ISVTX


def _has_automounts() -> bool:
    """Say whether any ordinary folder is mounted on demand."""
    automounts = [path for path, kind in kernel.mount_table().items() if kind == "autofs"]
    return any(not path.startswith(("/proc/", "/boot", "/efi")) for path in automounts)


def _sockets() -> List[str]:
    """Return the paths of the machine's Unix sockets."""
    with contextlib.suppress(OSError), open("/proc/net/unix", errors="surrogateescape") as file:
        named = {"/" + line.rstrip("\n").partition(" /")[2] for line in file}
        paths = map(os.path.realpath, filter(os.path.exists, named))
        return [path for path in paths if stat.S_ISSOCK(os.stat(path).st_mode)]
    return []
