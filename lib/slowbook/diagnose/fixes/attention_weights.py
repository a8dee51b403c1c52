"""Do not make attention weights that are dropped. torch then uses its fused attention."""

import functools

from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.fixes.candidate import Candidate, Causes
from slowbook.diagnose.fixes.precondition import Precondition
from slowbook.diagnose.patching import Unwritable
from slowbook.diagnose.patching.patch import Patch
from slowbook.diagnose.probe import switches
from slowbook.records.location import Location

RISK = "if later code reads those weights through a hook"


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    if not (lines := measured.evidence.calls.weighing_lines):
        return []
    return [
        Candidate(
            "need_weights=False",
            sum(map(measured.account.own_share, lines)),
            f"Pass need_weights=False at {', and at '.join(map(str, lines))}.",
            switches.NoAttentionWeights(lines),
            functools.partial(write, lines),
            mends=("unused_work",),
            changes="rounding",
            preconditions=(Precondition(RISK, names="hook"),),
        )
    ]


def write(lines: list[Location], patch: Patch) -> None:
    for line in lines:
        calls = [each for each in patch.calls(line, r"[\w\]]+") if each.gives_several_results]
        if len(calls) != 1:
            raise Unwritable("it is not clear which call on that line is the attention")
        calls[0].write("need_weights", "False", position=4)
