"""The CPU computes on denormal numbers, which is slow."""

from slowbook.diagnose.analysis.cause import Found, Rule
from slowbook.diagnose.analysis.measurements import Measurements


@Rule("precision", least_share=0.12, explains=("small_operators", "optimizer", "growth"))
def denormals(measured: Measurements) -> Found | None:
    if not (flushed := measured.evidence.denormals):
        return None
    told = (
        f"With torch.set_flush_denormal(True) at step {flushed.step:,}, a step took "
        f"{flushed.time_ratio:.2f}× the time."
    )
    share = measured.share(measured.step * (1 - flushed.time_ratio))
    return Found(share, flushed.where, "computing on denormal numbers", told)
