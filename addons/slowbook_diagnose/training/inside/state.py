"""Summarize the state of every object that a dataset can reach, to detect and name changes."""

import collections
import contextlib
import dis
import functools
import io
import itertools
import operator
import os
import random
import re
import stat
import sys
import types
import zlib
from collections.abc import Iterator
from typing import Any

from slowbook.worker import stacks

MOST_PARTS, MOST_CHILDREN, MOST_ITEMS, MOST_BYTES = 20000, 40, 1000000, 64 << 20
FILE, GENERATOR = "file ", "generator "  # prefixes of the state texts of such objects
_PLAIN = (type(None), bool, int, float, str, bytes)
# A library's private attributes are mostly caches. These are a module's content.
_CONTENT = ("_modules", "_parameters", "_buffers")
Children = Iterator[tuple[str, Any]]


def describe(loader: Any) -> dict[str, str]:
    """Summarize the state of a DataLoader's dataset and `collate_fn`, and of the open files.

    Return a short text for each reachable object, keyed by a path such as `dataset.transform`.
    """
    return {**dict(_offsets()), **{path: mark for path, _, mark in _parts(loader)}}


def reachable_names(loader: Any) -> list[str]:
    """Return the Python names by which the user's code can reach a DataLoader or its data.

    Those are the variables and attributes that refer to the loader, or to an object that its
    dataset or `collate_fn` uses.
    """
    parts = [
        (path, value)
        for path, value, _ in _parts(loader)
        if not isinstance(value, types.ModuleType) or _is_users(value)
    ]
    names = {re.split(r"\W+", path.rstrip("]'"))[-1] for path, _ in parts}
    objects = {id(loader), *(id(value) for _, value in parts if not isinstance(value, _PLAIN))}
    for frame in stacks.frames(sys._getframe()):
        if stacks.is_users(frame.f_code):
            variables = {**frame.f_globals, **frame.f_locals}
            names.update(name for name, value in variables.items() if id(value) in objects)
    return sorted(name for name in names if name.isidentifier())


def _parts(loader: Any) -> list[tuple[str, Any, str]]:
    """List the objects reachable from a DataLoader's dataset and `collate_fn`.

    Each entry has the object's attribute path, the object, and a short text for its state.
    """
    parts: list[tuple[str, Any, str]] = []
    visited = set()
    waiting = collections.deque([("dataset", loader.dataset), ("collate_fn", loader.collate_fn)])
    while waiting and len(parts) < MOST_PARTS:
        path, value = waiting.popleft()
        if isinstance(value, _PLAIN):
            parts.append(
                (path, value, repr(value[:200] if isinstance(value, (str, bytes)) else value))
            )
        elif id(value) not in visited and not _is_shared(value):
            visited.add(id(value))
            with contextlib.suppress(Exception):  # any object at all may be met here
                parts.append((path, value, _state_text(value)))
                waiting.extend(_children(path, value))
    return parts


def changes(before: dict[str, str], after: dict[str, str]) -> dict[str, str]:
    """Return the entries whose value changed between two summaries of a dataset's state."""
    return {path: mark for path, mark in after.items() if before.get(path, mark) != mark}


