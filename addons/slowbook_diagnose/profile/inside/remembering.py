"""Intercept the calls of one of the job's functions, and tell whether two values are the same."""

import contextlib
import functools
import gc
import sys
import types
import zlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from slowbook.worker.fingerprints import fingerprint

MOST_ITEMS = 256
Wrapper = Callable[[Any, Any, Any], Any]  # it gets the function, its arguments and its options
# Replacement code must have as many free variables as the original, so it is given dummy ones.
_STAND_IN = """
def outer({names}):
    def stand_in(*arguments, **options):
        _ = [{names}]
        call = "calling"
        return call(arguments, options)
    return stand_in
"""
_PLAIN = (type(None), bool, int, float, str, bytes, slice, range)


@contextlib.contextmanager
def standing_in(code: Any, wrapper: Wrapper) -> Iterator[None]:
    """During the block, redirect every function that has this code object to `wrapper`.

    The function's code is replaced, so this works under whichever name the function is held.
    """
    functions = _functions_with(code)
    for function in functions:
        function.__code__ = _calling(wrapper, function)
    try:
        yield
    finally:
        for function in functions:
            function.__code__ = code


@functools.cache
def _functions_with(code: Any) -> list[Any]:
    """Return every function object that has this code."""
    holders = (
        referrer for referrer in gc.get_referrers(code) if type(referrer) is types.FunctionType
    )
    return [holder for holder in holders if holder.__code__ is code]


def _calling(wrapper: Wrapper, function: Any) -> Any:
    """Return a code object that passes the function's calls to `wrapper`."""
    code = function.__code__
    original = types.FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    names = [f"free{n}" for n in range(len(code.co_freevars))]
    made: dict[str, Any] = {}
    exec(compile(_STAND_IN.format(names=", ".join(names)), __file__, "exec"), made)
    inner_code = made["outer"](*names).__code__

    def calling(arguments: Any, options: Any) -> Any:
        """Call the wrapper with the original function."""
        return wrapper(original, arguments, options)

    return inner_code.replace(
        co_consts=tuple(calling if c == "calling" else c for c in inner_code.co_consts)
    )


def value_key(value: Any) -> Hashable:
    """Return a hashable key that is equal for equal tensors, arrays and plain values.

    Other objects are keyed by their identity.
    """
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, (list, tuple)) and len(value) <= MOST_ITEMS:
        return tuple(map(value_key, value))
    if hasattr(value, "keys") and hasattr(value, "values") and len(value) <= MOST_ITEMS:
        return value_key(list(value.keys())), value_key(list(value.values()))
    if isinstance(value, sys.modules["torch"].Tensor):
        return tuple(value.shape), repr(fingerprint(value))
    if hasattr(value, "tobytes"):  # an array, or an image
        return zlib.crc32(value.tobytes())
    _objects[id(value)] = value
    return "object", id(value)


_objects: dict[int, Any] = {}  # so that no id is used twice


def forget_keys() -> None:
    """Release the objects that `value_key` kept alive so that their ids stayed unique."""
    _objects.clear()
