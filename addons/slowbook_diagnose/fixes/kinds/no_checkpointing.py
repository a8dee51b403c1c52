"""Turn gradient checkpointing off, where the activations fit in the memory that is free."""

import functools

from slowbook.records.location import Location
from slowbook_diagnose.causes.kinds.repeated_work import RECOMPUTING
from slowbook_diagnose.fixes.inside import switches
from slowbook_diagnose.fixes.patching import Unwritable
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.fixes.proposal import Causes, Proposal
from slowbook_diagnose.profile.measurements import Measurements

RISK = "A larger batch than those that were seen may no longer fit in memory."
_ITS_OWN_OPTIONS = ("use_reentrant", "preserve_rng_state")


def propose(measured: Measurements, causes: Causes) -> list[Proposal]:
    """Propose turning gradient checkpointing off, if the activations would fit in memory."""
    share = measured.breakdown.share_under(RECOMPUTING)
    if not (share and measured.has_room_for_activations):
        return []
    lines = measured.checkpointing_lines
    return [
        Proposal(
            "gradient checkpointing off",
            share,
            "Turn gradient checkpointing off.",
            None if lines else switches.NoCheckpointing(),
            functools.partial(write, lines),
            causes=("repeated_work",),
            risk=RISK,
        )
    ]


def write(lines: list[Location], patch: Patch) -> None:
    """Edit the source to turn off gradient checkpointing, at `checkpoint` calls or its setting."""
    for call in (call for line in lines for call in patch.calls(line, "checkpoint")):
        given = [
            argument
            for argument in call.node.args
            if getattr(argument.keyword, "value", "") not in _ITS_OWN_OPTIONS
        ]
        function, *rest = (call.source.text(argument).rstrip(", \n") for argument in given)
        call.source.replace(call.node, f"{function}({', '.join(rest)})")
    if lines:
        return
    enabling = patch.source().calls(None, "gradient_checkpointing_enable")
    if enabling:
        patch.source().remove_calls(enabling)
    elif "TrainingArguments" in patch.origins.settings:
        patch.set_for_trainer("TrainingArguments", "gradient_checkpointing", True, False)
    else:
        raise Unwritable("no line of yours turns it on")
