"""A patch to a notebook's cells: its diff, a patched copy, and what running them again resets."""

import ast
import difflib

import nbformat

from slowbook.launch import cells
from slowbook.records.messages import Target
from slowbook.store import Run, write_atomically

Changed = dict[int, tuple[str, str]]  # by a cell's number: its text before, and after


def diff(target: Target, changed: Changed) -> str:
    lines: list[str] = []
    for number, texts in changed.items():
        old, new = (text.splitlines() for text in texts)
        name = _name(target, number)
        lines += difflib.unified_diff(old, new, name, name, lineterm="")
    return "".join(f"{line}\n" for line in lines)


def save_copy(target: Target, changed: Changed, run: Run) -> None:
    """It has the user's own text, secrets and all, so only they can read it."""
    if target.copy or not changed:
        return
    notebook = cells.read(target.path)
    for number, (_, text) in changed.items():
        notebook.cells[number - 1].update(source=text, outputs=[], execution_count=None)
    write_atomically(run.fixed_notebook_path, nbformat.writes(notebook))
    run.fixed_notebook_path.chmod(0o600)


def applying(target: Target, changed: Changed, copy_path: str) -> list[str]:
    if not target.copy:
        names = " and ".join(_name(target, number) for number in changed)
        return [f"A copy of the notebook, with {names} changed, is {copy_path}"] * bool(changed)
    last = None if target.function else len(target.cells or ())
    return [
        f"Run {_name(target, number)} as it is changed here."
        if number == last
        else f"Change {_name(target, number)}, and run it again. {_resets(text)}".strip()
        for number, (_, text) in changed.items()
    ]


def _name(target: Target, number: int) -> str:
    if target.copy:
        return f"cell [{number}]"
    shown = cells.read(target.path).cells[number - 1].get("execution_count")
    return f"cell {number}" + f" (saved as [{shown}])" * bool(shown)


def _resets(cell: str) -> str:
    statements = ast.parse(cells.as_python(cell)).body
    made = [
        name.id
        for each in statements
        if isinstance(each, ast.Assign | ast.AnnAssign) and not isinstance(each.value, ast.Constant)
        for name in ast.walk(each)
        if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)
    ]
    classes = [each.name for each in statements if isinstance(each, ast.ClassDef)]
    said = f"That makes {', '.join(dict.fromkeys(made))} anew, and what they hold now is lost. "
    kept = f"An object of {' or '.join(classes)} keeps the old code until it is made again."
    return said * bool(made) + kept * bool(classes)
