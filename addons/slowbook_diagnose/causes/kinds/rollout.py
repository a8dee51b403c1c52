"""Collecting experience, by running the model in its environment, takes much of the time."""

from slowbook.quantities import every
from slowbook_diagnose.causes.cause import Found, Rule
from slowbook_diagnose.profile.inside.timeline import ROLLOUT
from slowbook_diagnose.profile.measurements import Measurements


@Rule(ROLLOUT, least_share=0.3, is_general=True, phases=(ROLLOUT,))
def rollout(measured: Measurements) -> Found:
    """Find the share of the time spent collecting experience for reinforcement learning."""
    breakdown = measured.breakdown
    where, steps = breakdown.hottest(ROLLOUT), breakdown.rollout_steps
    text = (
        f"The model chooses actions there{f' {every(steps)}' if steps else ''}, from the "
        f"results of earlier actions, to train on later.{breakdown.within(where, ROLLOUT)}"
    )
    return Found(breakdown.share(ROLLOUT), where, "collecting experience", text)
