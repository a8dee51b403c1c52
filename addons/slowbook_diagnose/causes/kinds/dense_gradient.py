"""A large embedding gets a full gradient, though a batch uses only a few of its rows."""

from slowbook_diagnose.causes.cause import Found, Rule
from slowbook_diagnose.profile import thresholds
from slowbook_diagnose.profile.measurements import Measurements


@Rule("dense_gradient", least_share=0.15, phases=("backward", "optimizer"))
def dense_gradient(measured: Measurements) -> Found | None:
    """Find the time spent on the dense gradient and update of a sparsely used embedding."""
    if not (evidence := measured.evidence.embeddings):
        return None
    breakdown, embedding = measured.breakdown, max(evidence, key=lambda use: use.share_of_weights)
    backward = sum(operation.backward_seconds for operation in breakdown.operations)
    embedding_seconds = sum(
        operation.backward_seconds
        for operation in breakdown.operations
        if "embedding" in operation.name
    )
    share = breakdown.share("backward") * embedding_seconds / backward if backward else 0.0
    weights = sum(use.share_of_weights for use in evidence)
    if weights >= thresholds.MOST_OF_THE_WEIGHTS:
        share += breakdown.share("optimizer") * weights
    text = (
        f"A step used {embedding.rows_used:,} of its {embedding.rows:,} rows. It is made without "
        "sparse=True, so every row gets a gradient and an update."
    )
    return Found(min(share, 1.0), embedding.made_at, "a dense gradient for a large embedding", text)
