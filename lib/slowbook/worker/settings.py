"""Pass a variant's settings to a `build` function, or substitute them in a script's arguments."""

import ast
import difflib
import inspect
import re
from typing import Any, Callable, Dict, List

from slowbook.worker.process.failures import BadSetting

_FLAGS = {"true": True, "yes": True, "on": True, "1": True}
_FLAGS.update({"false": False, "no": False, "off": False, "0": False})
_WANTED = {bool: "true or false", int: "a whole number", float: "a number"}


def fill(arguments: List[str], settings: Dict[str, Any]) -> List[str]:
    """Replace each `{name}` in a script's arguments with the setting of that name.

    Other braces, as in JSON, are left alone. Raises if a setting is missing or unused.
    """
    pattern = re.compile(r"(?<!\$)\{([A-Za-z_]\w*)\}")
    wanted = {name for argument in arguments for name in pattern.findall(argument)}
    for name in sorted(wanted ^ set(settings)):
        if name in wanted:
            raise BadSetting("Nothing fills {{{0}}}. Add --set {0}=VALUE.".format(name))
        example = '"train.py --{0} {{{0}}}"'.format(name)
        raise BadSetting("Cannot set {}: settings fill braces, as in {}.".format(name, example))
    return [
        pattern.sub(lambda match: str(settings[match.group(1)]), argument) for argument in arguments
    ]


def bind(builder: Callable[..., Any], settings: Dict[str, Any], where: str) -> Dict[str, Any]:
    """Check settings against a `build` function's signature, and return them as its arguments.

    A setting given as text is converted to the type of its parameter's default.
    """
    listed = list(inspect.signature(builder).parameters.values())
    if not listed:
        raise BadSetting("{} takes no device. Make that its first argument.".format(where))
    named = {p.name: p for p in listed[1:] if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    for name in settings:
        if name not in named and listed[-1].kind is not inspect.Parameter.VAR_KEYWORD:
            closest = difflib.get_close_matches(name, named, n=1, cutoff=0)
            advice = "It takes no settings."
            if closest:
                advice = "It takes {}. Did you mean {}?".format(", ".join(named), closest[0])
            raise BadSetting(
                "Cannot set {}: {} has no such setting. {}".format(name, where, advice)
            )
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in settings:
            raise BadSetting("{} needs {}. Set it, or give it a default.".format(where, name))
    return {name: _typed(name, value, named.get(name), where) for name, value in settings.items()}


def _typed(name: str, value: Any, parameter: Any, where: str) -> Any:
    """Convert a setting's text to the type of the parameter's default."""
    kind: Any = type(getattr(parameter, "default", None))
    if (
        not isinstance(value, str)
        or kind is str
        or "str" in str(getattr(parameter, "annotation", ""))
    ):
        return value
    if kind not in _WANTED:  # no default to go by
        try:
            return ast.literal_eval(value)
        except (ValueError, SyntaxError):
            return {"true": True, "false": False}.get(value, value)
    try:
        return _FLAGS[value.lower()] if kind is bool else kind(value)
    except (KeyError, ValueError):
        raise BadSetting(
            "Cannot set {} to {!r}: {} takes {} there, like its default, {!r}.".format(
                name, value, where, _WANTED[kind], parameter.default
            )
        ) from None
