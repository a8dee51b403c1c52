"""The update is a large share of a step, and the optimizer is faster with fused or foreach."""

from slowbook_diagnose.causes.cause import Found, Rule
from slowbook_diagnose.profile import thresholds
from slowbook_diagnose.profile.measurements import Measurements


@Rule("optimizer", phases=("optimizer",))
def optimizer(measured: Measurements) -> Found | None:
    """Find an optimizer whose fused or foreach form would save a noticeable share of a step."""
    form, share = measured.evidence.optimizer, measured.breakdown.share("optimizer")
    if not form or share * (1 - form.time_ratio) < thresholds.LEAST_OPTIMIZER_GAIN:
        return None
    text = (
        f"On copies of the weights, {form.name} with {form.option}=True took "
        f"{form.time_ratio:.2f}× the time."
    )
    where = form.made_at or measured.breakdown.hottest("optimizer")
    return Found(share, where, "the optimizer's update", text)
