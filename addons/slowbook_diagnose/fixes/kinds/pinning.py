"""Pin batches, and copy them to the GPU without blocking."""

import functools

from slowbook.records.location import Location
from slowbook_diagnose.fixes.candidate import Candidate, Causes
from slowbook_diagnose.fixes.kinds import loader_settings
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.profile.measurements import Measurements


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    """Propose pinned memory, if copies to the GPU are a cause."""
    found, traced = causes.get("transfer"), measured.account.traced
    if not (found and traced and measured.loader) or measured.loader.pin_memory:
        return []
    pinning = loader_settings.candidate(measured, {"pin_memory": True}, found.share)
    copying = (each.location for each in traced.charges if each.cause == found.kind)
    lines = list(dict.fromkeys(filter(None, copying)))
    editing = functools.partial(write, measured, lines)
    return [pinning._replace(write=editing, group="", mends=(found.kind,))]


def write(measured: Measurements, lines: list[Location], patch: Patch) -> None:
    """Add `pin_memory=True` to the loader, and `non_blocking=True` to the copies."""
    loader_settings.write(measured, {"pin_memory": True}, patch)
    for at in (each for each in lines if not each.in_library):
        for call in patch.calls(at, "to|cuda"):
            # A copy back to the host that does not block could be read before it is done.
            if "cpu" not in call.source.text(call.node):
                call.write("non_blocking", "True")
