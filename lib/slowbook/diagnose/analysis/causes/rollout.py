"""The model's own acting, and its environment, take much of the time."""

from slowbook.diagnose.analysis.cause import Cause, Found
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.timeline import ROLLOUT
from slowbook.quantities import every


class Rollout(Cause):
    kind = ROLLOUT
    least_share = 0.3

    def weigh(self, measured: Measurements) -> Found:
        account = measured.account
        where, steps = account.hottest(ROLLOUT), account.rollout_steps
        return Found(
            self.kind,
            account.share(ROLLOUT),
            where,
            "collecting experience",
            f"The model acts there{f' {every(steps)}' if steps else ''}, on what followed from its "
            f"last action, and that is kept to train on.{account.within(where, ROLLOUT)}",
            "step more environments at once, so that each call of the model acts for more of them; "
            "that changes which experience it learns from",
        )
