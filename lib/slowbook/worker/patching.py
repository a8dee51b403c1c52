"""Wrap a library's functions, now or when the job comes to import it."""

import contextlib
import functools
import sys
from typing import Any, Callable, Dict, Iterator, List, Sequence, Set, Union

missing: Set[str] = set()
_waiting: Dict[str, List[Callable[[], None]]] = {}
_wrappers: Dict[str, List[Callable[..., Any]]] = {}
_executed: Set[str] = set()


def wrap(names: Union[str, Sequence[str]], wrapper: Callable[..., Any]) -> None:
    """Wrap functions, now or when their module is imported.

    A name is "module:function" or "module:Class.method". `wrapper` is called with the original
    function, and then with its arguments.
    """
    for name in [names] if isinstance(names, str) else names:
        _wrappers.setdefault(name, []).append(wrapper)
        _wrap(name, wrapper)


def announce(name: str, made: Any) -> None:
    """Run the wrappers registered for the constructor `name` on the existing object `made`.

    This is for an object that was created without calling its constructor, such as by unpickling.
    """
    for wrapper in _wrappers.get(name, ()):
        wrapper(lambda *_: None, made)


def _wrap(name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap one function as soon as its module has been imported."""
    module_name, _, attributes = name.partition(":")
    *classes, function = attributes.split(".")

    def apply() -> None:
        """Replace the function with its wrapped form, unless it is missing or already wrapped."""
        owner: Any = sys.modules[module_name]
        for kind in classes:
            owner = getattr(owner, kind, None)
        original = owner and getattr(owner, function, None)
        if original is None:  # another release may lack it
            missing.add(name)
            return
        # The function may have been imported, already wrapped, from another module.
        if getattr(original, "_slowbook_wrapper", None) == wrapper:
            return

        with contextlib.suppress(TypeError):  # a native class may not be changed
            setattr(owner, function, wrapped(original, wrapper))

    after_import(module_name, apply)


def wrapped(original: Any, wrapper: Callable[..., Any]) -> Any:
    """Return a function that looks like `original`, and calls `wrapper(original, ...)`."""

    @functools.wraps(original, updated=())
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    vars(wrapped)["_slowbook_wrapper"] = wrapper
    return wrapped


def after_import(module_name: str, action: Callable[[], None]) -> None:
    """Call `action` as soon as the job has imported a module, which may be now."""
    spec = getattr(sys.modules.get(module_name), "__spec__", None)
    is_half_done = getattr(spec, "_initializing", False) and module_name not in _executed
    if module_name in sys.modules and not is_half_done:
        action()
        return
    if _ImportWatcher not in sys.meta_path:
        sys.meta_path.insert(0, _ImportWatcher)
    if is_half_done:  # as when a library is the first to import torch
        _watch_its_end(spec)
    _waiting.setdefault(module_name, []).append(action)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the length of the block, and then restore it."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _run_waiting_actions(module_name: str) -> None:
    """Call the functions that `after_import` registered for a module."""
    _executed.add(module_name)
    for action in _waiting.pop(module_name, []):
        action()


def _watch_its_end(spec: Any) -> None:
    """Arrange to call a module's `after_import` callbacks when its import in progress ends.

    Such an import has no hook, but Python sets an attribute on the module's spec at its end.
    """
    kind = type(spec)

    def noting(_: Any, name: str, value: Any) -> None:
        """Set a module spec's attribute. If that marks the import's end, run its callbacks."""
        object.__setattr__(spec, name, value)
        if name == "_initializing" and not value:
            object.__setattr__(spec, "__class__", kind)
            if spec.name in sys.modules:  # or else it failed
                _run_waiting_actions(spec.name)

    if spec.name not in _waiting:
        spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": noting})


class _ImportWatcher:
    """An import finder that calls a module's `after_import` callbacks once its code has run."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        """Find a module in the usual way, and make its import run its `after_import` callbacks."""
        if name not in _waiting:
            return None
        others = [f for f in sys.meta_path if f is not _ImportWatcher and hasattr(f, "find_spec")]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def execute_and_wrap(module: Any) -> None:
                """Execute a module, and then call the functions that `after_import` registered."""
                execute(module)
                _run_waiting_actions(module.__name__)

            spec.loader.exec_module = execute_and_wrap
        return spec
