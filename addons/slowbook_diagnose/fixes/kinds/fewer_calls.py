"""Compile the model, so that it makes fewer calls to operators."""

from slowbook_diagnose.fixes.precondition import Precondition
from slowbook_diagnose.fixes.proposal import COMPILING, Causes, Proposal
from slowbook_diagnose.profile.measurements import Measurements


def propose(measured: Measurements, causes: Causes) -> list[Proposal]:
    """Propose `torch.compile`, if the job is slowed by many small operator calls."""
    if not (cause := causes.get("small_operators")):
        return []
    # CUDA graphs launch all of a compiled region's kernels at once.
    call = '.compile(mode="reduce-overhead")' if measured.recording.on_gpu else ".compile()"
    compiling = Proposal(
        COMPILING + (" with CUDA graphs" if measured.recording.on_gpu else ""),
        cause.share,
        f"Call {call} on the model, where it is made.",
        write=lambda patch: patch.add_after_models("{}" + call),
        causes=(cause.kind,),
        changes="rounding",
        preconditions=(Precondition("if later code copies, saves or hooks the compiled model"),),
        group=COMPILING,
    )
    return [compiling]
