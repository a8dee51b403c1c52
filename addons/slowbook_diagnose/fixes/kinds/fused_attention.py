"""Have a model of Hugging Face's use fused attention, where the job asks for the eager form."""

from slowbook_diagnose.fixes.candidate import Candidate, Causes
from slowbook_diagnose.fixes.patching import Unwritable
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.fixes.precondition import Precondition
from slowbook_diagnose.profile.measurements import Measurements

RISK = "if later code reads the attention weights, which the fused form does not make"


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    if not (found := causes.get("attention")):
        return []
    return [
        Candidate(
            'attn_implementation="sdpa"',
            found.share,
            'Pass attn_implementation="sdpa" where the model is made.',
            write=write,
            mends=(found.kind,),
            changes="rounding",
            preconditions=(Precondition(RISK, names="attentions"),),
        )
    ]


def write(patch: Patch) -> None:
    lines = [at for model in patch.origins.models for at in model]
    calls = [
        call for at in lines for call in patch.calls(at, r"\w+") if call.code("attn_implementation")
    ]
    if not calls:
        raise Unwritable("no line of yours chooses the model's attention")
    calls[0].set("attn_implementation", "eager", "sdpa")
