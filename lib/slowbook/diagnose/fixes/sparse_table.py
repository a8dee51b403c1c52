"""Give a large table a sparse gradient, where its optimizer makes the same update from one."""

import functools

from slowbook.diagnose.analysis.causes.dense_gradient import DenseGradient
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.evidence import (
    Table,
)
from slowbook.diagnose.fixes.candidate import Candidate, Causes
from slowbook.diagnose.patching.patch import Patch
from slowbook.diagnose.probe import switches


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    found = causes.get(DenseGradient.kind)
    tables = [each for each in measured.evidence.tables if each.is_exact]
    if not (found and tables):
        return []
    return [
        Candidate(
            "sparse=True",
            found.share,
            f"Pass sparse=True to the table at {found.where}.",
            # DDP decides which gradients are sparse when it is made.
            None if measured.ranks[1:] else switches.Sparse([each.rows for each in tables]),
            functools.partial(write, tables),
            mends=(found.kind,),
            changes="rounding",
        )
    ]


def write(tables: list[Table], patch: Patch) -> None:
    for table in tables:
        patch.call(table.made_at, "Embedding|EmbeddingBag").set("sparse", False, True)
