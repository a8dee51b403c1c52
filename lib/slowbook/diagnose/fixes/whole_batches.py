"""Fetch a batch of a TensorDataset with one indexing, and not row by row."""

import functools

from slowbook.diagnose.analysis.causes.input import Input
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.fixes.candidate import AS_IT_IS, LOADER, Candidate, Causes
from slowbook.diagnose.fixes.reliance import of_loaders
from slowbook.diagnose.patching import Unwritable
from slowbook.diagnose.patching.patch import Patch
from slowbook.diagnose.probe import switches
from slowbook.records.location import Location
from slowbook.records.rehearsal import LoaderUse

RISK = "if anything reads the loader's batch_size, or its sampler's length"


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    found, loading = causes.get(Input.kind), measured.evidence.loading
    if (
        not (found and loading.can_index_batches)
        or measured.workers
        or measured.restarts_every_step
    ):
        return []
    return [
        Candidate(
            "whole batches",
            found.share,
            f"At {measured.made_at}, pass a BatchSampler as the sampler, and batch_size=None.",
            switches.WholeBatches(),
            functools.partial(write, measured.made_at),
            mends=(found.kind,),
            relies_on=(of_loaders(RISK, measured.made_at, _is_inspected),),
            group=LOADER,
            against=AS_IT_IS,
            changes_loading=True,
        )
    ]


def _is_inspected(loader: LoaderUse) -> str:
    said = f"{loader.inspected_at} reads the loader's sampler or batch size, which would change"
    return said if loader.inspected_at else ""


def write(made_at: Location | None, patch: Patch) -> None:
    call = patch.call(made_at, "DataLoader")
    dataset, size = call.code("dataset", 0) or "", call.code("batch_size", 1)
    shuffle, drop_last = call.code("shuffle", 2) or "False", call.code("drop_last") or "False"
    is_plain = all(part.isidentifier() for part in dataset.split(".")) and not call.unpacks
    is_plain &= shuffle in ("True", "False") and not (
        call.code("sampler", 3) or call.code("generator")
    )
    if not (is_plain and size):
        raise Unwritable("that DataLoader is not made from just a named dataset and a batch size")
    call.source.need_import("torch")
    order = "RandomSampler" if shuffle == "True" else "SequentialSampler"
    rows = f"torch.utils.data.{order}({dataset})"
    call.write("batch_size", "None", 1)
    for name, position in (("shuffle", 2), ("drop_last", None)):
        if call.code(name, position):
            call.write(name, "False", position)
    call.write("sampler", f"torch.utils.data.BatchSampler({rows}, {size}, drop_last={drop_last})")
