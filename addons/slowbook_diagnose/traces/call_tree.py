"""Merge call stacks and their shares of the time into a collapsible tree for the HTML report."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from slowbook.records.findings import Named

LEAST_SHARE = 0.005
PASSES_ON = 0.97  # a call shares a row with its only callee, if that takes this much of its time
Call = tuple[str, str]  # a name, and where it is or what it says


def tree(stacks: Iterable[tuple[Sequence[Call], float]]) -> list[Named]:
    """Merge call stacks, each with its share of the time, into a call tree.

    A stack lists its outermost call first. A node has `calls`, `share` and `children`.
    """
    below: dict[Call, list[tuple[Sequence[Call], float]]] = defaultdict(list)
    for stack, share in stacks:
        if stack:
            below[stack[0]].append((stack[1:], share))
    nodes = []
    for call, rest in below.items():
        if (share := sum(inner for _, inner in rest)) >= LEAST_SHARE:
            calls, children = [call], tree(rest)
            if len(children) == 1 and children[0]["share"] >= PASSES_ON * share:
                calls, children = calls + children[0]["calls"], children[0]["children"]
            nodes.append({"calls": calls, "share": share, "children": children})
    return sorted(nodes, key=lambda node: -node["share"])
