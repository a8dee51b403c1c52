"""Validation takes a large share of the run, at the rate at which the job does it."""

from slowbook.diagnose.analysis.cause import Cause, Found
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.quantities import every, seconds


class Validation(Cause):
    kind = "validation"
    least_share = 0.2  # a tenth or so is what most jobs mean to spend

    def weigh(self, measured: Measurements) -> Found | None:
        account = measured.account
        if not (period := account.periods.get(self.kind)):
            return None
        share, hottest = account.share(self.kind), account.hottest(self.kind)
        # The loop's own statement is the one that says how often.
        where = next(iter(account.shares_by(lambda place: place.loop_line, self.kind)), None)
        inside = (
            f" Its busiest line is {hottest}."
            if hottest and where and hottest[:2] != where[:2]
            else ""
        )
        rate, remedy = measured.rate_of(self.kind), "validate less often, or on a part of the data"
        if rate and rate.where:
            where, remedy = rate.where, f"raise {rate.name} from {rate.value}, or validate on less"
        return Found(
            self.kind,
            share,
            where,
            "validation",
            f"Each takes {seconds(share * measured.whole * period)}, and one comes "
            f"{every(period)}.{inside}",
            remedy,
        )
