"""Parse the user's statements, and find their dependencies from the names they read and write.

Much of a batch is made by NumPy or plain Python, where no tensor can be followed.
"""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterable, Iterator
from typing import Any

from slowbook.records.location import Location

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
# Methods that change the object that they are called on, by the conventions of Python and torch.
_CHANGES = re.compile(
    r"(append|add|push|extend|store|insert|put|remember|setdefault|update|write|record).*|.*[^_]_"
)


class Statement:
    """A statement, with the names that it reads and writes. A compound one has only its header."""

    def __init__(self, node: Any, path: str, scope: Scope, around: tuple[Any, ...]) -> None:
        self.node, self.scope, self.around = node, scope, around  # the blocks that hold it
        self.location = Location(path, node.lineno, scope.name)
        heads = [value for name, value in ast.iter_fields(node) if name not in _BLOCKS]
        heads = [
            item for value in heads for item in (value if isinstance(value, list) else [value])
        ]
        self.parts = [
            part for head in heads if isinstance(head, ast.AST) for part in ast.walk(head)
        ]
        self.last_line = max(getattr(part, "end_lineno", 0) or 0 for part in [self, *self.parts])
        if not hasattr(node, "body"):
            self.last_line = node.end_lineno
        self.reads: set[str] = set()
        self.replaces: set[str] = set()
        self.changes: set[str] = set()
        for part in self.parts:
            self._note(part)
        if isinstance(node, ast.AugAssign):
            self.changes |= self.replaces
            self.reads, self.replaces = self.reads | self.replaces, set()

    @property
    def calls(self) -> Iterator[ast.Call]:
        """The function calls in the statement, as syntax nodes."""
        return (part for part in self.parts if isinstance(part, ast.Call))

    def _note(self, part: Any) -> None:
        """Record a name that one syntax node reads, replaces or changes."""
        if isinstance(getattr(part, "ctx", None), ast.Store):
            is_whole = isinstance(part, ast.Name) or _name(getattr(part, "value", None)) == "self"
            (self.replaces if is_whole else self.changes).add(_name(part))
        elif isinstance(part, (ast.Name, ast.Attribute)):
            self.reads.add(_name(part))
        elif isinstance(part, ast.Call) and _CHANGES.fullmatch(getattr(part.func, "attr", "")):
            self.changes.add(_name(part.func.value))  # type: ignore[attr-defined]
        for names in (self.reads, self.replaces, self.changes):
            names -= {"", "self"}


class Scope:
    def __init__(self, name: str, parameters: list[str]) -> None:
        self.name, self.parameters = name, parameters
        self.statements: list[Statement] = []

    @functools.cached_property
    def own_names(self) -> set[str]:
        """The function's local variables."""
        names = {
            *self.parameters,
            *(name for statement in self.statements for name in statement.replaces),
        }
        for statement in self.statements:
            if isinstance(statement.node, (ast.Global, ast.Nonlocal)):
                names -= set(statement.node.names)
        return {name for name in names if "." not in name}


@functools.cache
def of_file(path: str) -> list[Statement]:
    """Parse a file, and return all of its statements."""
    scopes = [Scope("<module>", [])]

    def visit(nodes: list[Any], scope: Scope, around: tuple[Any, ...]) -> None:
        """Add the statements in these nodes to their scopes."""
        for node in nodes:
            if isinstance(node, _FUNCTIONS):
                scopes.append(Scope(node.name, [parameter.arg for parameter in node.args.args]))
                visit(node.body, scopes[-1], ())
                continue
            if isinstance(node, ast.stmt):
                scope.statements.append(Statement(node, path, scope, around))
            for block in _BLOCKS:
                # The body of a `with` always runs, so it counts as the block around it.
                inner = around if isinstance(node, ast.With) else (*around, (node, block))
                visit(getattr(node, block, []), scope, inner)

    try:
        visit(ast.parse("".join(linecache.getlines(path))).body, scopes[0], ())
    except (SyntaxError, ValueError, RecursionError):
        return []
    in_file = [statement for scope in scopes for statement in scope.statements]
    by_name = {scope.name: scope for scope in scopes}
    for statement in in_file * 2:  # twice, for a function that calls another
        _add_effects_of_calls(statement, by_name)
    return in_file


