"""Record the bundled notebooks in lib/slowbook/stock.json. Run it after changing one."""

import ast
import json
from contextlib import suppress

from slowbook import stock
from slowbook.book import catalog
from slowbook.records.findings import Named
from slowbook.store import write_atomically


def record() -> str:
    notebooks = map(catalog.read, catalog.BUNDLED.glob("*.ipynb"))
    recorded = {
        notebook.name: {
            "order": notebook.order,
            "opt_in": notebook.opt_in,
            "summary": notebook.summary,
            "reported": _reported(notebook),
            "workloads": catalog.workloads(notebook),
        }
        for notebook in sorted(notebooks, key=lambda notebook: (notebook.order, notebook.name))
    }
    return json.dumps(recorded, indent=2) + "\n"


def _reported(notebook: catalog.Notebook) -> Named | None:
    cells = json.loads(notebook.path.read_bytes())["cells"]
    sources = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    for call in (call for source in sources for call in _predict_calls(source)):
        given = {word.arg: word.value for word in call.keywords if word.arg}
        given |= {"threshold": call.args[0]} if call.args else {}
        values = {name: ast.literal_eval(value) for name, value in given.items()}
        return {"time_ratio": values.pop("ratio", None), "device": None, "url": None} | values
    return None


def _predict_calls(source: str) -> list[ast.Call]:
    with suppress(SyntaxError):  # a cell with magics
        calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
        return [call for call in calls if ast.unparse(call.func) == "run.predict"]
    return []


if __name__ == "__main__":
    write_atomically(stock.RECORD, record())
