"""Do not record for a backward pass where a model is only evaluated."""

import functools

from slowbook.records.location import Location
from slowbook_diagnose.fixes.candidate import Candidate, Causes
from slowbook_diagnose.fixes.inside import switches
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.fixes.precondition import Precondition
from slowbook_diagnose.profile.measurements import Measurements


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    if not (line := measured.evidence.evaluation):
        return []
    return [
        Candidate(
            "torch.no_grad()",
            measured.account.share(
                "validation" if measured.recording.timeline.trains else "forward"
            ),
            f"Call the model under torch.no_grad(), at {line}.",
            switches.NoGradients(line),
            functools.partial(write, line),
            preconditions=(
                Precondition("if that line is also run to train", names=f"^{line.function}$"),
            ),
        )
    ]


def write(line: Location, patch: Patch) -> None:
    source = patch.source(line)
    source.need_import("torch")
    source.put_within(source.statement(line.line), "with torch.no_grad():")
