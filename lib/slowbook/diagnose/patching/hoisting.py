"""Move an assignment that gives the same value in each turn to just before its loop."""

import libcst as cst
from libcst import matchers

from slowbook.diagnose.patching import Unwritable
from slowbook.diagnose.patching.source import Source

_ASSIGNING = matchers.AssignTarget() | matchers.AugAssign() | matchers.For() | matchers.NamedExpr()


def hoist(source: Source, line: int) -> None:
    statement = source.statement(line)
    assignment = statement.body[0]
    if not isinstance(assignment, cst.Assign) or "\n" in source.text(statement):
        raise Unwritable("that line does more than give a name to that result")
    _, owner, *outer = source.around(statement)
    header = ""
    if isinstance(owner, cst.With) and source.text(owner.items[0]).endswith("no_grad()"):
        header = f"with {', '.join(source.text(each.item) for each in owner.items)}:"
    loop = outer[1] if header and outer[1:] else owner
    if not isinstance(loop, cst.For | cst.While):
        raise Unwritable("the loop that repeats it is not directly around that line")
    targets = [
        each.target  # type: ignore[attr-defined]
        for each in matchers.findall(loop, _ASSIGNING)
        if each not in assignment.targets
    ]
    changed = {name for target in targets for name in _names(source, target)}
    if clash := changed & _names(source, assignment):
        raise Unwritable(f"that loop gives {min(clash)} other values")
    code = source.text(statement)
    source.add_before(loop, f"{header}\n{source.module.default_indent}{code}" if header else code)
    is_alone = header and len(owner.body.body) == 1  # type: ignore[attr-defined]
    source.remove(owner if is_alone else statement)


def _names(source: Source, node: cst.CSTNode) -> set[str]:
    return {source.text(each) for each in matchers.findall(node, matchers.Name())} - {"self"}
