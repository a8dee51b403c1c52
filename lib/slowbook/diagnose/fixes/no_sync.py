"""Do not all-reduce gradients that are still being accumulated."""

import functools

from slowbook.diagnose.analysis.causes.communication import Communication
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.evidence import (
    Accumulation,
)
from slowbook.diagnose.fixes.candidate import Candidate, Causes
from slowbook.diagnose.patching import Unwritable, accumulating
from slowbook.diagnose.patching.patch import Patch
from slowbook.diagnose.probe import switches


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    accumulation = measured.evidence.ddp and measured.evidence.ddp.accumulation
    if not (accumulation and (found := Communication().of_accumulation(measured))):
        return []
    return [
        Candidate(
            "no_sync() on all but a step's last batch",
            found.share,
            f"At {found.where}, {found.remedy}.",
            switches.NoSync(accumulation.batches),
            functools.partial(write, accumulation),
            mends=(found.kind,),
            changes="rounding",
        )
    ]


def write(lines: Accumulation, patch: Patch) -> None:
    _, model, forward, backward, update = lines
    if not (model and forward and backward and update):
        raise Unwritable("the loop that accumulates is not in one function of yours")
    source = patch.source(forward)
    passes, is_last = accumulating.read(source, forward.line, backward.line, update.line)
    source.need_import("contextlib")
    for number, statement in enumerate(passes):
        header = f"with contextlib.nullcontext() if {is_last} else {model}.no_sync():"
        source.put_within(statement, None if number else header)
