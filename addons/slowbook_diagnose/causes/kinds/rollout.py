"""Collecting experience, by running the model in its environment, takes much of the time."""

from slowbook.quantities import every
from slowbook_diagnose.causes.cause import Found, Rule
from slowbook_diagnose.profile.inside.timeline import ROLLOUT
from slowbook_diagnose.profile.measurements import Measurements


@Rule(ROLLOUT, least_share=0.3, is_general=True, phases=(ROLLOUT,))
def rollout(measured: Measurements) -> Found:
    """Find the share of the time that is spent collecting experience."""
    account = measured.account
    where, steps = account.hottest(ROLLOUT), account.rollout_steps
    told = (
        f"The model acts there{f' {every(steps)}' if steps else ''}, on what followed from its "
        f"last action, and that is kept to train on.{account.within(where, ROLLOUT)}"
    )
    return Found(account.share(ROLLOUT), where, "collecting experience", told)
