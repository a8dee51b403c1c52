"""Turn edits to a running notebook's earlier cells into code that can be run now.

Running such a cell again would reset all that it makes, such as a trained model. So only the
statements that changed are taken, and a changed method is put on the class that exists.
"""

import ast
import re
import textwrap

from slowbook_diagnose.fixes.patching import Unwritable


def statements_to_run(before: str, after: str) -> list[str]:
    """Return the statements that apply a cell's edit in a Jupyter kernel that already ran it.

    `before` and `after` are the cell's source without the edit and with it.
    """
    old = ast.parse(before).body
    known, lines = set(map(ast.dump, old)), after.splitlines()
    new = [node for node in ast.parse(after).body if ast.dump(node) not in known]
    kept = set(map(ast.dump, ast.parse(after).body))
    replaced = [node for node in old if ast.dump(node) not in kept]
    code = []
    for statement in new:
        if isinstance(statement, ast.ClassDef):
            code += _changed_methods(statement, replaced, lines)
        else:
            code.append(_text(statement, lines))
    for statement in (node for node in replaced if isinstance(node, ast.Assign | ast.AnnAssign)):
        code = _keeping_its_state(statement, before, code)
    return code


def _keeping_its_state(
    replaced: ast.Assign | ast.AnnAssign, cell: str, code: list[str]
) -> list[str]:
    """Adjust `code` so that rerunning an edited assignment loses no state, or raise Unwritable.

    Only a constant or a DataLoader may be assigned again. The loader keeps its current dataset.
    """
    target = replaced.targets[0] if isinstance(replaced, ast.Assign) else replaced.target
    name, call = ast.unparse(target), replaced.value
    if isinstance(call, ast.Constant):
        return code
    if not (isinstance(call, ast.Call) and ast.unparse(call.func).endswith("Loader")):
        raise Unwritable(f"it would make {name} again, and lose what that holds now")
    given = [
        *call.args[:1],
        *(keyword.value for keyword in call.keywords if keyword.arg == "dataset"),
    ]
    if not given or isinstance(given[0], ast.Name):
        return code
    dataset = ast.get_source_segment(cell, given[0]) or ""
    return [part.replace(dataset, f"{name}.dataset", 1) for part in code]


def _changed_methods(new: ast.ClassDef, replaced: list[ast.stmt], lines: list[str]) -> list[str]:
    """Return code that puts each changed method on the class that already exists."""
    classes = (node for node in replaced if isinstance(node, ast.ClassDef))
    known = {
        ast.dump(part)
        for class_node in classes
        if class_node.name == new.name
        for part in class_node.body
    }
    code = []
    for method in (part for part in new.body if ast.dump(part) not in known):
        if not (isinstance(method, ast.FunctionDef) and method.args.args):
            raise Unwritable(f"it would define {new.name} again, which its objects would not see")
        name = f"{new.name}_{method.name.strip('_')}"
        text = textwrap.dedent(_text(method, lines)).replace(f"def {method.name}", f"def {name}", 1)
        text = re.sub(r"\bsuper\(\)", f"super({new.name}, {method.args.args[0].arg})", text)
        code.append(f"{text}\n{new.name}.{method.name} = {name}")
    return code


def _text(statement: ast.stmt, lines: list[str]) -> str:
    """Return a statement's source, with its decorators."""
    first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", ())])
    return "\n".join(lines[first - 1 : statement.end_lineno])
