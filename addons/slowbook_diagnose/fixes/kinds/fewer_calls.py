"""Compile the model, so that it makes fewer calls to operators."""

from slowbook_diagnose.fixes.candidate import COMPILING, Candidate, Causes
from slowbook_diagnose.fixes.precondition import Precondition
from slowbook_diagnose.profile.measurements import Measurements


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    """Propose `torch.compile`, if small operators are a cause."""
    if not (found := causes.get("small_operators")):
        return []
    # CUDA graphs launch all of a compiled region's kernels at once.
    call = '.compile(mode="reduce-overhead")' if measured.recording.on_gpu else ".compile()"
    compiling = Candidate(
        COMPILING + " with CUDA graphs" * measured.recording.on_gpu,
        found.share,
        f"Call {call} on the model, where it is made.",
        write=lambda patch: patch.add_after_models("{}" + call),
        mends=(found.kind,),
        changes="rounding",
        preconditions=(Precondition("if later code copies, saves or hooks the compiled model"),),
        group=COMPILING,
    )
    return [compiling]
