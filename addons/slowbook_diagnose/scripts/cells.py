"""Convert a notebook's cells to plain Python and back, keeping their line numbers."""

import ast
import difflib
import re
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
    """Return each cell as Python. Text cells, and statements that use slowbook, become empty."""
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
    """Return a notebook cell with blank lines in place of the statements that use slowbook.

    `ours` collects, from cell to cell, the names that are imported or computed from slowbook.
    """
    try:
        statements = ast.parse(cell).body if ours or "slowbook" in cell else []
    except (SyntaxError, ValueError):  # running the cell will report the error
        return cell
    lines = cell.split("\n")
    for statement in statements:
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        bound = {alias.id for alias in names if isinstance(alias.ctx, ast.Store)}
        imported = _imported_from_slowbook(statement)
        if imported or any(alias.id in ours and alias.id not in bound for alias in names):
            ours |= imported | bound
            for number in range(statement.lineno - 1, statement.end_lineno or 0):
                lines[number] = ""
        else:
            ours -= bound
    return "\n".join(lines)


def _imported_from_slowbook(statement: ast.stmt) -> set[str]:
    """Return the names that a statement imports from slowbook."""
    if isinstance(statement, ast.ImportFrom) and statement.module == "slowbook":
        import slowbook

        names = {alias.asname or alias.name for alias in statement.names}
        return set(slowbook.__all__) if "*" in names else names
    if isinstance(statement, ast.Import) and [e.name for e in statement.names] == ["slowbook"]:
        return {statement.names[0].asname or "slowbook"}
    return set()
