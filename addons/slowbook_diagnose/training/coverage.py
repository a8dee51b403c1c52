"""Use line coverage to find the code that did not run, and the code that two versions differ in."""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from slowbook.explain import wording
from slowbook.records.location import KERNEL, Location
from slowbook_diagnose.training.inside.records import CoveredFile

PLACES_NAMED = 3
Coverage = Mapping[str, CoveredFile]  # by the file's path
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
_WITHOUT_CODE = ast.Pass | ast.Global | ast.Nonlocal


class Piece(NamedTuple):
    """A statement without those nested in it, or one branch of an expression."""

    where: Location
    last_line: int
    # Its code, the conditions that lead to it, and the constants that those name. Comments and
    # layout are no part of it.
    identity: str
    first_step: int | None  # the steps that had been taken when it first ran; None if it never did
    # Whether the enclosing code ran after the job's first step. If that ran only earlier, as when
    # an option is off, a longer run would not reach this code either.
    was_passed_by: bool
    names: frozenset[str]
    may_change: frozenset[str]  # the names that it assigns, or hands to a call for its effect
    kind: type[ast.AST]

    @property
    def has_run(self) -> bool:
        """Whether this statement or branch was executed during the run."""
        return self.first_step is not None


def pieces(coverage: Coverage) -> list[Piece]:
    """Split every covered file into pieces."""
    return [
        piece
        for path in sorted(coverage)
        for piece in _CoveredSource(path, coverage[path]).pieces()
    ]


def differing(first: Coverage, second: Coverage) -> list[Piece]:
    """Return the statements and branches that only one of two versions of a job has.

    Those of the first version come first.
    """
    # A fix for a running notebook replaces a function, and so never enters the cell that had it.
    unentered = {path for path in first.keys() ^ second.keys() if KERNEL in path}
    both = [pieces({p: c for p, c in run.items() if p not in unentered}) for run in (first, second)]
    ours, theirs = (Counter(piece.identity for piece in pieces_run) for pieces_run in both)
    extra = ours - theirs, theirs - ours
    return [
        p
        for pieces_run, extra_pieces in zip(both, extra, strict=True)
        for p in pieces_run
        if p.identity in extra_pieces
    ]


def not_run(pieces: list[Piece]) -> list[Piece]:
    """Return the statements and branches that did not run, but that a longer run could reach."""
    missed = [piece for piece in pieces if not piece.has_run]
    reachable = [p for p in missed if p.was_passed_by or p.where.function.startswith("on_")]
    while True:  # add the functions that reachable code names; `on_*` are a trainer's callbacks
        named = {name for piece in reachable for name in piece.names}
        more = [p for p in missed if p.where.function in named and p not in reachable]
        if not more:
            return reachable
        reachable += more


def could_act_later(piece: Piece, step: int) -> bool:
    """Say whether a statement or branch could start to affect the training at or after `step`.

    That holds for executed code that first ran that late, and for any executed condition or branch,
    whose outcome may change.
    """
    is_a_branch = issubclass(piece.kind, ast.If | ast.While | ast.expr)
    return piece.has_run and (is_a_branch or (piece.first_step or 0) >= step)


def in_words(pieces: Iterable[Piece]) -> str:
    """List the source locations of the first few statements, and count the rest, for a message."""
    places = list(dict.fromkeys(str(piece.where) for piece in pieces))
    if more := places[PLACES_NAMED:]:
        places[PLACES_NAMED:] = [wording.count(len(more), "more line")]
    return wording.listed(places)


