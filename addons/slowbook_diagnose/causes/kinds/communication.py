"""DistributedDataParallel does needless work; or, on a GPU, nothing hides the collectives."""

from slowbook_diagnose.causes.cause import LEAST_SHARE, Found, Rule, largest, traced_cause
from slowbook_diagnose.profile.inside.timeline import GRADIENTS
from slowbook_diagnose.profile.measurements import Measurements


@Rule("communication", phases=("communication",))
def communication(measured: Measurements) -> Found | None:
    """Find needless work by DistributedDataParallel, or collectives that the GPU waits for."""
    traced = traced_cause(measured, "communication")
    needless = largest(_accumulation(measured, traced), _unused_parameter_search(measured))
    if needless and needless.share >= LEAST_SHARE:
        return needless
    return traced or needless


def _accumulation(measured: Measurements, traced: Found | None) -> Found | None:
    """Find all-reduces of gradients that are still being accumulated."""
    accumulation = measured.evidence.ddp and measured.evidence.ddp.accumulation
    if not accumulation:
        return None
    share = traced.share if traced else measured.breakdown.share_of(lambda p: p.within == GRADIENTS)
    return Found(
        share * (1 - 1 / accumulation.batches),
        accumulation.backward,
        "all-reducing gradients that are still being accumulated",
        f"A step has {accumulation.batches} backward passes, and none is under model.no_sync(), "
        "so the gradients are all-reduced after each. Only the last needs it.",
    )


def _unused_parameter_search(measured: Measurements) -> Found | None:
    """Find the time that `find_unused_parameters=True` costs."""
    if not (search := measured.evidence.ddp and measured.evidence.ddp.search):
        return None
    what, evidence = "searching for unused parameters", "That is find_unused_parameters=True."
    return Found(measured.share(search.seconds), search.made_at, what, evidence)
