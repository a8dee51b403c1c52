"""Memory is given back and asked for again in every step: page faults, or a GPU's allocator."""

from slowbook.diagnose.analysis.cause import Cause, Found, traced_cause
from slowbook.diagnose.analysis.measurements import Measurements


class Allocator(Cause):
    kind = "allocator"
    see_also = ("variable_size_convolution",)

    def weigh(self, measured: Measurements) -> Found | None:
        return traced_cause(measured, self.kind) or self.of_page_faults(measured)

    def of_page_faults(self, measured: Measurements) -> Found | None:
        faults = measured.evidence.faults
        if not faults or faults.counts[1] > faults.counts[0] / 2:
            return None
        # The system's time is added up over the threads, which may all have spent it at once.
        saved = (faults.seconds[0] - faults.seconds[1]) / measured.recording.threads
        return Found(
            self.kind,
            measured.share(saved),
            None,
            "taking freed memory from the system again",
            f"A step has {faults.counts[0]:,.0f} page faults, and {faults.counts[1]:,.0f} once "
            "glibc keeps the memory that is freed. The share is the system's time that this saved.",
            "run it with MALLOC_MMAP_MAX_=0 and MALLOC_TRIM_THRESHOLD_=4000000000 set",
        )
