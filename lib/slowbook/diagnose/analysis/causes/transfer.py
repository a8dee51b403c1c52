"""Batches are copied to the GPU while it could be working."""

from slowbook.diagnose.analysis.cause import Cause, Found
from slowbook.diagnose.analysis.measurements import Measurements, busiest


class Transfer(Cause):
    kind = "transfer"
    see_also = ("missing_prefetch",)

    def weigh(self, measured: Measurements) -> Found | None:
        if not (evidence := measured.evidence.gpu_copies):
            return None
        return Found(
            self.kind,
            measured.share(measured.quiet_step * (1 - evidence.on_device)),
            busiest(evidence.lines or measured.lines("forward")),
            "copying batches to the GPU",
            f"With its batch on the device, a step took {evidence.on_device:.2f}× the time.",
            "copy less, or copy ahead with non_blocking=True",
        )
