"""A large embedding gets a full gradient, though a batch uses only a few of its rows."""

from slowbook_diagnose.causes.cause import Found, Rule
from slowbook_diagnose.profile import thresholds
from slowbook_diagnose.profile.measurements import Measurements


@Rule("dense_gradient", least_share=0.15, phases=("backward", "optimizer"))
def dense_gradient(measured: Measurements) -> Found | None:
    """Find the time spent on the dense gradient and update of a sparsely used embedding."""
    if not (evidence := measured.evidence.tables):
        return None
    account, table = measured.account, max(evidence, key=lambda each: each.share_of_weights)
    backward = sum(each.backward_seconds for each in account.operations)
    own = sum(each.backward_seconds for each in account.operations if "embedding" in each.name)
    share = account.share("backward") * own / backward if backward else 0.0
    weights = sum(each.share_of_weights for each in evidence)
    if weights >= thresholds.MOST_OF_THE_WEIGHTS:
        share += account.share("optimizer") * weights
    told = (
        f"A step used {table.rows_used:,} of its {table.rows:,} rows. It is made without "
        "sparse=True, so every row gets a gradient and an update."
    )
    return Found(min(share, 1.0), table.made_at, "a full gradient for a large table", told)
