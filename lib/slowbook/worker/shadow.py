"""The user's folders as a script sees them: their files, under what it has written or removed."""

import errno
import os
import shutil
import stat
from os import lstat as real_lstat
from os import stat as real_stat
from typing import Any, Iterator, List, Optional, Set

LARGEST_COPY_BYTES = 16 << 20


class Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator[Any]) -> None:
        self._entries = entries

    def __iter__(self) -> "Entries":
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *error: Any) -> None:
        pass

    __enter__, __exit__ = __iter__, close


class Shadow:
    def __init__(self, folders: List[str], scratch: str) -> None:
        spellings = {
            spell(folder) for folder in folders for spell in (os.path.abspath, os.path.realpath)
        }
        self._folders = tuple(os.path.join(folder, "") for folder in spellings)
        self._free = (scratch + os.sep, "/dev/", "/proc/", "/sys/")
        self._root = os.path.join(scratch, "files")
        self._removed: Set[str] = set()

    def covered(self, path: Any, writing: bool = False) -> Optional[str]:
        """Return the absolute path, if it is in a protected folder."""
        if not isinstance(path, (str, bytes, os.PathLike)):
            return None
        full = os.path.abspath(os.fsdecode(path))
        if (full + os.sep).startswith(self._free):
            return None
        if (full + os.sep).startswith(self._folders):
            return full
        # Following links costs too much for every read of a dataset.
        return self.covered(os.path.realpath(full)) if writing else None

    def copy_of(self, path: Any) -> Any:
        full = self.covered(path)
        return self._root + full if full else path

    def is_users(self, path: Any) -> bool:
        return bool(self.covered(path)) and self.to_read(path) is path and _mode(path) != 0

    def to_read(self, path: Any) -> Any:
        full = self.covered(path)
        if not full:
            return path
        copied = _mode(self._root + full)
        both_folders = stat.S_ISDIR(copied) and _is_folder(full)
        return (
            self._root + full if self._is_removed(full) or (copied and not both_folders) else path
        )

    def to_write(
        self, path: Any, keep: bool = False, new: bool = False, append: bool = False
    ) -> Any:
        full = self.covered(path, writing=True)
        if not full:
            return path
        copy, exists = self._root + full, self.is_users(full)
        if exists and new:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        if _is_folder(self.to_read(os.path.dirname(full))):
            os.makedirs(
                copy if exists and _is_folder(full) else os.path.dirname(copy), exist_ok=True
            )
        if exists and keep and not _is_folder(full):
            if real_stat(full).st_size <= LARGEST_COPY_BYTES:
                with open(full, "rb") as source, open(copy, "wb") as target:
                    shutil.copyfileobj(source, target)
            elif not append:
                text = "slowbook protects this file, which is too large to copy. Open it to read"
                raise PermissionError(errno.EACCES, text, path)
        return copy

    def remove(self, original: Any, path: Any, *rest: Any, **options: Any) -> None:
        full = self.covered(path, writing=True)
        if not full:
            return original(path, *rest, **options)
        users = self.is_users(full)
        if users and original.__name__ == "rmdir" and os.listdir(full):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        if _mode(self._root + full) or not users:
            original(self._root + full, *rest, **options)
        self._removed.add(full)

    def rename(self, original: Any, src: Any, dst: Any, **options: Any) -> None:
        full, target = self.covered(src, writing=True), self.to_write(dst)
        if full and self.is_users(full):
            # The user's own stays where it is. Under the new name, the script finds a blank.
            if target is not dst and _is_folder(full):
                os.makedirs(target, exist_ok=True)
            elif target is not dst:
                open(target, "w").close()
            shutil.rmtree(self._root + full, ignore_errors=True)
        else:
            source = self._root + full if full else src
            try:
                original(source, target, **options)
            except OSError as error:
                if error.errno != errno.EXDEV or not (full or target is not dst):
                    raise
                copy = shutil.copytree if _is_folder(source) else shutil.copyfile
                copy(source, target)
        self._removed |= {full} if full else set()

    def listing(self, original: Any, path: Any = ".") -> Any:
        full = self.covered(path)
        if not (full and self.is_users(path) and (self._removed or _mode(self._root + full))):
            return original(self.to_read(path))
        entries = {getattr(entry, "name", entry): entry for entry in original(path)}
        entries = {
            n: e for n, e in entries.items() if self.is_users(os.path.join(full, os.fsdecode(n)))
        }
        for entry in original(self._root + full) if _mode(self._root + full) else ():
            entries.setdefault(getattr(entry, "name", entry), entry)
        return list(entries) if original.__name__ == "listdir" else Entries(iter(entries.values()))

    def _is_removed(self, full: str) -> bool:
        while self._removed and full != os.sep:
            if full in self._removed:
                return True
            full = os.path.dirname(full)
        return False


def _mode(path: Any) -> int:
    try:
        return real_lstat(path).st_mode
    except (OSError, ValueError):
        return 0


def _is_folder(path: Any) -> bool:
    try:
        return stat.S_ISDIR(real_stat(path).st_mode)
    except (OSError, ValueError):
        return False
