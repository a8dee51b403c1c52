"""Skip computing attention weights that are never used, so that torch uses fused attention."""

import functools

from slowbook.records.location import Location
from slowbook_diagnose.fixes.patching import Unwritable
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.fixes.precondition import Precondition
from slowbook_diagnose.fixes.proposal import Causes, Proposal
from slowbook_diagnose.profile.inside.switches import NoAttentionWeights
from slowbook_diagnose.profile.measurements import Measurements

RISK = "if later code reads those weights through a hook"


def propose(measured: Measurements, causes: Causes) -> list[Proposal]:
    """Propose `need_weights=False` for attention calls whose returned weights are never used."""
    if not (lines := measured.evidence.calls.weighing_lines):
        return []
    return [
        Proposal(
            "need_weights=False",
            sum(map(measured.breakdown.own_share, lines)),
            f"Pass need_weights=False at {', and at '.join(map(str, lines))}.",
            NoAttentionWeights(lines),
            functools.partial(write, lines),
            causes=("unused_work",),
            changes="rounding",
            preconditions=(Precondition(RISK, names="hook"),),
        )
    ]


def write(lines: list[Location], patch: Patch) -> None:
    """Add `need_weights=False` to the attention call on each line."""
    for line in lines:
        calls = [call for call in patch.calls(line, r"[\w\]]+") if call.gives_several_results]
        if len(calls) != 1:
            raise Unwritable("it is not clear which call on that line is the attention")
        calls[0].write("need_weights", "False", position=4)
