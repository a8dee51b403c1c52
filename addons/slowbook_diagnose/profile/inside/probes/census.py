"""Measure the size of everything that the job's variables hold, to see later what has grown."""

import collections
import itertools
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from slowbook.worker import stacks
from slowbook.worker.batches import tensors

DEEPEST, MOST_OBJECTS, MOST_NODES = 4, 20_000, 50_000
_CONTAINERS = (list, dict, set, collections.deque)


class HeldValue(NamedTuple):
    name: str
    path: str  # of the file in which it was found
    unit: str
    size: int
    has_tensors: bool
    first: Any = None  # of a list: if it is another one later, the list was emptied meanwhile


def take(step: Any = None) -> dict[tuple[str, ...], HeldValue]:
    """Return the size of each container, array and autograd graph in the job's variables.

    Each is keyed by its file and the chain of names that leads to it.
    """
    waiting = collections.deque(_roots(step))
    held_values = {}
    sizes: dict[int, tuple[Any, ...] | None] = {}  # by id
    while waiting and len(sizes) < MOST_OBJECTS:
        path, names, value = waiting.popleft()
        # A tensor may have several names, and only one of them leads to the line that grows it.
        if id(value) not in sizes:
            sizes[id(value)] = _size(value)
        elif not hasattr(type(value), "grad_fn"):
            continue
        if size := sizes[id(value)]:
            held_values[names] = HeldValue(
                "".join(names[-2:]) if names[-1] == "[-1]" else names[-1], path, *size
            )
        if len(names) <= DEEPEST:
            waiting += [
                (owner or path, (*names, name), inner) for owner, name, inner in _parts(value)
            ]
    return held_values


def name_of(wanted: Any) -> str:
    """Return an expression for an object in the user's code, such as agent.policy.optimizer."""
    waiting = collections.deque((names[1], value) for _, names, value in _roots(None))
    for _ in range(MOST_OBJECTS):
        if not waiting:
            break
        name, value = waiting.popleft()
        if value is wanted:
            return name
        if name.count(".") < 2 and not isinstance(value, (type, type(sys))):
            parts = getattr(value, "__dict__", {})
            parts = {**parts, **parts.get("_modules", {})}
            waiting += [(f"{name}.{n}", part) for n, part in parts.items() if n[:1] != "_"]
    return ""


def private_bytes() -> int:
    """Return the memory in use, without mapped files, which the system can take back."""
    try:
        with open("/proc/self/statm") as file:
            resident, shared = map(int, file.read().split()[1:3])
    except OSError:
        return 0
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def _roots(step: Any) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    """Yield the local and global variables of the user's running functions.

    The variables of `step`, the function that a user's `build()` returned, are included.
    """
    spaces = []
    for frame in stacks.frames(sys._getframe()):
        if stacks.is_users(frame.f_code):
            spaces += [(frame.f_code, frame.f_locals), (frame.f_code, frame.f_globals)]
    if hasattr(step, "__code__"):  # the step from a `build()`, which is not running now
        cells = zip(step.__code__.co_freevars, step.__closure__ or ())
        closure = {name: cell.cell_contents for name, cell in cells if "empty" not in repr(cell)}
        spaces += [(step.__code__, closure), (step.__code__, step.__globals__)]
    for code, space in spaces:
        for name, value in list(space.items()):
            if not name.startswith("__"):
                yield code.co_filename, (code.co_filename, name), value


def _parts(value: Any) -> list[tuple[str, str, Any]]:
    """Return the items or attributes of an object that may grow, each with its file and name."""
    if isinstance(value, (list, tuple)):
        return [("", "[-1]", last) for last in value[-1:] if hasattr(type(last), "grad_fn")]
    if isinstance(value, dict):
        return [
            ("", key, v) for key, v in itertools.islice(value.items(), 50) if isinstance(key, str)
        ]
    methods = (getattr(member, "__code__", None) for member in vars(type(value)).values())
    users_method = next((code for code in methods if code and stacks.is_users(code)), None)
    if users_method is None and not isinstance(value, sys.modules["torch"].nn.Module):
        return []
    parts = {**getattr(value, "__dict__", {}), **getattr(value, "__dict__", {}).get("_modules", {})}
    return [
        (users_method.co_filename if users_method else "", n, v)
        for n, v in parts.items()
        if "hooks" not in n
    ]


def _size(value: Any) -> tuple[Any, ...] | None:
    """Return a value's unit, its size and whether it holds tensors, or None if it has no size."""
    torch = sys.modules["torch"]
    if isinstance(value, _CONTAINERS) and getattr(value, "maxlen", None) is None:
        items = value.values() if isinstance(value, dict) else value
        last = None if isinstance(items, set) else next(reversed(items), None)
        first = value[0] if value and isinstance(value, list) else None
        return "items", len(value), any(True for _ in tensors(last)), first
    if isinstance(value, torch.Tensor):
        if value.grad_fn is not None:
            return "nodes in its autograd graph", _nodes(value.grad_fn), True
        return "values", value.numel(), True
    if type(value).__name__ in ("ndarray", "DataFrame"):
        return "values", int(value.size), True
    return ("characters", len(value), False) if isinstance(value, str) else None


def _nodes(first: Any) -> int:
    """Count the nodes of an autograd graph, up to a limit."""
    seen: set[Any] = set()
    waiting = [first]
    while waiting and len(seen) < MOST_NODES:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return len(seen)
