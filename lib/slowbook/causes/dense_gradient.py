"""A large table gets a full gradient, though a batch uses only a few of its rows."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from ..diagnose.cause import Cause, Found
from ..diagnose.job.lab import Lab, weights_of
from ..diagnose.observation import Observation
from ..records.location import Location
from ..worker import stacks
from ..worker.recorder import Routine

MOST_ROWS_USED, MOST_OF_THE_WEIGHTS = 0.1, 0.75


class Table(NamedTuple):
    made_at: Location | None
    rows: int
    rows_used: int
    share_of_weights: float  # of all that the optimizers update
    optimizer: str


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
                tables.append(Table(made_at, len(weight), used, share, "".join(names[:1])))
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

    def _on_call(self, function: Any, arguments: Any, options: Any, seconds: float) -> None:
        if "embedding" in getattr(function, "__name__", ""):
            for frame in stacks.frames(sys._getframe()):
                if frame.f_code.co_filename.endswith("sparse.py") and "self" in frame.f_locals:
                    self._owners[id(frame.f_locals["self"])] = frame.f_locals["self"]
