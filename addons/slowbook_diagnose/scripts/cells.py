"""Convert a notebook's cells to plain Python and back, keeping their line numbers."""

import ast
import difflib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from slowbook.errors import BadInput

_AROUND_CODE = re.compile(r"\A%%(time|timeit|capture|prun)\b.*")  # the cell runs once, as it is


def read(path: str) -> Any:
    """Read a notebook file, or raise BadInput."""
    import nbformat

    try:
        return nbformat.reads(Path(path).read_text("utf-8-sig"), as_version=4)
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise BadInput(f"Cannot read {path} as a notebook: {error}. Save it again.") from None


def to_run(notebook: Any) -> list[str]:
    """Return each cell as Python. Text cells, and statements that use slowbook, are left out."""
    ours: set[str] = set()
    sources = (cell.source if cell.cell_type == "code" else "" for cell in notebook.cells)
    return [_without_slowbook(as_python(source), ours) for source in sources]


def as_python(cell: str) -> str:
    """Convert a cell's magics to plain Python, keeping its line numbers."""
    from IPython.core.inputtransformer2 import TransformerManager

    transformer = TransformerManager()
    transformer.cleanup_transforms = []  # they would drop leading lines, and so renumber the rest
    return transformer.transform_cell(_AROUND_CODE.sub("", cell))


def with_its_magics(cell: str, python: str, edited: str) -> str:
    """Return a notebook cell with edits applied, and its IPython magics kept as they were typed.

    `python` is `cell` converted to plain Python, and `edited` is `python` after the edits. If the
    conversion changed the number of lines, `edited` is returned unchanged.
    """
    as_typed, before, after = (text.splitlines() for text in (cell, python, edited))
    if len(as_typed) != len(before):  # a magic spanned several lines
        return edited
    lines: list[str] = []
    for how, *places in difflib.SequenceMatcher(None, before, after, False).get_opcodes():
        lines += as_typed[places[0] : places[1]] if how == "equal" else after[places[2] : places[3]]
    return "\n".join(lines)


def _without_slowbook(cell: str, ours: set[str]) -> str:
    """Return a notebook cell with `pass` in place of each statement that uses slowbook.

    `ours` collects, from cell to cell, the names that are imported or computed from slowbook.
    """
    try:
        statements = ast.parse(cell).body if ours or "slowbook" in cell else []
    except (SyntaxError, ValueError):  # running the cell will report the error
        return cell
    lines = cell.encode().split(b"\n")  # columns are counted in bytes
    for statement in reversed(list(_using_slowbook(statements, ours))):
        first, last = statement.lineno - 1, (statement.end_lineno or 0) - 1
        before = lines[first][: statement.col_offset]
        after = lines[last][statement.end_col_offset :]
        lines[first : last + 1] = [before + b"pass" + after] + [b""] * (last - first)
    return b"\n".join(lines).decode()


def _using_slowbook(statements: Sequence[ast.AST], ours: set[str]) -> Iterator[Any]:
    """Yield the statements that use slowbook, looking inside loops and other blocks."""
    for statement in statements:
        parts = list(ast.iter_child_nodes(statement))
        blocks = [part for part in parts if isinstance(part, ast.stmt | ast.ExceptHandler)]
        nodes = [node for part in parts if part not in blocks for node in ast.walk(part)]
        names = [node for node in nodes if isinstance(node, ast.Name)]
        bound = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        imported = _imported_from_slowbook(statement)
        uses_ours = any(name.id in ours and name.id not in bound for name in names)
        if isinstance(statement, ast.stmt) and (imported or uses_ours):
            ours |= imported | bound
            yield statement
        elif not isinstance(statement, ast.FunctionDef | ast.ClassDef):  # their names are local
            ours -= bound
            yield from _using_slowbook(blocks, ours)


def _imported_from_slowbook(statement: ast.AST) -> set[str]:
    """Return the names that a statement imports from slowbook."""
    if isinstance(statement, ast.ImportFrom) and statement.module == "slowbook":
        import slowbook

        names = {alias.asname or alias.name for alias in statement.names}
        return set(slowbook.__all__) if "*" in names else names
    if isinstance(statement, ast.Import) and [e.name for e in statement.names] == ["slowbook"]:
        return {statement.names[0].asname or "slowbook"}
    return set()
