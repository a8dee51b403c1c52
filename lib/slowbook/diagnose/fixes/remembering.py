"""Keep a result that is computed again: by a cache on its function, or ahead of its loop."""

import functools
from collections.abc import Iterator

from slowbook.diagnose.analysis.causes.repeated_work import RepeatedWork
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.evidence import Repeated
from slowbook.diagnose.fixes.candidate import Candidate, Causes
from slowbook.diagnose.fixes.reliance import Reliance
from slowbook.diagnose.patching import Unwritable, hoisting
from slowbook.diagnose.patching.patch import Patch
from slowbook.diagnose.probe import switches
from slowbook.diagnose.timeline import HELD_OUT, ROLLOUT
from slowbook.records.rehearsal import Rehearsal

RISK = "if later code changes what that result is made from, or changes the result in place"
MOST_BYTES = 256 << 20
# The rehearsal sees what comes of a result in these. Of one that is only logged, it sees nothing.
_CHECKED = ("data", HELD_OUT, "forward", ROLLOUT)


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    calls = measured.evidence.repeated
    if not calls:
        return []
    size = 2 * calls.distinct
    is_cached = calls.defined_at and calls.has_same_objects
    advice = f"Compute {calls.name} once, before the loop, in place of at {calls.called_at}."
    if is_cached:
        advice = f"Put @functools.lru_cache(maxsize={size}) on {calls.name}, at {calls.defined_at}."
    return [
        Candidate(
            f"keeping the result of {calls.name}",
            calls.share,
            advice,
            switches.Remembered(calls.name, calls.called_at, calls.defined_at),
            functools.partial(write, calls),
            mends=(RepeatedWork.kind,),
            relies_on=(Reliance(RISK, functools.partial(_unbounded, calls), assigns=True),),
            is_for_author=not _feeds_the_model(measured, calls),
        )
    ]


def _feeds_the_model(measured: Measurements, calls: Repeated) -> bool:
    places = [*measured.account.seconds, *(each.place for each in measured.account.operations)]
    lines = [place.location for place in places if place.phase in _CHECKED]
    lines += [each.location for each in measured.lines("worker")]
    return any(at and (at == calls.called_at or at.function == calls.name) for at in lines)


def _unbounded(calls: Repeated, rehearsal: Rehearsal) -> Iterator[str]:
    if 2 * calls.result_bytes > MOST_BYTES:
        yield f"its results would take {2 * calls.result_bytes / 2**20:,.0f} MiB to keep"


def write(calls: Repeated, patch: Patch) -> None:
    if calls.defined_at and calls.has_same_objects:
        source = patch.source(calls.defined_at)
        source.need_import("functools")
        cache = f"functools.lru_cache(maxsize={2 * calls.distinct})"
        source.decorate(calls.defined_at.line, calls.defined_at.function, cache)
    elif calls.distinct == 1:
        hoisting.hoist(patch.source(calls.called_at), calls.called_at.line)
    else:
        raise Unwritable("its inputs are new objects each time, so only you can choose their key")
