"""Library functions that open their files in C, C++ or Rust, where Python cannot see it."""

import functools
import os
from typing import Any, Tuple

from slowbook.worker import patching
from slowbook_sandbox.inside.shadow_tree import ShadowTree

# The path is the second argument of each.
SAVERS = (
    "torch.serialization:save",
    "torch:save",
    "torch.jit:save",
    "torch.jit:ScriptModule.save",
    "torch.jit:RecursiveScriptModule.save",
    "tokenizers:Tokenizer.save",
    "safetensors:serialize_file",
    "safetensors.torch:serialize_file",
    "safetensors.numpy:serialize_file",
)
_LOADERS = (
    "torch.serialization:load",
    "torch:load",
    "torch.jit:load",
    "safetensors:safe_open",
    "safetensors.torch:safe_open",
    "pyarrow:memory_map",
    "cv2:imread",
)
_REPLACING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_UPDATING = os.O_RDWR | os.O_CREAT
_KEYWORDS = ("f", "filename", "path", "database")


def redirect(shadow: ShadowTree) -> None:
    """Wrap library functions that open files in native code, so they use the sandbox's copies."""
    uses: Tuple[Any, ...] = (
        (SAVERS, 1, _REPLACING),
        (_LOADERS, 0, os.O_RDONLY),
        (["cv2:imwrite"], 0, _REPLACING),
        (["sqlite3.dbapi2:connect", "sqlite3:connect"], 0, _UPDATING),
    )
    for names, position, flags in uses:
        patching.wrap(names, functools.partial(_with_place, shadow, position, flags))


def _with_place(
    shadow: ShadowTree, position: int, flags: int, original: Any, *arguments: Any, **options: Any
) -> Any:
    """Call a function such as `torch.save`, with its path redirected to the sandbox's copy.

    `position` is the index of the path argument, and `flags` say how the function opens the file.
    """

    def place(path: Any) -> Any:
        """Return the path that a native function must open in place of `path`, in the sandbox."""
        if not isinstance(path, (str, os.PathLike)):
            return path
        text = os.fsdecode(path)
        if not text or text == ":memory:" or text.startswith("file:"):  # SQLite's own names
            return path
        try:
            path_to_open = shadow.to_open(text, flags)
        except (FileNotFoundError, NotADirectoryError):  # let the library raise its own error
            path_to_open = ""
        # The library may open it through Python after all, where a moved file's old path is gone.
        name, shadow_path = shadow.locate(text, missing_ok=True)
        is_moved = shadow.is_users(shadow_path) and shadow_path != name
        return shadow.root + name if is_moved else path_to_open or shadow_path

    given = list(arguments)
    given[position : position + 1] = map(place, given[position : position + 1])
    options.update({key: place(options[key]) for key in _KEYWORDS if key in options})
    return original(*given, **options)
