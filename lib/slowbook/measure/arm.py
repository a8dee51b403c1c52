"""An arm: a workload with its settings, interpreter and environment variables."""

import json
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from slowbook.errors import BadInput, nearest
from slowbook.records.findings import Named
from slowbook.records.messages import Span
from slowbook.worker.machine.facts import PERFORMANCE_VARIABLES
from slowbook.worker.overrides import NAMES
from slowbook_diagnose.git.inside.checkout import Checkout

KEEP_MEMORY = "keep_freed_memory"
OUTSIDE = (*NAMES, KEEP_MEMORY)


class Arm:
    """A workload with its settings, interpreter and environment variables.

    `workload` is the name of a `%%workload` cell, `path/to/file.py:build`, or a script with its
    arguments. Keyword arguments go to `build`, or fill a script's braces; pass one that has the
    name of an argument here in `settings`. `outside` overrides what the job itself chooses for
    the names in `OUTSIDE`. The file is read afresh by every trial.

    It may also be a function that takes one step. Trials call it with the settings, on a copy of
    what it uses. One whose first argument is `device` is taken for a `build`.
    """

    def __init__(
        self,
        workload: str | os.PathLike[str] | Callable[..., Any],
        /,
        label: str | None = None,
        *,
        python: str | os.PathLike[str] | None = None,
        env: Mapping[str, str | int] | None = None,
        outside: Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
        **more_settings: Any,
    ) -> None:
        self.copying: Any = None  # of the variables that it runs on, if they are a notebook's
        if callable(workload):
            from slowbook_diagnose.cells.copying import Copying

            self.copying, name = Copying(workload), getattr(workload, "__name__", "a function")
            label = label or (None if settings or more_settings else name)
            workload = self.copying.target
        if not isinstance(workload, str | os.PathLike):
            raise BadInput(
                f"A variant runs a target or a function, and not a {type(workload).__name__}."
            )
        self.workload = os.fspath(workload)
        self.python = os.fspath(python or sys.executable)
        self.env = {name: str(value) for name, value in (env or {}).items()}
        self.outside = {name: _plain(name, value) for name, value in (outside or {}).items()}
        for name in set(self.outside) - set(OUTSIDE):
            raise BadInput(f"{name} cannot be changed from outside. {nearest(name, OUTSIDE)}")
        self.settings = {
            name: _plain(name, value)
            for name, value in {**(settings or {}), **more_settings}.items()
        }
        self.switches: tuple[Any, ...] = ()  # how a diagnosis changes the job: see `Start`
        self.checkout: Checkout | None = None  # of the commit that it runs
        self.span = Span()  # what is known of how soon it ends
        described = ", ".join(f"{name}={value}" for name, value in self.settings.items())
        self.label = str(label or described or os.path.basename(self.workload))

    def but(
        self,
        label: str,
        *,
        python: str | os.PathLike[str] | None = None,
        env: Mapping[str, str | int] | None = None,
        outside: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> "Arm":
        """Return a copy under a new label, with these changes."""
        changed = Arm(
            self.workload,
            label,
            python=python or self.python,
            env={**self.env, **(env or {})},
            outside={**self.outside, **(outside or {})},
            settings=self.settings | settings,
        )
        changed.switches, changed.checkout = self.switches, self.checkout
        changed.copying = self.copying
        changed.span = Span() if settings else self.span
        return changed

    def __repr__(self) -> str:
        return f"Arm({self.workload!r}, {self.label!r}, settings={self.settings!r})"


def as_arms(given: Sequence[Any]) -> list[Arm]:
    """A plain function stands for an arm. Lambdas, which share a name, are numbered."""
    names = [getattr(each, "__name__", "a function") for each in given]
    return [
        Arm(each, name if names.count(name) == 1 else f"{name.strip('<>')} {number}")
        if callable(each)
        else each
        for number, (each, name) in enumerate(zip(given, names, strict=True), start=1)
    ]


def check_arms(arms: Sequence[Arm], fewest: int = 1) -> None:
    if len(arms) < fewest or not all(isinstance(arm, Arm) for arm in arms):
        raise BadInput(
            f'Pass {fewest} or more variants, each as one argument, like Arm("workload", "label").'
        )
    labels = [arm.label for arm in arms]
    if repeated := next((label for label in labels if labels.count(label) > 1), None):
        raise BadInput(f'Two variants are labelled "{repeated}". Give each its own label.')


def check_device_name(device: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        advice = nearest(device.lower().replace("gpu", "cuda"), ["auto", "cpu", "cuda", "cuda:N"])
        raise BadInput(f"There is no device {device!r}. {advice}")


def describe(arm: Arm) -> Named:
    """Return what is stored of an arm. A variable's value may be a secret, so few are kept."""
    env = {n: v if n in PERFORMANCE_VARIABLES else "(set)" for n, v in arm.env.items()}
    return vars(arm) | {"env": env, "switches": [type(each).__name__ for each in arm.switches]}


def _plain(name: str, value: Any) -> Any:
    def convert(item: Any) -> Any:
        return item.tolist() if hasattr(item, "tolist") else os.fspath(item)

    try:
        return json.loads(json.dumps(value, default=convert))
    except (TypeError, ValueError) as error:
        raise BadInput(
            f"Cannot set {name} to a {type(value).__name__}: settings go to another process. "
            "Pass numbers, text, lists or dicts, and make the object inside build()."
        ) from error
