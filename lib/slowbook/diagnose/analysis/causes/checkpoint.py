"""Saving takes a large share of the run, at the rate at which the job does it."""

from slowbook.diagnose.analysis.cause import Cause, Found
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.quantities import every, seconds


class Checkpoint(Cause):
    kind = "checkpoint"
    least_share = 0.1

    def weigh(self, measured: Measurements) -> Found | None:
        account = measured.account
        if not (period := account.periods.get(self.kind)):
            return None
        share, where = account.share(self.kind), account.hottest(self.kind)
        return Found(
            self.kind,
            share,
            where,
            "saving checkpoints",
            f"Each takes {seconds(share * measured.whole * period)}, and one comes "
            f"{every(period)}.{account.within(where, self.kind)}",
            "save less often, and leave out what does not change, such as frozen weights",
        )
