"""Fetch a batch of a TensorDataset with one indexing, and not row by row."""

import functools

from slowbook.records.location import Location
from slowbook_diagnose.fixes.inside import switches
from slowbook_diagnose.fixes.patching import Unwritable
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.fixes.precondition import Precondition
from slowbook_diagnose.fixes.proposal import LOADER, UNCHANGED, Causes, Proposal
from slowbook_diagnose.profile.measurements import Measurements
from slowbook_diagnose.training.inside.records import LoaderUse

RISK = "if anything reads the loader's batch_size, or its sampler's length"


def propose(measured: Measurements, causes: Causes) -> list[Proposal]:
    """Propose fetching whole batches, if a TensorDataset is being read row by row."""
    cause, loading = causes.get("input"), measured.evidence.loading
    if (
        not (cause and loading.can_index_batches)
        or measured.workers
        or measured.restarts_every_step
    ):
        return []
    return [
        Proposal(
            "whole batches",
            cause.share,
            f"At {measured.made_at}, pass a BatchSampler as the sampler, and batch_size=None.",
            switches.WholeBatches(),
            functools.partial(write, measured.made_at),
            causes=(cause.kind,),
            preconditions=(
                Precondition(RISK, "sampler|^batch_size$", measured.made_at, _why_unsafe),
            ),
            group=LOADER,
            against=UNCHANGED,
            changes_loading=True,
        )
    ]


def _why_unsafe(loader: LoaderUse) -> str:
    """Return a reason if the job reads this loader's sampler or batch size, or an empty string."""
    reason = f"{loader.inspected_at} reads the loader's sampler or batch size, which would change"
    return reason if loader.inspected_at else ""


def write(made_at: Location | None, patch: Patch) -> None:
    """Give the DataLoader a BatchSampler as its sampler, with `batch_size=None`."""
    call = patch.call(made_at, "DataLoader")
    size, shuffle = call.code("batch_size", 1), call.code("shuffle", 2) or "False"
    if not size or call.code("batch_sampler", 4) or call.unpacks:
        raise Unwritable("that DataLoader's batch size or sampler may come from elsewhere")
    call.source.need_import("torch")
    rows = call.code("sampler", 3)
    if rows in (None, "None"):
        dataset, generator = call.named("dataset", 0), call.code("generator")
        seeded = f", generator={generator}" if generator else ""
        shuffled = f"torch.utils.data.RandomSampler({dataset}{seeded})"
        in_order = f"torch.utils.data.SequentialSampler({dataset})"
        either = f"{shuffled} if {shuffle} else {in_order}"
        rows = {"True": shuffled, "False": in_order, "None": in_order}.get(shuffle, either)
    drop_last = call.code("drop_last") or "False"
    call.write("batch_size", "None", 1)
    for name, position in (("shuffle", 2), ("drop_last", None)):
        if call.code(name, position):
            call.write(name, "False", position)
    batches = f"torch.utils.data.BatchSampler({rows}, {size}, drop_last={drop_last})"
    call.write("sampler", batches, 3)
