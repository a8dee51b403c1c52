"""Batches are copied to the GPU while it could be working."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

from ..diagnose import arrangement
from ..diagnose.cause import Candidate, Cause, Found
from ..diagnose.job.blocking import Blocking
from ..diagnose.job.lab import Lab
from ..diagnose.job.replay import converted
from ..diagnose.observation import Observation, busiest
from ..diagnose.records import LineTime
from ..worker.recorder import Routine

if TYPE_CHECKING:
    from ..diagnose.patch import Patch


class Copies(NamedTuple):
    """A replayed step's time, over its time on the batch as the loader gives it."""

    on_device: float
    pinned: float
    lines: list[LineTime]


class Transfer(Cause):
    kind = "transfer"
    see_also = ("missing_prefetch",)
    replays = True

    def look(self, lab: Lab) -> Routine:
        if not lab.on_gpu:
            return None
        blocking, usual = Blocking(lab), lab.replay.usual_batch
        pinned = converted(usual, lambda tensor: tensor if tensor.is_cuda else tensor.pin_memory())
        batches = {"usual": usual, "on device": lab.replay.on_device(), "pinned": pinned}
        variants = {name: functools.partial(lab.replay.feeding, b) for name, b in batches.items()}
        with blocking.watched():
            times = yield from lab.alternate(variants)
        ratios = [times[name] / times["usual"] for name in ("on device", "pinned")]
        return Copies(ratios[0], ratios[1], blocking.lines("transfer"))

    def weigh(self, seen: Observation, evidence: Copies | None) -> Found | None:
        if not evidence:
            return None
        return Found(
            self.kind,
            seen.share(seen.quiet_step * (1 - evidence.on_device)),
            busiest(evidence.lines or seen.lines("forward")),
            "copying batches to the GPU",
            f"With its batch on the device, a step took {evidence.on_device:.2f}× the time.",
            "copy less, or copy ahead with non_blocking=True",
        )

    def fixes(self, seen: Observation, evidence: Copies, found: Found | None) -> list[Candidate]:
        if not (found and seen.loader) or seen.loader.pin_memory:
            return []
        predicted = 1 - seen.quiet_step * (1 - evidence.pinned) / seen.total
        pinning = arrangement.candidate(seen, {"pin_memory": True}, predicted)
        lines = list(dict.fromkeys(each.location for each in evidence.lines))

        def write(patch: Patch) -> None:
            arrangement.write(seen, {"pin_memory": True}, patch)
            for at in (each for each in lines if not each.in_library):
                for call in patch.calls(at, "to|cuda"):
                    # A copy back to the host that does not block could be read before it is done.
                    if "cpu" not in call.source.text(call.node):
                        call.write("non_blocking", "True")

        return [pinning._replace(write=write, group="pinning")]
