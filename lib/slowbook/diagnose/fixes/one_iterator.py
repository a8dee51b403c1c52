"""Make one iterator before the loop, in place of one for every batch."""

import functools

from slowbook.diagnose.analysis.causes.restart import Restart
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.fixes.candidate import Candidate, Causes
from slowbook.diagnose.fixes.reliance import of_loaders
from slowbook.diagnose.patching import Unwritable
from slowbook.diagnose.patching.patch import Patch
from slowbook.diagnose.probe import switches
from slowbook.records.location import Location
from slowbook.records.rehearsal import LoaderUse

RISK = "if a step cannot take the short batch with which an epoch ends"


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
            relies_on=(of_loaders(RISK, measured.made_at, _has_no_last_batch),),
            changes_loading=True,
        )
    ]


def _has_no_last_batch(loader: LoaderUse) -> str:
    return "" if loader.samples else "an epoch is too long to rehearse its last, short batch"


def write(where: Location | None, patch: Patch) -> None:
    call = patch.call(where, "iter")
    loader = call.code("", position=0) or ""
    if not all(part.isidentifier() for part in loader.split(".")):
        raise Unwritable("the loader is made in that same line")
    call.source.need_import("itertools")
    endless = f"itertools.chain.from_iterable(itertools.repeat({loader}))"
    call.move_before_loops("batches", endless, unless_assigned=loader)
