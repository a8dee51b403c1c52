"""Turn gradient checkpointing off, where the activations fit in the memory that is free."""

import functools
from collections.abc import Iterator

from slowbook.diagnose.analysis.causes.repeated_work import RECOMPUTING, RepeatedWork
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.fixes.candidate import Candidate, Causes
from slowbook.diagnose.fixes.reliance import Reliance
from slowbook.diagnose.patching import Unwritable
from slowbook.diagnose.patching.patch import Patch
from slowbook.diagnose.probe import switches
from slowbook.records.location import Location

RISK = "if a later batch is several times as large as those that were seen"
_ITS_OWN_OPTIONS = ("use_reentrant", "preserve_rng_state")


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    if not (share := measured.account.share_under(RECOMPUTING)):
        return []

    def too_large(_: object) -> Iterator[str]:
        if not measured.has_room_for_activations:
            needed = measured.evidence.calls.saved_bytes / 2**30
            yield f"the activations, of up to {needed:.2g} GiB, may not fit in the free memory"

    lines = measured.checkpointing_lines
    return [
        Candidate(
            "gradient checkpointing off",
            share,
            "Turn gradient checkpointing off. The job then needs more memory.",
            None if lines else switches.NoCheckpointing(),
            functools.partial(write, lines),
            mends=(RepeatedWork.kind,),
            relies_on=(Reliance(RISK, too_large),),
        )
    ]


def write(lines: list[Location], patch: Patch) -> None:
    for call in (call for line in lines for call in patch.calls(line, "checkpoint")):
        given = [
            each
            for each in call.node.args
            if getattr(each.keyword, "value", "") not in _ITS_OWN_OPTIONS
        ]
        function, *rest = (call.source.text(each).rstrip(", \n") for each in given)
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
