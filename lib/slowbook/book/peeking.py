"""Bring a workload's model and a batch into the notebook, to look at them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from slowbook.book.session import active
from slowbook.errors import BadInput
from slowbook.measure.arm import Arm, check_arms
from slowbook.worker.commands import SaveModelAndBatch


class ModelAndBatch(NamedTuple):
    model: Any  # the first module with weights that the step calls, or None
    batch: Any


def peek(arm: Arm) -> ModelAndBatch:
    """Run one step of a variant in a process of its own, and return its model and its batch.

    They are copies on the CPU, so changing them does not change what is measured. To load them,
    this process imports the files that define their classes, outside the sandbox.
    """
    import torch

    check_arms([arm])
    bench, asked = active()[0].bench, SaveModelAndBatch()
    if not (target := bench.locate(arm)).function:
        raise BadInput("peek needs a workload with a `build`. Importing a script would run it.")
    with (
        bench.opened(f"peek at {arm.label}", "try_step", arm, asked) as (_, running),
        _importing_from(Path(target.path).parent),
    ):
        peeked = torch.load(running.ask(asked)[0], map_location="cpu", weights_only=False)
    return ModelAndBatch(peeked.get("model"), peeked.get("batch"))


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Put the folder that defines the model's classes on `sys.path` during a `with` block.

    Its modules are unloaded afterwards, in case the user edits them.
    """
    new = {path.stem for path in folder.glob("*.py")} - set(sys.modules)
    sys.path.insert(0, str(folder))
    writes_bytecode, sys.dont_write_bytecode = not sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = not writes_bytecode
        sys.path.remove(str(folder))
        for name in new:
            sys.modules.pop(name, None)
