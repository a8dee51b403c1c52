"""The CPU computes on denormal numbers, which is slow."""

from slowbook.diagnose.analysis.cause import Cause, Found
from slowbook.diagnose.analysis.measurements import Measurements


class Precision(Cause):
    kind = "precision"
    explains = ("small_operators", "optimizer", "growth")
    least_share = 0.12

    def weigh(self, measured: Measurements) -> Found | None:
        if not (flushed := measured.evidence.denormals):
            return None
        told = (
            f"With torch.set_flush_denormal(True) at step {flushed.step:,}, a step took "
            f"{flushed.time_ratio:.2f}× the time."
        )
        share = measured.share(measured.step * (1 - flushed.time_ratio))
        return Found(self.kind, share, flushed.where, "computing on denormal numbers", told)
