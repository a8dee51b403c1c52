"""Check a notebook's parameters, in the same way on the command line and in a Jupyter kernel.

Each parameter has a rule, which is a name in `_NAMED` or from an add-on, a list of choices, or a
range `(lowest, highest)`. A range of two integers allows only whole numbers. A third item, None,
allows the value None.
"""

import ast
import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from slowbook import addons
from slowbook.errors import BadInput, nearest
from slowbook.measure.arm import check_device_name
from slowbook.records.findings import Named

COMMON_RULES: Named = {
    "device": "device",
    "budget": (1.0, 604800.0, None),
    "quick": "flag",
    "seed": (0, 2**31),
    "precision": (0.01, 50.0),
    "runs_dir": "folder",
    "reports_dir": "folder",
}
COMMON_DEFAULTS: Named = {
    "device": "auto",
    "budget": None,
    "quick": False,
    "seed": 0,
    "precision": 1.0,
}
FOLDERS = ("runs_dir", "reports_dir")
_NOTHING = ("", "none", "null", "~")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def check(notebook: str, rules: Named, given: Mapping[str, Any]) -> Named:
    """Validate a notebook's parameters by `rules`, and return them converted to their types."""
    check_names(notebook, rules, given)
    checked = {}
    for name, value in given.items():
        try:
            checked[name] = _convert(rules[name], value)
        except BadInput as error:
            raise BadInput(f"Cannot set {name} to {value!r} in {notebook}. {error}") from None
    return checked


def check_together(notebook: str, values: Named) -> None:
    """Refuse parameters that cannot go together, if an add-on has a check for this notebook."""
    if check_values := addons.get("checks", notebook):
        check_values(values)


def names_a_target(rules: Named, values: Named) -> bool:
    """Say whether a notebook's parameters name a script or function of the user's to measure."""
    return any(values[name] for name, rule in rules.items() if rule in ("target", "targets"))


def check_names(notebook: str, rules: Named, names: Iterable[str]) -> None:
    """Raise BadInput for a name that is not one of the notebook's parameters."""
    for name in names:
        if name not in rules:
            raise BadInput(f"{notebook} has no parameter {name}. {nearest(name, rules)}")


def assignments(source: str) -> dict[str, ast.expr]:
    """Parse a cell's source, and return the expression assigned to each top-level variable."""
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        return {}
    return {
        target.id: statement.value
        for statement in statements
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        if isinstance(target, ast.Name)
    }


def _convert(rule: Any, value: Any) -> Any:
    """Validate one parameter's value against its rule and convert it, or raise BadInput."""
    value = value.strip() if isinstance(value, str) else value
    if isinstance(rule, tuple):
        return _number(value, rule[0], rule[1], optional=len(rule) > 2)
    if isinstance(rule, list):
        if value not in rule:
            raise BadInput(nearest(str(value), rule))
        return value
    return (_NAMED.get(rule) or addons.get("rules", rule))(value)


def _is_nothing(value: Any) -> bool:
    """Say whether a value is None, or text that means None."""
    return value is None or (isinstance(value, str) and value.lower() in _NOTHING)


def _number(value: Any, lowest: float, highest: float, optional: bool) -> float | None:
    """Convert a value to a number within the limits, or raise BadInput."""
    if optional and _is_nothing(value):
        return None
    whole = isinstance(lowest, int) and isinstance(highest, int)
    wanted = f"a {'whole ' if whole else ''}number from {lowest:.10g} to {highest:.10g}"
    try:
        number = float("nan" if isinstance(value, bool) else value)
    except (TypeError, ValueError, OverflowError):
        number = float("nan")
    if number != number:
        raise BadInput(f"It takes {wanted}.")
    closest = min(max(number, lowest), highest)
    closest = round(closest) if whole else float(closest)
    if closest != number:
        raise BadInput(f"It takes {wanted}; the nearest is {closest:.10g}.")
    return closest


def _flag(value: Any) -> bool:
    """Convert text such as "yes" or "0" to a bool."""
    word = str(value).lower()
    if word not in (*_FLAGS, "0", "1"):
        raise BadInput(nearest(word, ["true", "false"]))
    return _FLAGS.get(word, word == "1")


def _device(value: Any) -> str:
    """Check that a value is a device name, such as "cpu" or "cuda:0", and return it."""
    check_device_name(str(value))
    return value


def _folder(value: Any) -> str | None:
    """Convert a value to a folder's path, or to None."""
    if value is None or value in ("", "None", "null"):
        return None
    if not isinstance(value, str | os.PathLike):
        raise BadInput("It takes the path of a folder, in quotes.")
    return os.path.expanduser(value)


def text_or_none(value: Any) -> str | None:
    """Return a string unchanged, or None if it is empty or a word such as "none" or "null".

    Raise BadInput for a value that is neither a string nor None.
    """
    if not (value is None or isinstance(value, str)):
        raise BadInput("It takes a string, in quotes.")
    return None if _is_nothing(value) else value


def _texts(value: Any, example: str = "first,second") -> list[str]:
    """Convert a list, or comma-separated text, to a list of strings."""
    if _is_nothing(value):
        return []
    if isinstance(value, str) and value.startswith('["'):  # its items may hold commas
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, str):
        value = [item.strip(" '\"") for item in value.strip("[]").split(",") if item.strip()]
    if not (isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)):
        raise BadInput(f'It takes a list of strings, or one such as "{example}".')
    return list(value)


def _settings(value: Any) -> list[str]:
    """Convert a value to a list of NAME=VALUE strings."""
    pairs = [text.partition("=") for text in _texts(value, "batch_size=32,num_workers=2")]
    if not all(equals and name.strip().isidentifier() for name, equals, _ in pairs):
        raise BadInput("Write each as NAME=VALUE.")
    return [f"{name.strip()}={text.strip()}" for name, _, text in pairs]


def _target(value: Any) -> str | None:
    """Check that the script or function to measure exists, and return the text that names it."""
    if text := text_or_none(value):
        from slowbook.measure import targets  # needs Linux, which `slowbook list` must not need

        targets.locate(text)
    return text


def _version(value: Any) -> str:
    """Check that a value names a release of torch, and return it."""
    from slowbook.environments.releases import check_version  # which needs Linux too

    check_version(value)
    return value


def _versions(value: Any) -> list[str]:
    """Convert a value to a list of distinct releases of torch."""
    versions = [_version(version) for version in _texts(value, "2.1.2,2.10.0")]
    if len(set(versions)) < len(versions):
        raise BadInput("A release is named twice. Name each once.")
    return versions


def _interpreters(value: Any) -> list[str]:
    """Convert a value to a list of the absolute paths of Python interpreters."""
    interpreters = []
    for name in _texts(value, "old/bin/python,new/bin/python"):
        path = shutil.which(os.path.expanduser(name))
        if path is None:
            raise BadInput(f"{name} is not a program. Give the path of an environment's python.")
        interpreters.append(
            os.path.abspath(path)
        )  # not resolved: a venv's python is a link out of it
    return interpreters


_NAMED: dict[str, Callable[[Any], Any]] = {
    "flag": _flag,
    "device": _device,
    "folder": _folder,
    "text": text_or_none,
    "texts": _texts,
    "settings": _settings,
    "target": _target,
    "targets": lambda value: [_target(text) for text in _texts(value)],
    "version": _version,
    "versions": _versions,
    "interpreters": _interpreters,
}