def _offsets() -> Children:
    """Yield the offset of each open file. Forked workers share it, whoever opened the file."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(int(name)).st_mode):
                file = os.path.basename(os.readlink("/proc/self/fd/" + name))
                yield f"{file} (descriptor {name})", FILE + str(os.lseek(int(name), 0, 1))


def _is_shared(value: Any) -> bool:
    """Say whether a value is shared between processes, so that workers see it change."""
    package = type(value).__module__ or ""
    if package == "torch" and hasattr(value, "is_shared"):
        return not value.is_sparse and value.device.type == "cpu" and value.is_shared()
    return package.startswith(("multiprocessing", "logging", "ctypes"))


def _state_text(value: Any) -> str:
    """Return a short text that changes when this value's own state does."""
    package = type(value).__module__ or ""
    if isinstance(value, io.IOBase):
        return (
            FILE + str(value.tell()) if isinstance(value, (io.BufferedIOBase, io.RawIOBase)) else ""
        )
    if isinstance(value, random.Random):
        return GENERATOR + str(hash(value.getstate()))
    if package.startswith(("numpy.random", "torch")) and type(value).__name__ in (
        "Generator",
        "RandomState",
    ):
        state = value.get_state() if hasattr(value, "get_state") else value.bit_generator.state
        return GENERATOR + repr(state.tolist() if hasattr(state, "tolist") else state)
    if package.startswith("torch") and hasattr(value, "data_ptr"):
        return repr((id(value), 0 if value.is_inference() else value._version))
    if package == "numpy":
        is_small = type(value).__name__ != "memmap" and value.nbytes <= MOST_BYTES
        return str(zlib.crc32(value.tobytes()) if is_small else id(value))
    if isinstance(value, (list, tuple, set, dict, collections.deque)):
        items = itertools.islice(value.values() if isinstance(value, dict) else value, MOST_ITEMS)
        return repr((len(value), hash(tuple(map(id, items)))))
    if isinstance(value, itertools.count):
        return repr(value)
    if hasattr(type(value), "cache_info"):
        return str(value.cache_info().currsize)
    if hasattr(type(value), "__next__"):
        return str(operator.length_hint(value))
    return getattr(value, "__qualname__", type(value).__name__)


def _children(path: str, value: Any) -> Children:
    """Yield the objects that `value` refers to, such as items and attributes, with their paths."""
    if isinstance(value, (list, tuple, dict)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in itertools.islice(items, MOST_CHILDREN):
            yield f"{path}[{key!r}]", item
    elif isinstance(value, types.FunctionType):
        yield from _used_by(value)
    elif isinstance(value, types.MethodType):
        yield from ((path, part) for part in (value.__self__, value.__func__))
    elif isinstance(value, functools.partial):
        yield path + ".func", (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, (staticmethod, classmethod, property)):
        yield path, getattr(value, "__func__", None) or value.fget  # type: ignore[union-attr]
    elif isinstance(value, types.GeneratorType) and value.gi_frame:
        yield from (
            (path + "." + n, variable) for n, variable in dict(value.gi_frame.f_locals).items()
        )
    elif not isinstance(value, (type, types.ModuleType)) or _is_users(value):
        is_users = _is_users(value) or _is_users(type(value))
        for name, item in list(getattr(value, "__dict__", {}).items()):
            is_used = name != "__init__" and (callable(item) or not name.startswith("__"))
            if is_used if is_users else name in _CONTENT or not name.startswith("_"):
                yield f"{path}.{name}", item
        kinds = value.__mro__ if isinstance(value, type) else type(value).__mro__
        yield from ((kind.__name__, kind) for kind in kinds if _is_users(kind))


def _is_users(owner: Any) -> bool:
    """Say whether a module or a class is the user's own."""
    if isinstance(owner, types.ModuleType):
        return stacks.is_users_file(vars(owner).get("__file__") or "<built in>")
    if not isinstance(owner, type):
        return False
    functions = [
        member for member in vars(owner).values() if isinstance(member, types.FunctionType)
    ]
    return owner.__module__ == "__main__" or any(stacks.is_users(f.__code__) for f in functions)


def _used_by(function: Any) -> Children:
    """Yield the globals, defaults and closure variables that a user's function uses."""
    if not stacks.is_users(function.__code__):
        return
    codes = [function.__code__]
    for code in codes:  # grows by the lambdas and comprehensions within
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        for instruction in dis.get_instructions(code):
            if (
                instruction.opname.endswith("_GLOBAL")
                and instruction.argval in function.__globals__
            ):
                yield instruction.argval, function.__globals__[instruction.argval]
    yield function.__name__ + ".defaults", function.__defaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        yield name, cell.cell_contents
