"""Turn anomaly detection off."""

import functools

from slowbook.diagnose.analysis.causes.debugging import cost_of
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.evidence import ANOMALY
from slowbook.diagnose.fixes.candidate import Candidate, Causes
from slowbook.diagnose.patching.patch import Patch
from slowbook.diagnose.probe import switches
from slowbook.records.location import Location


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    return [
        Candidate(
            "anomaly detection off",
            cost_of(measured, mode).share,
            f"Turn anomaly detection off, at {mode.turned_on_at}.",
            switches.NoAnomaly(),
            functools.partial(write, mode.turned_on_at),
            mends=("debugging",),
        )
        for mode in measured.evidence.debugging
        if mode.name == ANOMALY
    ]


def write(turned_on_at: Location | None, patch: Patch) -> None:
    if patch.calls(turned_on_at, "set_detect_anomaly|set_anomaly_enabled"):
        patch.call(turned_on_at, r"set_\w*anomaly\w*").set("mode", True, False, position=0)
    elif patch.calls(turned_on_at, "detect_anomaly"):
        call = patch.call(turned_on_at, "detect_anomaly")
        call.source.need_import("torch")
        call.source.replace(call.node, "torch.autograd.set_detect_anomaly(False)")
    else:
        patch.set_for_trainer("Trainer", "detect_anomaly", True, False)
