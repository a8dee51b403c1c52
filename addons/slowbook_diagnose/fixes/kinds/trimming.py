"""Only measured: what the author would gain by padding each batch to its own longest row."""

from slowbook_diagnose.fixes.candidate import Candidate, Causes
from slowbook_diagnose.fixes.inside import switches
from slowbook_diagnose.profile.inside.evidence import LEAST_TRIMMABLE
from slowbook_diagnose.profile.measurements import Measurements


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    found, filler = causes.get("padding"), measured.evidence.padding
    if not (found and filler and measured.loader):
        return []
    if 1 - filler.longest / filler.width < LEAST_TRIMMABLE:
        return []
    return [
        Candidate(
            "each batch padded only to its longest row",
            found.share,
            "That was measured by trimming the filler from real batches.",
            switches.Trimmed(),
            mends=(found.kind,),
            changes="behaviour",
            instead_of="how the batches are made, which only you can write",
        )
    ]
