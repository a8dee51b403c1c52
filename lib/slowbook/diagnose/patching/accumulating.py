"""Read a loop that accumulates gradients: its two passes, and what marks a step's last batch."""

import libcst as cst
from libcst import matchers

from slowbook.diagnose.patching import Unwritable
from slowbook.diagnose.patching.source import Source


def read(source: Source, forward: int, backward: int, update: int) -> tuple[list[cst.CSTNode], str]:
    """Return the statements from the forward pass to the backward one, and that condition."""
    first, last, stepping = (_chain(source, line) for line in (forward, backward, update))
    block = next((n for n in first if isinstance(n, cst.IndentedBlock) and n in last), None)
    loop = next((n for n in last if isinstance(n, cst.For | cst.While) and n in first), None)
    if block is None or loop is None:
        raise Unwritable("no loop holds both the forward and the backward pass")
    start, end = (block.body.index(_child(block, chain)) for chain in (first, last))
    passes = list[cst.CSTNode](block.body[start : end + 1])
    if loop in stepping:
        return passes, _test_before_update(source, stepping[: stepping.index(loop)], passes[0])
    counting = matchers.Call(matchers.Name("range"), [matchers.Arg()])
    if not (isinstance(loop, cst.For) and matchers.matches(loop.iter, counting)):
        raise Unwritable("nothing in that loop says which batch is the last")
    count = source.text(cst.ensure_type(loop.iter, cst.Call).args[0].value)
    if count.isdigit():
        return passes, f"{source.text(loop.target)} == {int(count) - 1}"
    return passes, f"{source.text(loop.target)} == {f'({count})' if ' ' in count else count} - 1"


def _chain(source: Source, line: int) -> list[cst.CSTNode]:
    statement = source.statement(line)
    return [statement, *source.around(statement)]


def _child(block: cst.IndentedBlock, chain: list[cst.CSTNode]) -> cst.CSTNode:
    return chain[chain.index(block) - 1]


def _test_before_update(source: Source, stepping: list[cst.CSTNode], first: cst.CSTNode) -> str:
    tests = [node for node in stepping if isinstance(node, cst.If)]
    if len(tests) != 1 or tests[0].body not in stepping or "\n" in source.text(tests[0].test):
        raise Unwritable("nothing in that loop says which batch is the last")
    # It will be asked before the forward pass, so it must already have its answer there.
    test = tests[0].test
    names = {source.text(each) for each in matchers.findall(test, matchers.Name())}
    assigning = matchers.AssignTarget() | matchers.AugAssign()
    for each in matchers.findall(source.module, assigning):
        if source.line(first) <= source.line(each) < source.line(test):
            assigned = matchers.findall(each.target, matchers.Name())  # type: ignore[attr-defined]
            if changed := names.intersection(map(source.text, assigned)) - {"self"}:
                raise Unwritable(
                    f"{min(changed)} is changed between the forward pass and the update"
                )
    return source.text(test)
