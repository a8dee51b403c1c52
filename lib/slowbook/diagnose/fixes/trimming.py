"""Only measured: what the author would gain by padding each batch to its own longest row."""

from slowbook.diagnose.analysis.causes.padding import Padding
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.evidence import LEAST_TRIMMABLE
from slowbook.diagnose.fixes.candidate import Candidate, Causes
from slowbook.diagnose.probe import switches


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    found, filler = causes.get(Padding.kind), measured.evidence.padding
    if not (found and filler and measured.loader):
        return []
    if 1 - filler.longest / filler.width < LEAST_TRIMMABLE:
        return []
    change, switch = "trimming the filler from real batches", switches.Trimmed()
    return [Candidate(change, found.share, "", switch, mends=(found.kind,), is_for_author=True)]
