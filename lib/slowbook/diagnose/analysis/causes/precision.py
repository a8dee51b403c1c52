"""Denormal numbers, float64 by accident, or a type that the device only emulates."""

from slowbook.diagnose.analysis.account import MODEL
from slowbook.diagnose.analysis.cause import Cause, Found
from slowbook.diagnose.analysis.measurements import Measurements


class Precision(Cause):
    kind = "precision"
    explains = ("small_operators", "optimizer", "growth")
    least_share = 0.12

    def weigh(self, measured: Measurements) -> Found | None:
        if not (evidence := measured.evidence.precision):
            return None
        what, where, ratio, age = evidence
        if what == "denormal":
            told = f"With them flushed to zero at step {age:,}, a step took {ratio:.2f}× the time."
            remedy = "call torch.set_flush_denormal(True) before the job's first computation"
            share = measured.share(measured.step * (1 - ratio))
            return Found(self.kind, share, where, "computing on denormal numbers", told, remedy)
        told = f"In float32, its largest operators took {ratio:.2f}× the time."
        remedy = (
            "use float32, unless the extra digits are needed; NumPy's arrays default to float64"
        )
        if what != "float64":
            remedy = f"use float32 on this device, which has no fast kernels for {what}"
        share = measured.account.share(*MODEL) * (1 - ratio)
        return Found(self.kind, share, where, f"computing in {what}", told, remedy)
