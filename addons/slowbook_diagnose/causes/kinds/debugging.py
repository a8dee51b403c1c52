"""Anomaly detection, a profiler or blocking launches were left on."""

from slowbook_diagnose.causes.cause import Found, Rule, largest
from slowbook_diagnose.profile.breakdown import MODEL
from slowbook_diagnose.profile.inside.evidence import PROFILER, DebugMode
from slowbook_diagnose.profile.measurements import Measurements


@Rule("debugging", phases=(*MODEL, "other"))
def debugging(measured: Measurements) -> Found | None:
    """Find the most costly debugging tool that was left on."""
    return largest(*(cost_of(measured, mode) for mode in measured.evidence.debugging))


def cost_of(measured: Measurements, mode: DebugMode) -> Found:
    """Return the share of the time that one debugging tool costs, as a cause of slowness."""
    if mode.ratio_without is None:
        share = measured.share(measured.step - (measured.gpu_busy_seconds or measured.step))
        text = "The host waits for each kernel, and the GPU is idle for that share of the time."
    else:
        share = measured.share(measured.total * (1 - mode.ratio_without))
        text = f"With it switched off, a step took {mode.ratio_without:.2f}× the time."
    if mode.name == PROFILER:  # starting, stopping and reading it are not switched off
        in_it = measured.breakdown.shares_by(lambda place: place.within, "other")
        handling = sum(in_it[name] for name in in_it if name.endswith("(torch profiler)"))
        share = max(share, handling + share * (1 - handling))
        text += f" Starting, stopping and reading it takes {handling:.0%} of the time."
    phases = ("other",) if mode.name == PROFILER else ()
    return Found(share, mode.turned_on_at, f"leaving {mode.name} on", text, phases=phases)
