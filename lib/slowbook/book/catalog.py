"""Find notebooks, and read what they declare without running them."""

import ast
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from slowbook.book import parameters
from slowbook.errors import BadInput, nearest
from slowbook.records.findings import Named
from slowbook.store import require_writable

_STARTING = ("start", "slowbook.start")
_PACKAGE = Path(__file__).parent.parent
# Inside the package in a wheel; beside lib/ in a checkout.
BUNDLED = (_PACKAGE if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent.parent) / "notebooks"


@dataclass(frozen=True)
class Notebook:
    """A slowbook notebook on disk, with its parameters' defaults and validation rules."""

    path: Path
    name: str
    summary: str
    defaults: Named
    rules: Named
    budgets: Named
    order: float
    opt_in: bool  # left out of a bare `slowbook run`


def read(path: Path) -> Notebook:
    """Read a notebook's parameters, validation rules and time budgets without running it."""
    try:
        content = json.loads(path.read_bytes())
        cells = [(cell, "".join(cell["source"])) for cell in content["cells"]]
        code = [(cell, source) for cell, source in cells if cell["cell_type"] == "code"]
        tagged = [
            source for cell, source in code if "parameters" in cell["metadata"].get("tags", [])
        ]
        calls = [call for _, source in code for call in declared_calls(source, _STARTING)]
        if not (tagged and calls):
            raise ValueError("it needs a cell tagged parameters, and a call to start()")
        declared = calls[0]
        assigned = parameters.assignments(tagged[0])
        listing = content["metadata"].get("slowbook", {})
        title = next((source for cell, source in cells if source.startswith("# ")), "")
        return Notebook(
            path.absolute(),
            path.stem,
            summary=title.partition("\n")[0].lstrip("# ").rpartition(": ")[2],
            defaults={name: ast.literal_eval(value) for name, value in assigned.items()},
            rules=parameters.COMMON_RULES | declared.get("rules", {}),
            budgets=declared.get("budgets", {}),
            order=listing.get("order", 100),
            opt_in=listing.get("opt_in", False) or bool(content["metadata"].get("papermill")),
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInput(
            f"Cannot use {path} as a slowbook notebook: {error}. Parameters and rules must be "
            "plain values; `slowbook init` copies out notebooks to start from."
        ) from None


def bundled() -> list[Path]:
    """Return the paths of the bundled notebooks, except `start_here`, which only calls slowbook."""
    return [path for path in BUNDLED.glob("*.ipynb") if path.stem != "start_here"]


def available() -> dict[str, Notebook]:
    """Return the bundled notebooks and the user's own, by name.

    A copy in the working folder or in ./notebooks takes the place of the bundled notebook.
    """
    notebooks = {path.stem: read(path) for path in bundled()}
    copies = [Path(f"{name}.ipynb") for name in notebooks]
    for path in [*Path("notebooks").glob("*.ipynb"), *filter(Path.is_file, copies)]:
        try:
            notebooks[path.stem] = read(path)
        except BadInput:
            if path.stem in notebooks:  # other notebooks may have nothing to do with slowbook
                raise
    return dict(sorted(notebooks.items(), key=lambda item: (item[1].order, item[0])))


def select(names: list[str]) -> list[Notebook]:
    """Return the notebooks with these names or paths, or the default ones if `names` is empty."""
    known = available()
    if not names:
        return [notebook for notebook in known.values() if not notebook.opt_in]
    chosen = []
    for name in dict.fromkeys(names):
        stem = name.removesuffix(".ipynb")
        paths = (Path(f"{stem}.ipynb"), Path("notebooks", f"{stem}.ipynb"))
        if path := next(filter(Path.is_file, paths), None):
            chosen.append(read(path))
        elif stem in known:
            chosen.append(known[stem])
        else:
            raise BadInput(f"There is no notebook {name}. {nearest(Path(stem).name, known)}")
    return chosen


def workloads(notebook: Notebook) -> dict[str, str]:
    """Return the source of each `%%workload` cell, by name."""
    sources = ("".join(cell["source"]) for cell in json.loads(notebook.path.read_bytes())["cells"])
    matches = (re.match(r"%%workload (\w+)\n(.*)", source, re.DOTALL) for source in sources)
    return {match[1]: match[2] + "\n" for match in matches if match}


def copy_out(folder: Path) -> dict[Path, bool]:
    """Copy the bundled notebooks to a folder. Return whether each was written or already there."""
    require_writable(folder, "slowbook init DIR")
    folder.mkdir(parents=True, exist_ok=True)
    written = {}
    for source in sorted(BUNDLED.glob("*.ipynb")):
        target = folder / source.name
        written[target] = not target.exists()
        if written[target]:
            shutil.copyfile(source, target)
    return written


def declared_calls(source: str, functions: tuple[str, ...]) -> list[Named]:
    """Parse a cell's source, and return the arguments of each call to one of `functions`.

    Arguments are keyed by keyword, and the first positional argument by "". Each argument must be a
    literal, or a name to which the cell assigns a literal.
    """
    try:
        calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    except SyntaxError:  # a cell with magics
        return []
    assigned = parameters.assignments(source)

    def arguments(call: ast.Call) -> Named:
        """Return a call's literal arguments, by keyword."""
        given = {word.arg or "": word.value for word in call.keywords}
        given |= {"": call.args[0]} if call.args and isinstance(call.args[0], ast.Constant) else {}
        return {n: ast.literal_eval(assigned.get(ast.unparse(v), v)) for n, v in given.items()}

    return [arguments(call) for call in calls if ast.unparse(call.func) in functions]
