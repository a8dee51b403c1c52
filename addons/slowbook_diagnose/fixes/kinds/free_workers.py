"""Let workers that are pinned to a few cores use them all."""

import functools

from slowbook.records.location import Location
from slowbook_diagnose.causes.kinds.input import are_pinned
from slowbook_diagnose.fixes.candidate import AS_IT_IS, LOADER, Candidate, Causes
from slowbook_diagnose.fixes.inside import switches
from slowbook_diagnose.fixes.kinds.loader_settings import LOADER_CALL
from slowbook_diagnose.fixes.patching import Unwritable
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.profile.measurements import Measurements, busiest


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    found = causes.get("input")
    if not (found and are_pinned(measured)) or measured.restarts_every_step:
        return []
    return [
        Candidate(
            "workers on all cores",
            found.share,
            "Let each worker use all the cores, with os.sched_setaffinity in worker_init_fn.",
            switches.FreeWorkers(),
            functools.partial(write, busiest(measured.lines("pinning")), measured.made_at),
            mends=(found.kind,),
            group=LOADER,
            against=AS_IT_IS,
            changes_loading=True,
        )
    ]


def write(pinned_at: Location | None, made_at: Location | None, patch: Patch) -> None:
    pinning = patch.calls(pinned_at, "sched_setaffinity")
    if pinning and pinning[0].is_a_statement:
        pinning[0].source.remove_calls([pinning[0].node])
        pinning[0].source.remove_import(
            "os", uses=pinning[0].source.text(pinning[0].node).count("os.")
        )
        return
    call = patch.call(made_at, LOADER_CALL)
    if call.code("worker_init_fn"):
        raise Unwritable("it belongs at the end of your own worker_init_fn")
    call.source.need_import("os")
    freeing = "lambda _: os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))"
    call.write("worker_init_fn", freeing)
