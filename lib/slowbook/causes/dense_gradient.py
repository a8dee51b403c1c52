"""A large table gets a full gradient, though a batch uses only a few of its rows."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import TYPE_CHECKING, Any, Iterator, NamedTuple

from ..diagnose.cause import Candidate, Cause, Found
from ..diagnose.job.lab import Lab, weights_of
from ..diagnose.observation import Observation
from ..records.location import Location
from ..worker import stacks
from ..worker.recorder import Routine

if TYPE_CHECKING:
    from ..diagnose.patch import Patch

MOST_ROWS_USED, MOST_OF_THE_WEIGHTS = 0.1, 0.75


class Table(NamedTuple):
    made_at: Location | None
    rows: int
    rows_used: int
    share_of_weights: float  # of all that the optimizers update
    optimizer: str
    is_exact: bool = False  # whether its optimizer would make the same update from a sparse one


class Sparse(NamedTuple):
    rows: list[int]  # of each table

    @contextlib.contextmanager
    def on(self, lab: Lab) -> Iterator[None]:
        modules = (module for model in lab.models for module in model.modules())
        tables = [each for each in modules if getattr(each, "num_embeddings", 0) in self.rows]
        for is_sparse in (True, False):
            for table in tables:
                table.sparse, table.weight.grad = is_sparse, None
            if is_sparse:
                yield


class DenseGradient(Cause):
    kind = "dense_gradient"
    explains = ("optimizer", "small_operators")
    least_share = 0.15

    def watch(self, lab: Lab) -> None:
        self._makers = [lab.made_at(f"torch.nn:{name}") for name in ("Embedding", "EmbeddingBag")]
        self._owners: dict[int, Any] = {}
        lab.dataflow.on_call.append(self._on_call)

    def look(self, lab: Lab) -> Routine:
        yield from ()
        tables = []
        weights = [weight for each in lab.optimizers for weight in weights_of(each)]
        for module in self._owners.values():
            weight, gradient = module.weight, module.weight.grad
            if gradient is None or gradient.is_sparse:
                continue
            # By the gradient itself: a table that is also the output layer uses all its rows.
            used = int(gradient.any(dim=1).sum())
            if used <= MOST_ROWS_USED * len(weight):
                share = weight.numel() / max(sum(each.numel() for each in weights), weight.numel())
                made_at = self._makers[0](module) or self._makers[1](module)
                names = sorted(type(each).__name__ for each in lab.optimizers)
                name, is_exact = "".join(names[:1]), _skips_unused_rows(lab, weight)
                tables.append(Table(made_at, len(weight), used, share, name, is_exact))
        return tables

    def weigh(self, seen: Observation, evidence: list[Table] | None) -> Found | None:
        if not evidence:
            return None
        account, table = seen.account, max(evidence, key=lambda each: each.share_of_weights)
        backward = sum(each.backward_seconds for each in account.operations)
        own = sum(each.backward_seconds for each in account.operations if "embedding" in each.name)
        share = account.share("backward") * own / backward if backward else 0.0
        weights = sum(each.share_of_weights for each in evidence)
        # Where the other weights matter too, a slow update is the optimizer's to answer for.
        share += account.share("optimizer") * weights * (weights >= MOST_OF_THE_WEIGHTS)
        remedy = "pass sparse=True to it; with SGD and no momentum or weight decay, that is exact"
        if table.optimizer != "SGD":
            remedy = (
                "pass sparse=True to it, and update it with SparseAdam; that changes the update of "
                "the rows that a batch does not use"
            )
        return Found(
            self.kind,
            min(share, 1.0),
            table.made_at,
            "a full gradient for a large table",
            f"A step used {table.rows_used:,} of its {table.rows:,} rows, but every row gets a "
            "gradient and an update.",
            remedy,
        )

    def fixes(
        self, seen: Observation, evidence: list[Table] | None, found: Found | None
    ) -> list[Candidate]:
        tables = [each for each in evidence or () if each.is_exact]
        if not (found and tables):
            return []
        return [
            Candidate(
                "sparse=True",
                1 - found.share * (1 - tables[0].rows_used / tables[0].rows),
                f"Pass sparse=True to the table at {found.where}.",
                # DDP decides which gradients are sparse when it is made.
                switch=None if seen.ranks[1:] else Sparse([each.rows for each in tables]),
                write=functools.partial(_write, tables),
                changes="rounding",
            )
        ]

    def _on_call(self, function: Any, arguments: Any, options: Any, seconds: float) -> None:
        if "embedding" in getattr(function, "__name__", ""):
            for frame in stacks.frames(sys._getframe()):
                if frame.f_code.co_filename.endswith("sparse.py") and "self" in frame.f_locals:
                    self._owners[id(frame.f_locals["self"])] = frame.f_locals["self"]


def _skips_unused_rows(lab: Lab, weight: Any) -> bool:
    """Momentum and weight decay move a row that has no gradient."""
    return all(
        type(optimizer).__name__ in ("SGD", "Adagrad")
        and not any(group.get(name) for name in ("momentum", "weight_decay", "fused"))
        for optimizer in lab.optimizers
        for group in optimizer.param_groups
        if any(each is weight for each in group["params"])
    )


def _write(tables: list[Table], patch: Patch) -> None:
    for table in tables:
        patch.call(table.made_at, "Embedding|EmbeddingBag").set("sparse", False, True)
