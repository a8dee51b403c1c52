"""The host reads values back from the GPU, and so cannot queue work ahead of it."""

from slowbook.diagnose.analysis.cause import Cause, Found
from slowbook.diagnose.analysis.measurements import Measurements, busiest
from slowbook.quantities import seconds


class Sync(Cause):
    kind = "sync"
    see_also = ("operator_rewrites",)
    explains = ("bookkeeping", "small_operators")

    def weigh(self, measured: Measurements) -> Found | None:
        evidence = measured.evidence.gpu_reads
        if not (evidence and evidence.lines and measured.gpu_busy_seconds):
            return None
        # With no reads, the host and the GPU would work at once, and the slower would set the pace.
        host = evidence.step_seconds - evidence.blocked_seconds
        return Found(
            self.kind,
            measured.share(evidence.step_seconds - max(host, measured.gpu_busy_seconds)),
            busiest(evidence.lines),
            "reading values back from the GPU",
            f"A step takes {seconds(evidence.step_seconds)}. The host works for {seconds(host)} of "
            f"it and the GPU for {seconds(measured.gpu_busy_seconds)}, but they take turns.",
            "keep the value on the GPU, and read it every hundred steps or so",
        )
