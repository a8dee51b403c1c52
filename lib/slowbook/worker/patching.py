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
    """A name is "module:function" or "module:Class.method". `wrapper` gets the original first."""
    for name in [names] if isinstance(names, str) else names:
        _wrappers.setdefault(name, []).append(wrapper)
        _wrap(name, wrapper)


def announce(name: str, made: Any) -> None:
    """Show the wrappers of a constructor an object that was made without it."""
    for wrapper in _wrappers.get(name, ()):
        wrapper(lambda *_: None, made)


def _wrap(name: str, wrapper: Callable[..., Any]) -> None:
    module_name, _, attributes = name.partition(":")
    *classes, function = attributes.split(".")

    def apply() -> None:
        owner: Any = sys.modules[module_name]
        for each in classes:
            owner = getattr(owner, each, None)
        original = owner and getattr(owner, function, None)
        if original is None:  # another release may lack it
            missing.add(name)
            return
        # One module may have taken it from another, already wrapped.
        if getattr(original, "_slowbook_wrapper", None) == wrapper:
            return

        with contextlib.suppress(TypeError):  # a native class may not be changed
            setattr(owner, function, wrapped(original, wrapper))

    after_import(module_name, apply)


def wrapped(original: Any, wrapper: Callable[..., Any]) -> Any:
    @functools.wraps(original, updated=())
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    vars(wrapped)["_slowbook_wrapper"] = wrapper
    return wrapped


def after_import(module_name: str, action: Callable[[], None]) -> None:
    """Act now, or as soon as the job has imported it. To import it ourselves would be too early."""
    spec = getattr(sys.modules.get(module_name), "__spec__", None)
    is_half_done = getattr(spec, "_initializing", False) and module_name not in _executed
    if module_name in sys.modules and not is_half_done:
        action()
        return
    if _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)
    if is_half_done:  # as when a library is the first to import torch
        _watch_its_end(spec)
    _waiting.setdefault(module_name, []).append(action)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _act(module_name: str) -> None:
    _executed.add(module_name)
    for action in _waiting.pop(module_name, []):
        action()


def _watch_its_end(spec: Any) -> None:
    """An import that has begun has no hook, but Python notes its end on the module's spec."""
    kind = type(spec)

    def noting(_: Any, name: str, value: Any) -> None:
        object.__setattr__(spec, name, value)
        if name == "_initializing" and not value:
            object.__setattr__(spec, "__class__", kind)
            if spec.name in sys.modules:  # or else it failed
                _act(spec.name)

    if spec.name not in _waiting:
        spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": noting})


class _Watcher:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _waiting:
            return None
        others = [f for f in sys.meta_path if f is not _Watcher and hasattr(f, "find_spec")]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def execute_and_wrap(module: Any) -> None:
                execute(module)
                _act(module.__name__)

            spec.loader.exec_module = execute_and_wrap
        return spec
