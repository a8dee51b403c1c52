"""Note which of the user's lines make each module, optimizer, trainer and profiler."""

import functools
import sys
from typing import Any

from slowbook.records.location import Location
from slowbook.worker import patching, stacks
from slowbook_diagnose.scripts.inside import hooks

TRAINERS = {
    "TrainingArguments": hooks.TRAINING_ARGUMENTS_MADE,
    "Trainer": hooks.LIGHTNING_TRAINER_MADE,
}
_OTHERS = {"part": (hooks.MODULE_MADE, hooks.OPTIMIZER_MADE), "profiler": hooks.PROFILER_MADE}

latest: dict[str, Location | None] = {}  # the line that last made each kind of object above
_lines: dict[int, list[Location]] = {}  # by the object's id


def watch() -> None:
    """Start noting the lines that create modules, optimizers and trainers, before the job runs."""
    for kind, constructors in {**TRAINERS, **_OTHERS}.items():
        patching.wrap(constructors, functools.partial(_constructing, kind))


def lines_of(made: Any) -> list[Location]:
    """Return the user's lines on the stack when an object was created, the innermost first."""
    return _lines.get(id(made), [])


def line_of(made: Any) -> Location | None:
    """Return the user's innermost line that created an object."""
    return next(iter(lines_of(made)), None)


def _constructing(kind: str, construct: Any, made: Any, *arguments: Any, **options: Any) -> None:
    """Construct an object, and note the user's lines on the stack."""
    construct(made, *arguments, **options)
    _lines[id(made)] = [
        stacks.location(frame.f_code, frame.f_lineno)
        for frame in stacks.frames(sys._getframe())
        if stacks.is_users(frame.f_code)
        # Not the line of a subclass that calls super().__init__.
        if frame.f_code.co_name != "__init__" or frame.f_locals.get("self") is not made
    ]
    latest[kind] = line_of(made)
