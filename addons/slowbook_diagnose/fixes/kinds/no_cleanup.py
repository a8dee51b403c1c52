"""Do not collect garbage, or empty the GPU's cache, in the loop."""

import functools
import re

from slowbook.records.location import Location
from slowbook_diagnose.fixes.inside import switches
from slowbook_diagnose.fixes.patching import Unwritable
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.fixes.precondition import Precondition
from slowbook_diagnose.fixes.proposal import Causes, Proposal
from slowbook_diagnose.profile.measurements import Measurements

TIDYING = r"gc\.collect|empty_cache"
RISK = "if that call is what keeps its memory from growing"


def propose(measured: Measurements, causes: Causes) -> list[Proposal]:
    """Propose removing slow calls of `gc.collect` or `empty_cache` from the loop."""
    shares = measured.breakdown.shares_by(lambda place: place.location)
    lines = [at for at in shares if at and re.search(TIDYING, measured.source(at))]
    lines = [at for at in lines if shares[at] >= 0.005]
    if not lines:
        return []
    names = sorted({name for at in lines for name in re.findall(TIDYING, measured.source(at))})
    called = " or ".join(f"{name}()" for name in names)
    return [
        Proposal(
            f"no {called}",
            sum(shares[at] for at in lines),
            f"Do not call {called} in the loop, at {lines[0]}.",
            switch=switches.NoCleanup(lines),
            write=functools.partial(write, lines),
            causes=("bookkeeping",),
            preconditions=(Precondition(RISK),),
        )
    ]


def write(lines: list[Location], patch: Patch) -> None:
    """Remove the loop's `gc.collect()` and `empty_cache()` calls, and any unused `import gc`."""
    for path in dict.fromkeys(at.path for at in lines):
        in_file = [at for at in lines if at.path == path]
        source = patch.source(in_file[0])
        calls = [call for at in in_file for call in source.calls(at.line, TIDYING)]
        if not calls:
            raise Unwritable("that line does not make the call itself")
        source.remove_calls(calls)
        source.remove_import("gc", uses=sum("gc." in source.text(call) for call in calls))
