"""So many calls are made on small tensors that Python and dispatch outweigh the arithmetic."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

from ..diagnose.account import MODEL
from ..diagnose.cause import COMPILING, Candidate, Cause, Found
from ..diagnose.job.feeding import Rearranged, loading_with
from ..diagnose.job.lab import Lab
from ..diagnose.observation import Observation
from ..records.location import Location

FEWEST_CALLS = 50  # in a step


class LargerBatch(NamedTuple):
    work: int = 2  # times the samples

    @property
    def counterpart(self) -> Rearranged:
        return Rearranged({})

    def on(self, lab: Lab) -> Any:
        own = lab.job.data_loader().batch_sampler
        larger = type(own)(own.sampler, self.work * own.batch_size, drop_last=True)
        return loading_with(lab, batch_sampler=larger)


class SmallOperators(Cause):
    kind = "small_operators"
    see_also = ("operator_rewrites",)
    least_share = 0.35  # below that, the arithmetic outweighs them

    def weigh(self, seen: Observation, evidence: None) -> Found | None:
        account = seen.account
        calls: dict[Location | None, float] = collections.defaultdict(float)
        arithmetic: dict[Location | None, float] = collections.defaultdict(float)
        for each in account.operations:
            if each.place.phase in MODEL:
                calls[each.place.location] += each.small_calls
                arithmetic[each.place.location] += each.arithmetic_seconds / seen.whole
        shares = account.shares_by(lambda place: place.location, *MODEL)
        # A line with no small calls may be slow for any other reason.
        overhead = {line: shares[line] - arithmetic[line] for line in shares if calls[line]}
        if not overhead or sum(calls.values()) < FEWEST_CALLS:
            return None
        where = max(overhead, key=overhead.__getitem__)
        share = sum(max(0.0, each) for each in overhead.values())
        if seen.gpu_busy_seconds:
            share = seen.share(seen.step - seen.gpu_busy_seconds) - account.share("other")
        remedy = "use larger batches, or torch.compile, so that each call does more"
        pattern = ""
        if calls[where] >= FEWEST_CALLS and not account.within(where, *MODEL):
            remedy = "replace the Python loop around that line with one call on whole tensors"
            pattern = "layer(x), in place of torch.stack([layer(row) for row in x])"
        return Found(
            self.kind,
            share,
            where,
            "calling operators on small tensors",
            f"A step makes {sum(calls.values()):,.0f} such calls, {calls[where]:,.0f} of them from "
            f"that line. Arithmetic on large tensors takes {account.arithmetic_share(*MODEL):.0%} "
            f"of the time.{account.within(where, *MODEL)}",
            remedy,
            pattern=pattern,
        )

    def fixes(self, seen: Observation, evidence: None, found: Found | None) -> list[Candidate]:
        if not found:
            return []
        fixes = [
            Candidate(
                COMPILING,
                1 - 0.7 * found.share,  # calls of its own kernels take the rest
                "Call .compile() on the model, where it is made.",
                write=lambda patch: patch.add_after_models("{}.compile()"),
                changes="rounding",
                group=COMPILING,
            )
        ]
        if seen.loader and seen.loader.batch_size and (seen.loader.batches or 0) > 2:
            size = 2 * seen.loader.batch_size
            advice = "The learning rate may need to change with it."
            larger = Candidate(f"batch_size={size}", 1 - found.share / 2, advice)
            fixes.append(larger._replace(switch=LargerBatch(), changes="behaviour"))
        return fixes
