"""From the text that names a workload to its file, with its function or its arguments."""

import re
import shlex
from pathlib import Path

from slowbook.errors import BadInput, nearest
from slowbook.store import Json, Run

FORMS = 'A target is train.py:build, or a script with its arguments in quotes: "train.py --lr 1".'
NOTICE = (
    "The script is run many times and stopped early. Files in this folder and in the script's own "
    "are protected, and the common trackers are off. NOT protected: files anywhere else; "
    "databases, uploads and other services; and, where Linux refuses a private mount, what other "
    "programs or native libraries write."
)
_LAUNCHERS = r"torchrun|accelerate|deepspeed|mpirun|mpiexec|srun|horovodrun|torch\.distributed\.\w+"


def locate(text: str, run: Run | None = None) -> Json:
    """Return a `path`, and a `function` or a script's `arguments`. A run adds its own cells."""
    name, colon, function = text.rpartition(":")
    if not (colon and function.isidentifier()):
        name, function = text, ""
    if run and name.isidentifier():
        return {"path": str(_cell(name, run)), "function": function or "build"}
    if function and name.endswith(".py") and (Path(name).is_file() or ".py" not in name[:-3]):
        return {"path": _file(name), "function": function}
    try:
        words = [text] if text.endswith(".py") and Path(text).is_file() else shlex.split(text)
    except ValueError as error:
        raise BadInput(f"Cannot read the target: {error}. {FORMS}") from None
    script = next((n for n, word in enumerate(words) if word.endswith(".py")), len(words))
    before = [Path(word).name for word in words[:script]]
    if any(re.fullmatch(_LAUNCHERS, word) for word in before):
        raise BadInput(
            "That is a distributed launch, and slowbook measures one process. Leave the launcher "
            f'out, as in "{shlex.join(words[script:]) or "train.py"}", with one GPU in '
            "CUDA_VISIBLE_DEVICES."
        )
    if script == len(words) or words[:script] not in ([], ["python"], ["python3"]):
        raise BadInput(f"It does not start with a Python file. {FORMS}")
    return {"path": _file(words[script]), "arguments": words[script + 1 :]}


def _file(name: str) -> str:
    if not Path(name).is_file():
        raise BadInput(f"There is no Python file {name}. {FORMS}")
    return str(Path(name).absolute())


def _cell(name: str, run: Run) -> Path:
    if not run.workload_path(name).is_file():
        written = sorted(cell.stem for cell in run.workload_path("_").parent.glob("*.py"))
        raise BadInput(
            f"There is no workload {name}: run its %%workload cell first. {nearest(name, written)}"
        )
    return run.workload_path(name)
