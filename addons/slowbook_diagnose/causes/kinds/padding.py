"""Much of each batch is padding, which the model computes on like the rest."""

from slowbook_diagnose.causes.cause import Found, Rule
from slowbook_diagnose.profile.measurements import Measurements


@Rule("padding", phases=("forward", "backward"), see_also=("wasted_padding",))
def padding(measured: Measurements) -> Found | None:
    """Estimate the share of the time that the model spends on padding."""
    if not (filler := measured.evidence.padding):
        return None
    wasted = (1 - filler.mean_length / filler.width) * filler.part
    return Found(
        wasted * measured.account.share("forward", "backward"),
        filler.padded_at or measured.made_at,
        "computing on padding",
        f"Rows are {filler.mean_length:.0f} long on average, and a batch's longest is "
        f"{filler.longest:.0f}, but they are padded to {filler.width:.0f}. The share takes the "
        "model's time to grow in step with that width.",
    )
