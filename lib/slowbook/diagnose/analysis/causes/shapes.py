"""Each new shape of input is planned, tuned or compiled for afresh."""

import statistics

from slowbook.diagnose.analysis.cause import Cause, Found
from slowbook.diagnose.analysis.measurements import Measurements, busiest
from slowbook.quantities import count


class Shapes(Cause):
    kind = "shapes"
    explains = ("small_operators",)
    see_also = ("variable_size_convolution",)

    def weigh(self, measured: Measurements) -> Found | None:
        if not measured.evidence.replay:
            return None
        again = (
            statistics.fmean(each.again for each in measured.evidence.replay) / measured.replayed
        )
        compiled = f", and {count(measured.recompiles, 'recompile')}" if measured.recompiles else ""
        caveat = (
            f"The share for shapes includes {measured.recompiles} recompiles, which end in time. "
            "Try torch.compile(dynamic=True)."
        )
        return Found(
            self.kind,
            measured.share(measured.planning + measured.compiling),
            busiest(measured.lines("forward")),
            "planning or compiling for new shapes",
            f"{count(measured.recording.distinct_shapes, 'batch shape')} in "
            f"{len(measured.recording.steps)} steps{compiled}. A step run again on the same shapes "
            f"took {again:.2f}× the time.",
            "pad or bucket the inputs to a few shapes",
            caveats={"recompiles": caveat} if measured.recompiles else {},
        )
