"""Much of each batch is padding, which the model computes on like the rest."""

from slowbook_diagnose.causes.cause import Found, Rule
from slowbook_diagnose.profile.measurements import Measurements


@Rule("padding", phases=("forward", "backward"), see_also=("wasted_padding",))
def padding(measured: Measurements) -> Found | None:
    """Estimate the share of the time that the model spends on padding."""
    if not (padding := measured.evidence.padding):
        return None
    wasted = (1 - padding.mean_length / padding.width) * padding.part
    return Found(
        wasted * measured.breakdown.share("forward", "backward"),
        padding.padded_at or measured.made_at,
        "computing on padding",
        f"Rows are {padding.mean_length:.0f} long on average, and a batch's longest is "
        f"{padding.longest:.0f}, but they are padded to {padding.width:.0f}. The share takes the "
        "model's time to grow in step with that width.",
    )
