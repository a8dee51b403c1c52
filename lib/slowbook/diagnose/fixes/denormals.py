"""Flush denormal numbers to zero."""

from slowbook.diagnose.analysis.causes.precision import Precision
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.fixes.candidate import Candidate, Causes
from slowbook.diagnose.patching.patch import Patch

LINE = "torch.set_flush_denormal(True)"


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    found, numbers = causes.get(Precision.kind), measured.evidence.precision
    if not (found and numbers and numbers.what == "denormal"):
        return []
    return [
        Candidate(
            LINE,
            found.share,
            f"Put {LINE} after the imports.",
            # It has no switch: threads that have started keep their own setting.
            write=write,
            mends=(found.kind,),
            removes=found.kind,
            changes="rounding",
            age=numbers.age,
        )
    ]


def write(patch: Patch) -> None:
    patch.source().add_after_imports(LINE)
