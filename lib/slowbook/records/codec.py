"""Records as JSON. Each is sent with its class's name, and arrives as that class."""

import copy
import importlib
import json
from typing import Any, Dict, Mapping, Type, TypeVar

R = TypeVar("R")
_TAG = "$record"


class Message:
    """A base class for records that need inheritance, which named tuples lack.

    An instance is sent as its attributes, so its constructor must accept them as keyword arguments.
    """

    def replace(self: R, **changes: Any) -> R:
        """Return a copy of this record with the given attributes changed."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed


def encode(value: Any) -> str:
    """Convert a record, or any value that holds records, to JSON text."""
    return json.dumps(_tagged(value))


def decode(text: str) -> Any:
    """Convert JSON text back to records."""
    return json.loads(text, object_hook=_restored)


def from_stored(kind: Type[R], stored: Mapping[str, Any]) -> R:
    """Make a named tuple of class `kind` from a stored dict, ignoring any other keys."""
    fields = getattr(kind, "_fields", ())
    return kind(**{name: stored[name] for name in fields if name in stored})


def _tagged(value: Any) -> Any:
    """Convert records to dicts, each tagged with its module and class."""
    if isinstance(value, dict):
        return {key: _tagged(item) for key, item in value.items()}
    if isinstance(value, Message) or hasattr(value, "_asdict"):
        fields = vars(value) if isinstance(value, Message) else value._asdict()
        return dict(_tagged(fields), **{_TAG: [type(value).__module__, type(value).__name__]})
    if isinstance(value, (list, tuple)):
        return [_tagged(item) for item in value]
    return value


def _restored(fields: Dict[str, Any]) -> Any:
    """Convert a dict that is tagged with a module and class to an instance of that class."""
    if _TAG not in fields:
        return fields
    module, name = fields.pop(_TAG)
    return getattr(importlib.import_module(module), name)(**fields)
