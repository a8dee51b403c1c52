"""Defines `Arm`: a workload with its settings, Python interpreter and environment variables."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from slowbook import addons
from slowbook.errors import BadInput, nearest
from slowbook.records.findings import Named
from slowbook.records.messages import JobLength
from slowbook.worker.machine.facts import PERFORMANCE_VARIABLES
from slowbook.worker.overrides import NAMES

if TYPE_CHECKING:  # job.py needs Linux, but reading a stored run must work without it
    from slowbook.worker.process.job import JobChange, Target

KEEP_MEMORY = "keep_freed_memory"
OVERRIDES = (*NAMES, KEEP_MEMORY)


class Change:
    """An add-on's change to how a variant runs, such as using another git revision.

    `in_job` is the part of the change that is sent to each trial's process and applied there.
    """

    allows_forks = True  # whether its trials may be forks of a process that has imported torch

    def __init__(self, in_job: JobChange | None = None) -> None:
        self.in_job = in_job

    def located(self, target: Target) -> Target:
        """Return the file, function and arguments to run instead of `target`.

        By default, `target` is returned unchanged.
        """
        return target

    def measuring(self) -> AbstractContextManager[None]:
        """Return a context manager that sets up and cleans up each experiment on the variant."""
        return nullcontext()

    def check_modules(self, arms: Sequence[Arm], arm: Arm, modules: Mapping[str, str]) -> None:
        """Raise if the modules that `arm` imported make a comparison with `arms` invalid.

        `modules` maps each module's name to its file. By default, nothing is checked.
        """

    def shown_path(self, path: str) -> str:
        """Return how a file's path should be shown to the user."""
        return path

    def __str__(self) -> str:
        return type(self.in_job).__name__


C = TypeVar("C", bound=Change)


class Arm:
    """One variant to measure: a workload with its settings, interpreter and environment.

    `workload` is the name of a `%%workload` cell, `path/to/file.py:build`, or a script with its
    arguments. Keyword arguments go to `build`, or fill a script's `{name}` placeholders. If a
    setting has the same name as an argument here, pass it in `settings`. `env` sets environment
    variables. `outside` overrides what the job itself chooses for the names in `OVERRIDES`, such as
    `num_workers`. The file is read afresh by every trial.

    `workload` may also be a function that runs one step. Trials call it with the settings, on a
    copy of the objects that it uses. A function whose first argument is `device` is treated as a
    `build` function.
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
        self.changes: tuple[Change, ...] = ()
        if callable(workload):
            name = getattr(workload, "__name__", "a function")
            label = label or (None if settings or more_settings else name)
            change = addons.service("function", "Measuring a function")(workload)
            workload, self.changes = change.target, (change,)
        if not isinstance(workload, str | os.PathLike):
            raise BadInput(
                f"A variant runs a target or a function, and not a {type(workload).__name__}."
            )
        self.workload = os.fspath(workload)
        self.python = os.fspath(python or sys.executable)
        self.env = {name: str(value) for name, value in (env or {}).items()}
        self.outside = {
            name: _as_json_value(name, value) for name, value in (outside or {}).items()
        }
        for name in set(self.outside) - set(OVERRIDES):
            raise BadInput(f"{name} cannot be overridden. {nearest(name, OVERRIDES)}")
        self.settings = {
            name: _as_json_value(name, value)
            for name, value in {**(settings or {}), **more_settings}.items()
        }
        self.span = JobLength()  # how many steps the job has, once that is known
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
    ) -> Arm:
        """Return a copy of this variant with a new label, and the given arguments changed."""
        changed = Arm(
            self.workload,
            label,
            python=python or self.python,
            env={**self.env, **(env or {})},
            outside={**self.outside, **(outside or {})},
            settings=self.settings | settings,
        )
        changed.changes = self.changes
        changed.span = JobLength() if settings else self.span
        return changed

    def change(self, kind: type[C]) -> C | None:
        """Return the add-on's `Change` of class `kind` that this variant has, or None."""
        return next((change for change in self.changes if isinstance(change, kind)), None)

    @property
    def job_changes(self) -> list[JobChange]:
        """The add-ons' changes to this variant that are applied inside the measured process."""
        return [change.in_job for change in self.changes if change.in_job]

    def __repr__(self) -> str:
        return f"Arm({self.workload!r}, {self.label!r}, settings={self.settings!r})"


def as_arms(given: Sequence[Any]) -> list[Arm]:
    """Wrap each plain function in an `Arm`. Functions that share a name are numbered."""
    names = [getattr(workload, "__name__", "a function") for workload in given]
    return [
        Arm(workload, name if names.count(name) == 1 else f"{name.strip('<>')} {number}")
        if callable(workload)
        else workload
        for number, (workload, name) in enumerate(zip(given, names, strict=True), start=1)
    ]


def check_arms(arms: Sequence[Arm], fewest: int = 1) -> None:
    """Raise BadInput unless there are enough variants, each with its own label."""
    if len(arms) < fewest or not all(isinstance(arm, Arm) for arm in arms):
        raise BadInput(
            f'Pass {fewest} or more variants, each as one argument, like Arm("workload", "label").'
        )
    labels = [arm.label for arm in arms]
    if repeated := next((label for label in labels if labels.count(label) > 1), None):
        raise BadInput(f'Two variants are labelled "{repeated}". Give each its own label.')


def check_device_name(device: str) -> None:
    """Raise BadInput unless the name is auto, cpu, cuda or cuda:N."""
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        advice = nearest(device.lower().replace("gpu", "cuda"), ["auto", "cpu", "cuda", "cuda:N"])
        raise BadInput(f"There is no device {device!r}. {advice}")


def describe(arm: Arm) -> Named:
    """Return a variant's fields as a dict, for storing in the run's folder.

    The values of most environment variables are left out, because they may be secrets.
    """
    env = {n: v if n in PERFORMANCE_VARIABLES else "(set)" for n, v in arm.env.items()}
    return vars(arm) | {"env": env, "changes": list(map(str, arm.changes))}


def _as_json_value(name: str, value: Any) -> Any:
    """Convert a setting to plain JSON values, or raise BadInput."""

    def convert(item: Any) -> Any:
        """Convert an array to a list, or a path to text."""
        return item.tolist() if hasattr(item, "tolist") else os.fspath(item)

    try:
        return json.loads(json.dumps(value, default=convert))
    except (TypeError, ValueError) as error:
        raise BadInput(
            f"Cannot set {name} to a {type(value).__name__}: settings go to another process. "
            "Pass numbers, text, lists or dicts, and make the object inside build()."
        ) from error
