"""A patch to a notebook's cells: its diff, a patched copy, and how to apply it."""

import difflib

import nbformat

from slowbook.store import Run, write_atomically
from slowbook_diagnose.scripts import cells
from slowbook_diagnose.scripts.inside.target import JobTarget

Changed = dict[int, tuple[str, str]]  # by a cell's number: its text before, and after


def diff(target: JobTarget, changed: Changed) -> str:
    """Return a unified diff of the changed cells."""
    lines: list[str] = []
    for number, texts in changed.items():
        old, new = (text.splitlines() for text in texts)
        name = _name(target, number)
        lines += difflib.unified_diff(old, new, name, name, lineterm="")
    return "".join(f"{line}\n" for line in lines)


def save_copy(target: JobTarget, changed: Changed, run: Run) -> None:
    """Save a patched copy of the notebook. Only its owner can read it, as it may hold secrets."""
    if target.copy or not changed:
        return
    notebook = cells.read(target.path)
    for number, (_, text) in changed.items():
        notebook.cells[number - 1].update(source=text, outputs=[], execution_count=None)
    write_atomically(run.fixed_notebook_path, nbformat.writes(notebook))
    run.fixed_notebook_path.chmod(0o600)


def how_to_apply(target: JobTarget, changed: Changed, copy_path: str) -> list[str]:
    """Return the sentences that say how to apply a patch to a notebook."""
    if not target.copy:
        names = " and ".join(_name(target, number) for number in changed)
        return [f"A copy of the notebook, with {names} changed, is {copy_path}"] if changed else []
    sentences = [
        "Run the code that is handed back: it has every change to your cells, as measured."
    ]
    last = None if target.function else len(target.cells or ())
    if earlier := [_name(target, number) for number in changed if number != last]:
        sentences.append(
            f"To keep the fix after a restart, edit {' and '.join(earlier)} as the diff shows. "
            "Do not run that again now: it would reset what it makes."
        )
    return sentences if changed else []


def _name(target: JobTarget, number: int) -> str:
    """Return a cell's name as the user sees it, such as "cell [3]"."""
    if target.copy:
        return f"cell [{number}]"
    shown = cells.read(target.path).cells[number - 1].get("execution_count")
    return f"cell {number}" + (f" (saved as [{shown}])" if shown else "")
