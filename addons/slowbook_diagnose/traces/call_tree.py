"""From stacks with their shares to a tree that a page can open and close."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from slowbook.records.findings import Named

LEAST_SHARE = 0.005
PASSES_ON = 0.97  # a call whose one callee takes this much of it shares that one's row
Call = tuple[str, str]  # a name, and where it is or what it says


def tree(stacks: Iterable[tuple[Sequence[Call], float]]) -> list[Named]:
    """Merge stacks, outermost call first, into nodes with `calls`, `share` and `children`."""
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
