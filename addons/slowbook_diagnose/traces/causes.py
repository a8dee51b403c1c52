"""Find the causes of slowness in a trace, each with its evidence and advice."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from slowbook.quantities import count, seconds
from slowbook.records.location import Location
from slowbook_diagnose.traces.cause import Cause
from slowbook_diagnose.traces.inside.traced import COMPUTING, COPYING, IDLE, Charge, TraceSummary

LEAST_SHARE = 0.05
CLEAR_SHARE = 0.15  # less can be the machine's drift, or a cost that no change would remove
MOSTLY_ARITHMETIC = 0.6  # of all the time, spent on the model's own arithmetic
STRAGGLING = 0.08  # a rank is a straggler if the others wait for it for this share of a step
MANY_REGIONS = 3  # compiled regions; a model and its loss are often two
# These causes are part of the computing time. Fixing them shortens it, but they are not overhead.
WITHIN_COMPUTING = ("attention", "precision")
K = TypeVar("K")
# For each kind: a sentence's subject, and what to do.
_WORDS = {
    "input": (
        "waiting for data",
        "give the DataLoader more workers, or prepare less for each sample",
    ),
    "small_operators": (
        "waiting for the host to launch small kernels",
        'use larger batches, or torch.compile with mode="reduce-overhead", which uses CUDA graphs',
    ),
    "host_work": (
        "waiting for work on the host that calls no operator",
        "make that work cheaper, or do it while the GPU has kernels in its queue",
    ),
    "cpu_compute": (
        "waiting for operators that compute on the CPU",
        "make those tensors on the GPU, or in a DataLoader's workers",
    ),
    "startup": (
        "waiting for slow calls of the driver, such as a kernel's first launch,",
        "record later steps, with a schedule that skips the first few",
    ),
    "sync": (
        "idling after the host has waited for the GPU",
        "keep the value on the GPU, and read it every hundred steps or so",
    ),
    "transfer": (
        "copying between the host and the GPU",
        "copy from and to pinned memory, with non_blocking=True; a DataLoader has pin_memory=True",
    ),
    "peer_copies": (
        "copying between GPUs",
        "use DistributedDataParallel in place of DataParallel, or spread the model over fewer GPUs",
    ),
    "communication": (
        "communication that does not overlap with computation",
        "give each rank more work for each exchange, by a larger batch or by accumulating under "
        "no_sync(); or send less, as with a compression hook",
    ),
    "allocator": (
        "allocating and freeing the GPU's memory",
        "do not call empty_cache() in the loop; if shapes vary, set "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
    ),
    "shapes": (
        "compiling again",
        "find the guard that fails with TORCH_LOGS=recompiles, and mark a size that varies as "
        "dynamic. If these were the job's first steps, record later ones",
    ),
    "checkpoint": ("saving checkpoints", "save less often, or from a copy in another thread"),
    "stall": (
        "idling with work in its queue",
        "record it again with Nsight Systems, which shows what one stream waits for",
    ),
    "attention": (
        "attention that is not fused",
        "call torch.nn.functional.scaled_dot_product_attention, in a 16-bit type if you can",
    ),
    "precision": (
        "multiplying in float32 without the card's tensor cores",
        "run the forward pass under torch.autocast; from the A100 on, "
        'torch.set_float32_matmul_precision("high") is a smaller change. Both change the precision',
    ),
}
_ON_A_CPU = {
    "small_operators": (
        "calling operators on small tensors",
        "use larger batches, or torch.compile, so that each call does more",
    ),
    "host_work": ("work that calls no operator", "make that work cheaper, or do it less often"),
}


def shares_by(
    charges: Iterable[Charge], key: Callable[[Charge], K], whole: float
) -> dict[K, float]:
    """Group a trace's time entries by `key`, and return each group's share of `whole` seconds.

    The largest share comes first. Entries with an empty key are left out.
    """
    shares: dict[K, float] = defaultdict(float)
    for charge in charges:
        if key(charge):
            shares[key(charge)] += charge.seconds / whole
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def cause_of(traced: TraceSummary, kind: str) -> Cause | None:
    """Describe one kind of slowness in a trace, such as "input", with its evidence and advice.

    Return None if no time is attributed to that kind.
    """
    charges = [charge for charge in traced.charges if charge.cause == kind]
    whole = traced.step_seconds
    if not charges:
        return None
    what, advice = (_WORDS if traced.device else _WORDS | _ON_A_CPU)[kind]
    phase = next(iter(shares_by(charges, lambda charge: charge.phase, whole)))
    if kind == "small_operators" and phase == "optimizer":
        advice = "pass fused=True or foreach=True to the optimizer"
    elif kind == "small_operators" and traced.counts["compiled regions"] >= MANY_REGIONS:
        advice = "find the graph breaks with TORCH_LOGS=graph_breaks, and remove those in the model"
    elif kind == "small_operators" and traced.counts["graph launches"]:
        advice = "use larger batches, or bring more of the step into its CUDA graphs"
    evidence = f"{_evidence(traced, kind, charges)} {_largest_part(charges, whole)}".strip()
    share = sum(charge.seconds for charge in charges) / whole
    return Cause(share, _busiest(charges), what, evidence, kind=kind, advice=advice)


def causes(traced: TraceSummary, ranks: Sequence[TraceSummary] = ()) -> list[Cause]:
    """Return the causes of slowness in a trace that take a notable share of its time.

    If the job mostly computes and has no large overhead, a cause of kind "compute" comes first.
    """
    if "kernels" in traced.lacks:
        return []
    kept = [cause for kind in _WORDS if (cause := cause_of(traced, kind))]
    if cold := [cause for cause in kept if cause.kind == "startup" and cause.share >= CLEAR_SHARE]:
        return cold  # the rest of a first step is no guide to the later ones either
    kept += filter(None, [_straggler(ranks)])
    kept = [cause for cause in kept if cause.share >= LEAST_SHARE]
    kept.sort(key=lambda cause: (cause.kind in WITHIN_COMPUTING, -cause.share))
    charges = [charge for charge in traced.charges if charge.part == COMPUTING]
    whole = traced.step_seconds
    share = traced.seconds_in(COMPUTING) / whole
    losses = [cause.share for cause in kept if cause.kind not in WITHIN_COMPUTING]
    if share < MOSTLY_ARITHMETIC or max(losses, default=0) >= CLEAR_SHARE:
        return kept
    how = "The GPU ran kernels" if traced.device else "Operators computed on large tensors"
    evidence = f"{how} for {share:.0%} of the time. {_largest_part(charges, whole)}".strip()
    return [Cause(share, _busiest(charges), "computing", evidence, kind="compute"), *kept]


def pace_setter(ranks: Sequence[TraceSummary]) -> TraceSummary:
    """Return the trace of the slowest rank: the one that spends the least time in collectives.

    That rank reaches each collective last, so it waits least.
    """
    return min(ranks, key=lambda rank: rank.collective_seconds)


def _straggler(ranks: Sequence[TraceSummary]) -> Cause | None:
    """Find a rank that the others wait for in most steps, and in at least two.

    The ranks' profilers start at different moments, so in the first step a rank that started early
    waits, whatever the others do.
    """
    late = pace_setter(ranks) if ranks else None
    others = [rank.collectives_by_step for rank in ranks if rank is not late]
    if not (late and others):
        return None
    by_step = zip(late.collectives_by_step, *others, strict=False)
    waits = [statistics.median_low(theirs) - first_rank for first_rank, *theirs in by_step]
    share = min(1.0, statistics.median_low(waits) / late.step_seconds) if waits[1:] else 0.0
    if share < STRAGGLING:
        return None
    other = max(ranks, key=lambda rank: rank.collective_seconds)
    ours, theirs = (
        shares_by(r.charges, lambda c: c.phase, late.step_seconds) for r in (late, other)
    )
    phase = max(ours, key=lambda name: ours[name] - theirs.get(name, 0))
    return Cause(
        share,
        _busiest([charge for charge in late.charges if charge.phase == phase]),
        f"the others' wait for rank {late.rank}",
        f"Rank {late.rank} spends {seconds(late.collective_seconds)} of a step in collectives, and "
        f"rank {other.rank} {seconds(other.collective_seconds)}. Its time differs most in {phase}.",
        kind="straggler",
        advice=f"even out the ranks' work in {phase}, or look at that rank's card and its host",
        rank=late.rank,
    )


def _busiest(charges: Sequence[Charge]) -> Location | None:
    """Return the source line that accounts for the most time in the given entries of a trace.

    Return None if no more than a quarter of their time has a known line.
    """
    lines = shares_by(charges, lambda charge: charge.location, sum(c.seconds for c in charges) or 1)
    return next(iter(lines)) if sum(lines.values()) > 0.25 else None


def _largest_part(charges: Sequence[Charge], whole: float) -> str:
    """Return a sentence that names the operator with the most time in the given trace entries.

    Return an empty string if that operator takes under 1% of `whole`, the step's time.
    """
    operators = shares_by(charges, lambda charge: charge.operator, whole)
    name, share = next(iter(operators.items()), ("", 0.0))
    return f"Its largest part is {name}, with {share:.0%} of the time." if share >= 0.01 else ""


def _evidence(traced: TraceSummary, kind: str, charges: Sequence[Charge]) -> str:
    """Return sentences with the trace's measurements that support one kind of cause of slowness."""
    counts, whole = traced.counts, traced.step_seconds

    def share(part: str) -> str:
        """Format the percentage of a step that this cause spends in one GPU state, such as idle."""
        return f"{sum(charge.seconds for charge in charges if charge.part == part) / whole:.0%}"

    if not traced.device:
        return (
            f"A step calls {counts['launches']:,.0f} operators."
            if kind == "small_operators"
            else ""
        )
    if kind == "small_operators":
        regions = counts["compiled regions"]
        return (
            f"A step launches {counts['launches']:,.0f} kernels, of "
            f"{seconds(counts['median kernel seconds'])} at the median."
            + (f" Its compiled code is in {regions:.0f} pieces." if regions >= MANY_REGIONS else "")
        )
    if kind == "transfer":
        pageable = round(sum(n for name, n in counts.items() if "Pageable" in name))
        return (
            f"Copies with no overlap take {share(COPYING)}, and the GPU is idle for "
            f"{share(IDLE)} while the host is in one, or just after. A step has "
            f"{count(pageable, 'copy', 'copies')} to or from memory that is not pinned."
        )
    return {
        "input": "The GPU is idle for that long while the host loads or prepares a batch.",
        "sync": "Only the idle time that follows a wait is counted, and no more than the wait.",
        "communication": (
            f"Collectives run for {seconds(traced.collective_seconds)} of a step. That includes "
            "any wait for a rank that comes later."
        ),
        "allocator": f"A step makes {counts['allocations']:.2g} such calls of the driver.",
        "stall": "The next kernel had long been launched. The trace does not show what held it.",
    }.get(kind, "")
