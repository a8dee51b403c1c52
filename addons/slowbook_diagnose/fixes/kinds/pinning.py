"""Pin batches, and copy them to the GPU without blocking."""

import functools

from slowbook.records.location import Location
from slowbook_diagnose.fixes.kinds import loader_settings
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.fixes.proposal import Causes, Proposal
from slowbook_diagnose.profile.measurements import Measurements


def propose(measured: Measurements, causes: Causes) -> list[Proposal]:
    """Propose `pin_memory=True` and non-blocking copies, if copies to the GPU slow the job."""
    cause, traced = causes.get("transfer"), measured.breakdown.traced
    if not (cause and traced and measured.loader) or measured.loader.pin_memory:
        return []
    pinning = loader_settings.proposal(measured, {"pin_memory": True}, cause.share)
    copying = (charge.location for charge in traced.charges if charge.cause == cause.kind)
    lines = list(dict.fromkeys(filter(None, copying)))
    editing = functools.partial(write, measured, lines)
    return [pinning._replace(write=editing, group="", causes=(cause.kind,))]


def write(measured: Measurements, lines: list[Location], patch: Patch) -> None:
    """Add `pin_memory=True` to the loader, and `non_blocking=True` to the copies."""
    loader_settings.write(measured, {"pin_memory": True}, patch)
    for at in (location for location in lines if not location.in_library):
        for call in patch.calls(at, "to|cuda"):
            # A copy back to the host that does not block could be read before it is done.
            if "cpu" not in call.source.text(call.node):
                call.write("non_blocking", "True")
