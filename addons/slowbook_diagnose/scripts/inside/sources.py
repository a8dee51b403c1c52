"""Have Python run patched versions of the job's source files, without changing them on disk."""

import importlib.util
import io
import json
import linecache
import os
from typing import Any

from slowbook.worker import patching
from slowbook.worker.process import scratch
from slowbook_sandbox.inside import call_in_new_pythons

VARIABLE = "SLOWBOOK_SOURCES"
_texts: dict[str, str] = {}


def replace(texts: dict[str, str]) -> None:
    """Make Python load patched source for some files, in this process and in spawned workers.

    `texts` maps each file's real path to its patched bytes, decoded as Latin-1.
    """
    _install(texts)
    path = os.path.join(scratch.folder(), "sources.json")
    with open(path, "w") as file:
        json.dump(texts, file)
    os.environ[VARIABLE] = path
    call_in_new_pythons(inherit)


def inherit() -> None:
    """Make a Python process that the job has started load the same patched source files."""
    if os.path.isfile(os.environ.get(VARIABLE, "")):
        with open(os.environ[VARIABLE]) as file:
            _install(json.load(file))


def of_a_cell(path: str, unchanged: str) -> str:
    """Return a notebook cell's patched source, or `unchanged` if the cell has no patch."""
    text = _texts.get(os.path.realpath(path))
    return unchanged if text is None else text.encode("latin-1").decode()


def _install(texts: dict[str, str]) -> None:
    """Wrap Python's source loaders, so that they read `texts` in place of the files on disk."""
    _texts.update(texts)
    patching.wrap("io:open_code", _opening)
    patching.wrap("importlib.machinery:SourceFileLoader.get_data", _reading)
    patching.wrap("importlib.machinery:SourceFileLoader.get_code", _compiling)


def _text(path: Any) -> bytes | None:
    """Return a file's patched source, and put it in `linecache`. Return None if it has no patch."""
    text = _texts.get(os.path.realpath(path))
    if text is None:
        return None
    source = text.encode("latin-1")
    lines = importlib.util.decode_source(source).splitlines(True)
    linecache.cache[path] = len(source), None, lines, path  # for tracebacks and TorchScript
    return source


def _opening(open_code: Any, path: Any) -> Any:
    """Open a script for `runpy`, giving its patched source if there is one."""
    source = _text(path)
    return open_code(path) if source is None else io.BytesIO(source)


def _reading(get_data: Any, loader: Any, path: Any) -> bytes:
    """Return a module file's patched source if there is one, and otherwise its bytes on disk."""
    return _text(path) or get_data(loader, path)


def _compiling(get_code: Any, loader: Any, name: str) -> Any:
    """Return a module's code object, compiled from its patched source if there is one."""
    source = _text(loader.path)  # cached bytecode would be the original's
    return loader.source_to_code(source, loader.path) if source else get_code(loader, name)
