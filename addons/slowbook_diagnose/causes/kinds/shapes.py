"""Each new shape of input is planned, tuned or compiled for afresh."""

import statistics

from slowbook.quantities import count
from slowbook_diagnose.causes.cause import Found, Rule
from slowbook_diagnose.profile.measurements import Measurements, busiest


@Rule(
    "shapes",
    phases=("forward", "backward"),
    see_also=("variable_size_convolution", "compile_recompiles"),
)
def shapes(measured: Measurements) -> Found | None:
    """Find the time spent choosing kernels or recompiling for new input shapes."""
    if not measured.evidence.replay:
        return None
    again = (
        statistics.fmean(replay.again for replay in measured.evidence.replay) / measured.replayed
    )
    recompiles = count(measured.recompiles, "recompile")
    compiled = f", and {recompiles}, which a longer run may outgrow" if measured.recompiles else ""
    return Found(
        measured.share(measured.planning + measured.compiling),
        busiest(measured.lines("forward")),
        "planning or compiling for new shapes",
        f"{count(measured.recording.distinct_shapes, 'batch shape')} in "
        f"{len(measured.recording.steps)} steps{compiled}. A step run again on the same shapes "
        f"took {again:.2f}× the time.",
    )
