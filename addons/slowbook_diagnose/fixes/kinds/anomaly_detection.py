"""Turn anomaly detection off."""

import functools

from slowbook.records.location import Location
from slowbook_diagnose.causes.kinds.debugging import cost_of
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.fixes.proposal import Causes, Proposal
from slowbook_diagnose.profile.inside.evidence import ANOMALY
from slowbook_diagnose.profile.inside.switches import NoAnomaly
from slowbook_diagnose.profile.measurements import Measurements


def propose(measured: Measurements, causes: Causes) -> list[Proposal]:
    """Propose turning autograd's anomaly detection off, if it is on."""
    return [
        Proposal(
            "anomaly detection off",
            cost_of(measured, mode).share,
            f"Turn anomaly detection off, at {mode.turned_on_at}.",
            NoAnomaly(),
            functools.partial(write, mode.turned_on_at),
            causes=("debugging",),
        )
        for mode in measured.evidence.debugging
        if mode.name == ANOMALY
    ]


def write(turned_on_at: Location | None, patch: Patch) -> None:
    """Edit the call or the trainer setting that turns anomaly detection on."""
    if patch.calls(turned_on_at, "set_detect_anomaly|set_anomaly_enabled"):
        patch.call(turned_on_at, r"set_\w*anomaly\w*").set("mode", True, False, position=0)
    elif patch.calls(turned_on_at, "detect_anomaly"):
        call = patch.call(turned_on_at, "detect_anomaly")
        call.source.need_import("torch")
        call.source.replace(call.node, "torch.autograd.set_detect_anomaly(False)")
    else:
        patch.set_for_trainer("Trainer", "detect_anomaly", True, False)
