"""Keep a script from changing the user's folders, while it believes that it does.

What Python and the usual savers write there goes to a scratch folder, and is read back from it.
Behind that, an audit hook refuses what got past, and a read-only mount refuses all else.
"""

import builtins
import contextlib
import errno
import functools
import importlib
import io
import multiprocessing
import os
import pathlib
import shutil
import sys
import tempfile
from typing import Any, Callable, List

from . import mounts, scratch
from .shadow import Shadow

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHANGES = ("os.remove", "os.rename", "os.rmdir", "os.truncate", "os.link", "shutil.rmtree")


def install(folders: List[str], timed: Callable[[Callable[[], Any]], Any]) -> bool:
    """Protect the folders for the rest of this process. Return whether they are read-only too."""
    own = scratch.folder()
    shadow = Shadow(folders, own)
    # We end the script abruptly, so its sockets must be where they will be removed.
    multiprocessing.current_process()._config["tempdir"] = own  # type: ignore[attr-defined]
    if shadow.covered(os.path.join(tempfile.gettempdir(), "file")):
        os.environ["TMPDIR"] = tempfile.tempdir = own
    read_only = mounts.make_read_only(folders, but=own)
    _redirect_files(shadow)
    _redirect_savers(shadow, timed)

    def audit(event: str, arguments: Any) -> None:
        if event in _CHANGES or (event == "open" and arguments[2] & _WRITING):
            relative = event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1)
            paths = arguments[: 2 if event in ("os.rename", "os.link") else 1]
            if not relative and any(shadow.covered(path, writing=True) for path in paths):
                raise PermissionError(errno.EACCES, "slowbook protects this folder", paths[0])

    getattr(sys, "addaudithook", lambda hook: None)(audit)
    return read_only


def _replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the original first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replaced(*arguments: Any, **options: Any) -> Any:
        if any(options.get(key) is not None for key in ("dir_fd", "src_dir_fd")):
            return original(*arguments, **options)
        return replacement(original, *arguments, **options)

    setattr(owner, name, replaced)
    # Before Python 3.11, pathlib keeps its own references.
    accessor: Any = getattr(pathlib, "_NormalAccessor", object)
    if vars(accessor).get(name) is original:
        setattr(accessor, name, staticmethod(replaced))


def _redirect_files(shadow: Shadow) -> None:
    def opening(original: Any, file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
        if options.get("opener"):  # which will come to os.open
            return original(file, mode, *rest, **options)
        if set(mode) & set("wax+"):
            path = shadow.to_write(file, keep="w" not in mode, new="x" in mode, append="a" in mode)
        else:
            path = shadow.to_read(file)
        return original(path, mode, *rest, **options)

    def opening_raw(original: Any, path: Any, flags: int, *rest: Any, **options: Any) -> Any:
        if not flags & _WRITING:
            return original(shadow.to_read(path), flags, *rest, **options)
        how = (not flags & os.O_TRUNC, bool(flags & os.O_EXCL), bool(flags & os.O_APPEND))
        return original(shadow.to_write(path, *how), flags, *rest, **options)

    def reading(original: Any, path: Any, *rest: Any, **options: Any) -> Any:
        return original(shadow.to_read(path), *rest, **options)

    def touching(original: Any, path: Any, *rest: Any, **options: Any) -> Any:
        if not shadow.is_users(path):
            reading(original, path, *rest, **options)

    def making(original: Any, path: Any, *rest: Any, **options: Any) -> Any:
        return original(shadow.to_write(path, new=True), *rest, **options)

    def linking(original: Any, src: Any, dst: Any, *rest: Any, **options: Any) -> Any:
        src = shadow.copy_of(src) if os.path.isabs(src) else src  # never a way back in
        return original(src, shadow.to_write(dst, new=True), *rest, **options)

    def accessing(original: Any, path: Any, mode: int, **options: Any) -> bool:
        mode &= ~os.W_OK if shadow.covered(path) else mode
        return original(shadow.to_read(path), mode, **options)

    for owner, names, replacement in (
        (builtins, ["open"], opening),
        (io, ["open"], opening),
        (os, ["open"], opening_raw),
        (os, ["stat", "lstat", "readlink", "chdir"], reading),
        (os, ["chmod", "utime"], touching),
        (os, ["mkdir"], making),
        (os, ["symlink"], linking),
        (os, ["access"], accessing),
        (os, ["remove", "unlink", "rmdir"], shadow.remove),
        (shutil, ["rmtree"], shadow.remove),
        (os, ["rename", "replace"], shadow.rename),
        (os, ["listdir", "scandir"], shadow.listing),
    ):
        for name in names:
            _replace(owner, name, replacement)


def _redirect_savers(shadow: Shadow, timed: Callable[[Callable[[], Any]], Any]) -> None:
    """These open their files in C++ or Rust. The path is the second argument of each."""
    import torch

    def saving(original: Any, *arguments: Any, **options: Any) -> Any:
        given = list(arguments)
        given[1:2] = map(shadow.to_write, given[1:2])
        for name in {"f", "filename", "path"} & set(options):
            options[name] = shadow.to_write(options[name])
        return timed(lambda: original(*given, **options))

    modules = torch.jit.ScriptModule, torch.jit.RecursiveScriptModule
    for owner in (torch, torch.serialization, torch.jit, *modules):
        _replace(owner, "save", saving)
    # These two only if the job's own environment has them.
    with contextlib.suppress(ImportError, TypeError):
        _replace(importlib.import_module("tokenizers").Tokenizer, "save", saving)
    with contextlib.suppress(ImportError):
        importlib.import_module("safetensors")

        for name in ("safetensors", "safetensors.torch", "safetensors.numpy"):
            if hasattr(sys.modules.get(name), "serialize_file"):
                _replace(sys.modules[name], "serialize_file", saving)

    def mapping(original: Any, kind: Any, filename: Any, *rest: Any, **options: Any) -> Any:
        # NumPy maps for writing by default. Copy on write, so that a dataset is not copied.
        given = dict(zip(("dtype", "mode", "offset", "shape", "order"), rest), **options)
        if given.get("mode", "r+") == "r+" and shadow.is_users(filename):
            given["mode"] = "c"
        return original(kind, filename, **given)

    if "numpy" in sys.modules:
        _replace(sys.modules["numpy"].memmap, "__new__", mapping)
