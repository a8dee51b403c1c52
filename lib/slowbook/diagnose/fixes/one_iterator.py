"""Make one iterator before the loop, in place of one for every batch."""

import functools

from slowbook.diagnose.analysis.causes.restart import Restart
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.fixes.candidate import Candidate, Causes
from slowbook.diagnose.patching import Unwritable
from slowbook.diagnose.patching.patch import Patch
from slowbook.diagnose.probe import switches
from slowbook.records.location import Location


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    found, loader = causes.get(Restart.kind), measured.loader
    # Unless it shuffles, a new iterator gives the first batch every time: another training.
    if not (found and measured.restarts_every_step and loader and loader.shuffles):
        return []
    return [
        Candidate(
            "one iterator",
            found.share,
            f"Make one iterator before the loop, and use it at {found.where}.",
            switches.OneIterator(),
            functools.partial(write, found.where),
            mends=(found.kind,),
            changes="sample order",
            risk="if a step cannot take the short batch with which an epoch ends",
            changes_loading=True,
        )
    ]


def write(where: Location | None, patch: Patch) -> None:
    call = patch.call(where, "iter")
    loader = call.code("", position=0) or ""
    if not all(part.isidentifier() for part in loader.split(".")):
        raise Unwritable("the loader is made in that same line")
    call.source.need_import("itertools")
    endless = f"itertools.chain.from_iterable(itertools.repeat({loader}))"
    call.move_before_loops("batches", endless, unless_assigned=loader)
