"""A large table gets a full gradient, though a batch uses only a few of its rows."""

from slowbook.diagnose.analysis import thresholds
from slowbook.diagnose.analysis.cause import Cause, Found
from slowbook.diagnose.analysis.measurements import Measurements


class DenseGradient(Cause):
    kind = "dense_gradient"
    explains = ("optimizer", "small_operators")
    least_share = 0.15

    def weigh(self, measured: Measurements) -> Found | None:
        if not (evidence := measured.evidence.tables):
            return None
        account, table = measured.account, max(evidence, key=lambda each: each.share_of_weights)
        backward = sum(each.backward_seconds for each in account.operations)
        own = sum(each.backward_seconds for each in account.operations if "embedding" in each.name)
        share = account.share("backward") * own / backward if backward else 0.0
        weights = sum(each.share_of_weights for each in evidence)
        share += account.share("optimizer") * weights * (weights >= thresholds.MOST_OF_THE_WEIGHTS)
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
