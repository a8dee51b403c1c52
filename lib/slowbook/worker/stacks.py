"""Read the call stack, and tell the user's code from libraries."""

import os
import re
import sys
from typing import Any, Iterable, Iterator, Optional, Set

from slowbook.records.location import Location
from slowbook.worker import packages

OURS = tuple(folder + os.sep for folder in packages.FOLDERS.values())
OUR_FOLDER = re.compile("|".join(map(re.escape, OURS)))
STANDARD = os.path.dirname(os.path.abspath(os.__file__))
_claimed: Set[str] = set()


def frames(frame: Any) -> Iterator[Any]:
    """Yield this frame and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_users(code: Any) -> bool:
    """Say whether a code object is the user's, and not a library's."""
    return is_users_file(code.co_filename)


def is_users_file(path: str) -> bool:
    """Say whether a file is the user's, and not a library's or slowbook's."""
    in_library = path.startswith((*OURS, STANDARD, "<")) or "-packages" + os.sep in path
    return not in_library or path.startswith(tuple(_claimed))


def claim(paths: Iterable[str]) -> None:
    """Treat the code in these files or folders as the user's, even if installed as a library."""
    _claimed.update(os.path.join(path, "") if os.path.isdir(path) else path for path in paths)


def location(code: Any, line: int) -> Location:
    """Return the location of a line in a code object."""
    return Location(code.co_filename, line, code.co_name, not is_users(code))


def caller() -> Optional[Location]:
    """Return the innermost line of the user's own code on the call stack, or None."""
    users = (frame for frame in frames(sys._getframe(1)) if is_users(frame.f_code))
    return next((location(frame.f_code, frame.f_lineno) for frame in users), None)


def modules() -> Iterator[str]:
    """Yield the module name of each frame on the call stack, innermost first."""
    return (frame.f_globals.get("__name__") or "" for frame in frames(sys._getframe(1)))