class _CoveredSource:
    def __init__(self, path: str, covered: CoveredFile) -> None:
        self._path, self._source = path, covered.source
        self._ran: dict[int, list[list[int]]] = defaultdict(list)  # by the first line
        for position in covered.ran:
            self._ran[position[0]].append(position)
        self._constants: dict[str, str] = defaultdict(str)

    def pieces(self) -> Iterator[Piece]:
        """Yield each statement and expression branch of the source file, with its coverage."""
        try:
            tree = ast.parse(self._source)
        except (SyntaxError, ValueError):  # such as a newer Python's syntax, so coverage is unknown
            where, nothing = Location(self._path, 1, "<module>"), frozenset[str]()
            yield Piece(where, 1, self._source, None, False, nothing, nothing, ast.Module)
            return
        for node in tree.body:
            if isinstance(node, ast.Assign) and not _names([node.value]):
                for name in _names(node.targets):
                    self._constants[name] += ast.dump(node)
        for node in tree.body:
            yield from self._pieces_of(node, 0, "<module>", "", False)

    def _pieces_of(
        self, node: Any, outer_line: int, function: str, conditions: str, is_passed_by: bool
    ) -> Iterator[Piece]:
        """Yield a coverage record for a syntax node, and for each statement or branch in it."""
        is_a_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        is_only_a_type = isinstance(node, ast.AnnAssign) and node.value is None
        if is_a_docstring or is_only_a_type or isinstance(node, _WITHOUT_CODE):
            return
        outer_nodes, inner = _split(node)
        names, ran = _names(outer_nodes), self._positions_in(node, outer_line)
        code = type(node).__name__ + "".join(map(ast.dump, outer_nodes))
        code += "".join(self._constants[name] for name in sorted(names))
        yield Piece(
            Location(self._path, node.lineno, function),
            max([node.lineno, *(getattr(part, "end_lineno", 0) for part in outer_nodes)]),
            conditions + code,
            min((position[4] for position in ran), default=None),
            is_passed_by,
            names,
            _may_change(outer_nodes),
            type(node),
        )
        if isinstance(node, _FUNCTIONS):
            function, conditions = node.name, conditions + node.name
        if ran:  # a class's methods may run later, but its body is never gone through again
            is_a_class = isinstance(node, ast.ClassDef)
            is_passed_by = not is_a_class and any(position[4] for position in ran)
        for side, child in inner:
            path = conditions + code + side if isinstance(node, ast.If | ast.While) else conditions
            yield from self._pieces_of(child, node.lineno, function, path, is_passed_by)

    def _positions_in(self, node: Any, outer_line: int) -> list[list[int]]:
        """Return the executed source ranges (lines and columns) that lie within a syntax node."""
        start, end = [node.lineno, node.col_offset], [node.end_lineno, node.end_col_offset]
        positions = [
            position for line in range(start[0], end[0] + 1) for position in self._ran.get(line, ())
        ]
        if positions and positions[0][1] < 0:  # only lines are known, so not a branch within a line
            return [position for position in positions if position[0] != outer_line]
        return [
            position for position in positions if start <= position[:2] and position[2:4] <= end
        ]


def _split(node: ast.AST) -> tuple[list[ast.AST], list[tuple[str, ast.AST]]]:
    """Split a syntax node into its own parts, and the statements and branches nested in it.

    Each nested statement comes with the name of its AST field, such as "body" or "orelse".
    """
    if isinstance(node, ast.expr):
        return [node], list(_branches(node))
    outer_nodes, inner = list[ast.AST](), list[tuple[str, ast.AST]]()
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.stmt):
                inner.append((field, child))
            elif isinstance(child, ast.ExceptHandler | ast.match_case):
                inner += [(field, statement) for statement in child.body]
            elif isinstance(child, ast.AST):
                outer_nodes.append(child)
                inner += _branches(child)
    return ([node] if isinstance(node, ast.Expr) else outer_nodes), inner


def _branches(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Yield the parts of an expression that run only under a condition."""
    optional: list[ast.expr] = []
    if isinstance(node, ast.IfExp):
        optional = [node.body, node.orelse]
    elif isinstance(node, ast.BoolOp):
        optional = node.values[1:]
    for child in ast.iter_child_nodes(node):
        if child in optional:
            yield "", child
        else:
            yield from _branches(child)


def _names(nodes: Iterable[ast.AST]) -> frozenset[str]:
    """Return every variable and attribute name that appears in the given syntax nodes."""
    parts = (part for node in nodes for part in ast.walk(node))
    return frozenset(getattr(part, "id", "") or getattr(part, "attr", "") for part in parts) - {""}


def _may_change(nodes: Iterable[ast.AST]) -> frozenset[str]:
    """Return the Python names whose values the given syntax nodes may change.

    Those are the names that are assigned, deleted, or used in a call whose result is discarded.
    """

    def has_an_effect(part: Any) -> bool:
        """Say whether a node assigns, deletes, or is a call whose result is unused."""
        if isinstance(part, ast.Expr) and isinstance(part.value, ast.Call):
            return getattr(part.value.func, "id", "") != "print"
        return isinstance(getattr(part, "ctx", None), ast.Store | ast.Del)

    return _names(part for node in nodes for part in ast.walk(node) if has_an_effect(part))