@functools.cache
def at(path: str, line: int) -> Statement | None:
    """Return the statement on a line of a file."""
    around = [other for other in of_file(path) if other.location.line <= line <= other.last_line]
    return max(around, key=lambda statement: statement.location.line, default=None)


def feeding(seeds: Iterable[Statement]) -> set[Statement]:
    """Return the `seeds` statements, and all others in their functions that they depend on."""
    feeders, waiting = set(seeds), list(seeds)
    while waiting:
        statement = waiting.pop()
        new = {source for name in statement.reads for source in _sources(statement, name)} - feeders
        feeders |= new
        waiting += new
    return feeders


def cycle_of(statement: Statement) -> set[Statement]:
    """Return the statements through which `statement`'s result returns to it as an argument.

    An example is a loop in which a model's action produces the model's next input.
    """
    given = [argument for call in statement.calls for argument in (*call.args, *call.keywords)]
    names = {_name(part) for argument in given for part in ast.walk(argument)} & statement.reads
    before = feeding(source for name in names for source in _sources(statement, name))
    return {earlier for earlier in before if statement in feeding([earlier])}


def argument(call_at: Location, name: str) -> Location:
    """Return the line on which the call at `call_at` passes the keyword argument `name`.

    Return the call's own line if it has no such argument.
    """
    statement = at(call_at.path, call_at.line)
    words = [word for call in statement.calls for word in call.keywords] if statement else []
    lines = (word.value.lineno for word in words if word.arg == name)
    return call_at._replace(line=next(lines, call_at.line))


def accumulating(path: str, name: str) -> Location | None:
    """Return the line in a file that may repeatedly add to the variable or attribute `name`."""
    for statement in of_file(path):
        alone = Statement(statement.node, path, statement.scope, ())  # without what its calls do
        changed = alone.changes | (alone.replaces & alone.reads)
        attributes = {part.attr for part in alone.parts if isinstance(part, ast.Attribute)}
        repeats = statement.around or statement.scope.name not in ("<module>", "__init__")
        if repeats and (name in changed or (changed and name in attributes)):
            return statement.location
    return None


def _sources(reader: Statement, name: str) -> Iterator[Statement]:
    """Yield the statements that may have written the variable `name` before `reader` reads it."""
    statements, reached = reader.scope.statements, 0
    for earlier in reversed(statements[: statements.index(reader)]):
        if name in earlier.replaces | earlier.changes:
            yield earlier
        if name in earlier.replaces and reader.around[: len(earlier.around)] == earlier.around:
            reached = len(earlier.around) + (1 if isinstance(earlier.node, ast.For) else 0)
            break
    # What a loop writes later is read on its next round, unless it has been replaced by then.
    loops = [
        block for block in reader.around[reached:] if isinstance(block[0], (ast.For, ast.While))
    ]
    for other in statements if loops else ():
        if loops[0] in other.around and name in other.replaces | other.changes:
            yield other


def _add_effects_of_calls(statement: Statement, scopes: dict[str, Scope]) -> None:
    """Add the names that a called function reads and changes to the calling statement."""
    for call in statement.calls:
        scope = scopes.get(getattr(call.func, "id", "") or getattr(call.func, "attr", ""))
        if scope is None or scope is statement.scope:
            continue
        is_method = scope.parameters[:1] == ["self"] and isinstance(call.func, ast.Attribute)
        given = [getattr(call.func, "value", None), *call.args] if is_method else call.args
        passed = dict(zip(scope.parameters, map(_name, given)))
        for inner in scope.statements:
            changed = inner.changes | (inner.replaces - scope.own_names)
            for names, ours in ((inner.reads, statement.reads), (changed, statement.changes)):
                for name in names:
                    base = name.partition(".")[0]
                    if base in passed:
                        ours.add(name if passed[base] == "self" else passed[base])
                    elif name not in scope.own_names:
                        ours.add(name)


def _name(node: Any) -> str:
    """Return the variable that an expression starts with: `a` for a.b[0], `self.b` for self.b.c."""
    attribute = ""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        attribute, node = getattr(node, "attr", attribute), node.value
    name = getattr(node, "id", "")
    return f"self.{attribute}" if name == "self" and attribute else name
