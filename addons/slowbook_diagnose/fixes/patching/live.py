"""Turn edits to a running notebook's earlier cells into code that can be run now.

Running such a cell again would reset all that it makes, such as a trained model. So only the
statements that changed are taken, and a changed method is put on the class that exists.
"""

import ast
import re
import textwrap

from slowbook_diagnose.fixes.patching import Unwritable


def statements_to_run(before: str, after: str) -> list[str]:
    """Return the statements that give a kernel which has run `before` the effect of `after`."""
    old = ast.parse(before).body
    known, lines = set(map(ast.dump, old)), after.splitlines()
    new = [each for each in ast.parse(after).body if ast.dump(each) not in known]
    kept = set(map(ast.dump, ast.parse(after).body))
    replaced = [each for each in old if ast.dump(each) not in kept]
    code = []
    for statement in new:
        if isinstance(statement, ast.ClassDef):
            code += _changed_methods(statement, replaced, lines)
        else:
            code.append(_text(statement, lines))
    for statement in (each for each in replaced if isinstance(each, ast.Assign | ast.AnnAssign)):
        code = _keeping_its_state(statement, before, code)
    return code


def _keeping_its_state(
    replaced: ast.Assign | ast.AnnAssign, cell: str, code: list[str]
) -> list[str]:
    """Return the code for a changed assignment, or raise if rerunning it would lose state.

    Only a loader may be made again, and it keeps the dataset that it has now.
    """
    target = replaced.targets[0] if isinstance(replaced, ast.Assign) else replaced.target
    name, call = ast.unparse(target), replaced.value
    if isinstance(call, ast.Constant):
        return code
    if not (isinstance(call, ast.Call) and ast.unparse(call.func).endswith("Loader")):
        raise Unwritable(f"it would make {name} again, and lose what that holds now")
    given = [*call.args[:1], *(each.value for each in call.keywords if each.arg == "dataset")]
    if not given or isinstance(given[0], ast.Name):
        return code
    dataset = ast.get_source_segment(cell, given[0]) or ""
    return [each.replace(dataset, f"{name}.dataset", 1) for each in code]


def _changed_methods(new: ast.ClassDef, replaced: list[ast.stmt], lines: list[str]) -> list[str]:
    """Return code that puts each changed method on the class that already exists."""
    classes = (each for each in replaced if isinstance(each, ast.ClassDef))
    known = {ast.dump(part) for each in classes if each.name == new.name for part in each.body}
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
    first = min(each.lineno for each in [statement, *getattr(statement, "decorator_list", ())])
    return "\n".join(lines[first - 1 : statement.end_lineno])
