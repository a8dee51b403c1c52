"""Have each call do more: by compiling, or with a larger batch."""

from slowbook_diagnose.fixes.candidate import AS_IT_IS, COMPILING, Candidate, Causes
from slowbook_diagnose.fixes.inside import switches
from slowbook_diagnose.fixes.precondition import Precondition
from slowbook_diagnose.profile.measurements import Measurements


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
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
    loader = measured.loader
    if not (loader and loader.batch_size and (loader.batches or 0) > 2):
        return [compiling]
    larger = Candidate(
        f"batch_size={2 * loader.batch_size}",
        found.share / 2,
        "The learning rate may need to change with it.",
        switches.LargerBatch(2),
        changes="behaviour",
        against=AS_IT_IS,
        work=2,
    )
    return [compiling, larger]
