"""Read notebook parameters from a YAML or JSON file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from slowbook.errors import BadInput
from slowbook.records.findings import Named

LARGEST_BYTES = 64 * 1024
DEEPEST = 4  # the file, its grid, an axis, and a value that is a list
MOST_VALUES = 10_000  # a YAML alias counts as all the values that it expands to
_ADVICE = "Write one `name: value` on each line, and save it as UTF-8."


@dataclass
class GivenParameters:
    """The notebook parameters that a user gave, and the grid of values to run them over.

    Values stay text, because YAML would turn 2.10 into 2.1 and `no` into False.
    """

    values: Named = field(default_factory=dict)
    grid: dict[str, list[Any]] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)  # the file and line of each name

    def set(self, name: str, value: Any, place: str = "", in_grid: bool = False) -> None:
        """Set a parameter's value, or its list of grid values, replacing any earlier setting."""
        (self.values if in_grid else self.grid).pop(name, None)
        (self.grid if in_grid else self.values)[name] = value
        self.places[name] = place


def read(path: Path, given: GivenParameters | None = None) -> GivenParameters:
    """Read a parameter file, and add its values and grid to `given`."""
    given, root, seen = given or GivenParameters(), _parse(path), set()
    if root is None:
        return given
    if not isinstance(root, yaml.MappingNode):
        raise BadInput(f"{_location(path, root)} does not hold parameters by name. {_ADVICE}")
    entries = [(key, node, False) for key, node in root.value if key.value != "grid"]
    for key, node in root.value:
        if key.value == "grid" and not isinstance(node, yaml.MappingNode):
            raise BadInput(f"{_location(path, key)}: write the grid as `grid: {{name: [1, 2]}}`.")
        entries += [(*entry, True) for entry in node.value] if key.value == "grid" else []
    for key, node, in_grid in entries:
        place = _location(path, key)
        if not isinstance(key, yaml.ScalarNode):
            raise BadInput(f"Cannot read {place}: a name must be plain text. {_ADVICE}")
        if key.value in seen:
            raise BadInput(f"{place} sets {key.value} a second time. Remove one of the two.")
        seen.add(key.value)
        value = _value(path, node, lists=1 + in_grid)
        listed = value.split(",") if in_grid and isinstance(value, str) else value
        given.set(key.value, listed, place, in_grid)
    return given


def _value(path: Path, node: yaml.Node, lists: int) -> Any:
    """Convert a YAML node to text or a list. `lists` is how deeply lists may still nest."""
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if not (lists and isinstance(node, yaml.SequenceNode)):
        raise BadInput(f"Cannot read {_location(path, node)}: a value is one item or a flat list.")
    return [_value(path, item, lists - 1) for item in node.value]


def _parse(path: Path) -> yaml.Node | None:
    """Parse a YAML or JSON file into nodes, or raise BadInput with the line at fault."""
    try:
        with open(path, "rb") as file:
            content = file.read(LARGEST_BYTES + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check its path.") from None
    if len(content) > LARGEST_BYTES:
        raise BadInput(f"{path} is over the limit of {LARGEST_BYTES // 1024} KiB. Shorten it.")
    try:
        text = yaml.reader.Reader(content).prefix(LARGEST_BYTES).strip("\0\ufeff")
        # JSON may be indented with tabs, which YAML forbids. Within its strings they are escaped.
        text = text.replace("\t", " ") if text.lstrip().startswith("{") else text
        _check_limits(path, text)
        return yaml.compose(text, yaml.BaseLoader)
    except yaml.reader.ReaderError as error:
        line, problem = content.count(b"\n", 0, error.position), error.reason
    except yaml.MarkedYAMLError as error:
        line, problem = error.problem_mark.line, error.problem
    raise BadInput(f"Cannot read {path}, line {line + 1}: {problem}. {_ADVICE}")


def _check_limits(path: Path, text: str) -> None:
    """Refuse YAML that is too deep or has too many values, without building it."""
    count, opened, sizes = 0, [], {}
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = MOST_VALUES  # until it ends: it must not contain itself
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > DEEPEST or count > MOST_VALUES:
            raise BadInput(
                f"{_location(path, event)} is past the limit of {DEEPEST} levels or "
                f"{MOST_VALUES:,} values, aliases included. {_ADVICE}"
            )


def _location(path: Path, item: Any) -> str:
    """Return the file and line of a YAML node, for an error message."""
    return f"{path}, line {item.start_mark.line + 1}"
