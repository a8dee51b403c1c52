"""DistributedDataParallel does needless work; or, on a GPU, nothing hides the collectives."""

from slowbook.diagnose.analysis.cause import Cause, Found, traced_cause
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.timeline import GRADIENTS


class Communication(Cause):
    kind = "communication"

    def weigh(self, measured: Measurements) -> Found | None:
        found = [self.of_accumulation(measured), self.of_search(measured)]
        needless = max(filter(None, found), key=lambda each: each.share, default=None)
        if needless and needless.share >= self.least_share:
            return needless
        return traced_cause(measured, self.kind) or needless

    def of_accumulation(self, measured: Measurements) -> Found | None:
        accumulation = measured.evidence.ddp and measured.evidence.ddp.accumulation
        if not accumulation:
            return None
        share = measured.account.share_of(lambda place: place.within == GRADIENTS)
        if traced := traced_cause(measured, self.kind):
            share = traced.share
        return Found(
            self.kind,
            share * (1 - 1 / accumulation.batches),
            accumulation.backward,
            "all-reducing gradients that are still being accumulated",
            f"A step has {accumulation.batches} backward passes, and the gradients are all-reduced "
            "after each. Only the last needs it.",
            "run both passes of all but a step's last batch under model.no_sync()",
        )

    def of_search(self, measured: Measurements) -> Found | None:
        if not (search := measured.evidence.ddp and measured.evidence.ddp.search):
            return None
        what, evidence = "searching for unused parameters", "That is find_unused_parameters=True."
        return Found(self.kind, measured.share(search.seconds), search.made_at, what, evidence)
