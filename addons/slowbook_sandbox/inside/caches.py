"""Keep what a script downloads or compiles for the rest of the command."""

import contextlib
import getpass
import hashlib
import os
import shutil
import stat
import tempfile
from typing import Dict, List

from slowbook.worker.process import scratch
from slowbook_sandbox.inside.shadow_tree import PLACEHOLDER, mode_at, real

_OTHERS = ("~/.cache", "~/.keras", "~/nltk_data", "~/scikit_learn_data", "~/tensorflow_datasets")
_OTHER_VARIABLES = ("XDG_CACHE_HOME", "TORCH_HOME", "NLTK_DATA", "TIKTOKEN_CACHE_DIR")


def folders() -> List[str]:
    """Return the usual download and compiler cache folders, such as ~/.cache.

    A cache that contains the job's working folder is left out.
    """
    paths = [*_OTHERS, *map(os.getenv, _OTHER_VARIABLES), *_used_natively().values()]
    real_paths = {os.path.realpath(os.path.expanduser(path)) for path in paths if path}
    return sorted(path for path in real_paths if not (os.getcwd() + "/").startswith(path + "/"))


def keep(folder: str, changes: str) -> None:
    """Save the files that the job added to a cache folder, for later launches to reuse.

    `changes` is where the sandbox really put the files that were written to `folder`.
    """
    if not (changes and mode_at(changes)):
        return
    kept, mode = _store() + folder, mode_at(changes)
    with contextlib.suppress(FileExistsError):
        if stat.S_ISDIR(mode):
            os.makedirs(kept, exist_ok=True)
            for name in real.listdir(changes):
                keep(os.path.join(folder, name), os.path.join(changes, name))
        elif stat.S_ISLNK(mode) and not real.readlink(changes).startswith(PLACEHOLDER + "/"):
            real.symlink(real.readlink(changes), kept)
        elif stat.S_ISREG(mode) and not folder.endswith("lock") and _has_its_data(changes):
            try:
                real.link(changes, kept)
            except OSError:
                if not mode_at(kept):
                    shutil.copy2(changes, kept)


def restore() -> None:
    """Make the cache files that earlier launches saved appear at their usual paths, as symlinks.

    An existing file is never hidden.
    """
    for parent, subfolders, files in os.walk(_store()):
        for name in subfolders + files:
            kept = os.path.join(parent, name)
            path = kept[len(_store()) :]
            with contextlib.suppress(FileExistsError, PermissionError):
                if stat.S_ISDIR(mode_at(kept)):
                    os.mkdir(path)
                else:
                    os.symlink(real.readlink(kept) if stat.S_ISLNK(mode_at(kept)) else kept, path)


def relocate() -> None:
    """Point cache environment variables, such as TRITON_CACHE_DIR, at writable copies.

    Native code needs this where there is no overlay, since its writes cannot be redirected.
    """
    variables = {}
    for name, path in _used_natively().items():
        path = os.path.realpath(os.path.expanduser(path))
        if path.startswith(scratch.command_folder() + "/"):
            continue
        digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:8]
        copy = variables[name] = os.path.join(scratch.command_folder(), "cache-" + digest)
        with contextlib.suppress(OSError):  # it is there already, or there is nothing to link
            shutil.copytree(path, copy, symlinks=True, copy_function=_link_or_copy)
        os.makedirs(copy, exist_ok=True)
    os.environ.update(variables)


def _link_or_copy(source: str, copy: str) -> None:
    """Symlink a cached file, or copy it if it is a lock file or empty, since those get written."""
    if source.endswith(".lock") or not os.path.getsize(source):
        shutil.copyfile(source, copy)
    else:
        os.symlink(source, copy)


def _used_natively() -> Dict[str, str]:
    """Return the cache folders that native code uses, keyed by their environment variables."""
    cache = os.getenv("XDG_CACHE_HOME") or "~/.cache"
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = "uid_{}".format(os.getuid())
    usual = {
        "HF_HOME": cache + "/huggingface",
        "TORCH_EXTENSIONS_DIR": cache + "/torch_extensions",
        "TORCHINDUCTOR_CACHE_DIR": os.path.join(tempfile.gettempdir(), "torchinductor_" + user),
        "TRITON_CACHE_DIR": "~/.triton/cache",
        "CUDA_CACHE_PATH": "~/.nv/ComputeCache",
    }
    only_if_set = ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRANSFORMERS_CACHE", "NUMBA_CACHE_DIR")
    return dict(usual, **{n: os.environ[n] for n in (*usual, *only_if_set) if os.getenv(n)})


def _has_its_data(path: str) -> bool:
    """Say whether a file in an overlay's upper layer has contents, and not only metadata.

    An overlay stores a renamed file without its contents.
    """
    with contextlib.suppress(OSError):
        return "trusted.overlay.metacopy" not in real.listxattr(path)
    return True


def _store() -> str:
    """Return the temporary folder where cache files are saved between launches of the job."""
    return os.path.join(scratch.command_folder(), "kept")
