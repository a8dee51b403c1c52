"""The loader is started again for every epoch, or even for every step."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

from ..diagnose import arrangement
from ..diagnose.cause import Candidate, Cause, Found, Unwritable
from ..diagnose.job.feeding import loading_with
from ..diagnose.job.lab import Lab
from ..diagnose.observation import Observation, busiest
from ..quantities import every, seconds
from ..records.location import Location

if TYPE_CHECKING:
    from ..diagnose.patch import Patch


class OneIterator(NamedTuple):
    def on(self, lab: Lab) -> Any:
        return loading_with(lab)


class Restart(Cause):
    kind = "restart"
    see_also = ("missing_prefetch",)

    def weigh(self, seen: Observation, evidence: None) -> Found:
        lost = min(seen.restart, seen.wait_that_costs)
        if seen.restarts_every_step:
            return self._for_every_step(seen, lost)
        # Ending workers, and copying pages after a fork, fall within steps.
        lost += seen.beyond_drift(seen.step - seen.quiet_step - seen.loading)
        epoch = seen.job.epoch_steps or 1
        own_lines = [line for line in seen.lines("restart") if not line.location.in_library]
        return Found(
            self.kind,
            seen.share(lost),
            busiest(own_lines) or seen.made_at,
            "starting the loader's workers again",
            f"Workers start {every(epoch)}, for {seconds(seen.restart * epoch)}. "
            f"{seen.replay_in_words}.",
            "keep them with persistent_workers=True, or make their start cheaper",
        )

    def fixes(self, seen: Observation, evidence: Any, found: Found | None) -> list[Candidate]:
        if not found:
            return []
        # Unless it shuffles, a new iterator gives the first batch every time: another training.
        if not (seen.restarts_every_step and seen.loader and seen.loader.shuffles):
            return arrangement.best(seen)
        return [
            Candidate(
                "one iterator",
                max(1 - found.share, seen.share(seen.replayed)),
                f"Make one iterator before the loop, and use it at {found.where}.",
                switch=OneIterator(),
                write=functools.partial(_write, found.where),
                changes="sample order",
                risk="if a step cannot take the short batch with which an epoch ends",
            )
        ]

    def _for_every_step(self, seen: Observation, lost: float) -> Found:
        asking = seen.account.shares_by(lambda place: place.is_fetch and place.loop_line, "data")
        where = next(iter(asking), None) or seen.made_at
        # That line also ends the last iterator, which waits for its workers.
        ending = seen.account.share_of(lambda place: place.location == where and not place.is_fetch)
        return Found(
            self.kind,
            min(1.0, seen.share(lost) + ending),
            where,
            "making a new iterator for every batch",
            f"Each one takes {seconds(seen.restart)} to start. {seen.replay_in_words}.",
            "call iter(loader) once, before the loop, and again only when it runs out",
        )


def _write(where: Location | None, patch: Patch) -> None:
    call = patch.call(where, "iter")
    loader = call.code("", position=0) or ""
    if not all(part.isidentifier() for part in loader.split(".")):
        raise Unwritable("the loader is made in that same line")
    call.source.need_import("itertools")
    endless = f"itertools.chain.from_iterable(itertools.repeat({loader}))"
    call.move_before_loops("batches", endless, unless_assigned=loader)
