"""The update is a large share of a step, and the same optimizer has a faster form."""

from slowbook.diagnose.analysis import thresholds
from slowbook.diagnose.analysis.cause import Cause, Found
from slowbook.diagnose.analysis.measurements import Measurements


class Optimizer(Cause):
    kind = "optimizer"
    explains = ("small_operators",)

    def weigh(self, measured: Measurements) -> Found | None:
        evidence = measured.evidence.optimizer
        share = measured.account.share("optimizer")
        if not evidence or share * (1 - evidence.time_ratio) < thresholds.LEAST_OPTIMIZER_GAIN:
            return None
        return Found(
            self.kind,
            share,
            evidence.made_at or measured.account.hottest("optimizer"),
            "the optimizer's update",
            f"On copies of the weights, {evidence.name} with {evidence.option}=True took "
            f"{evidence.time_ratio:.2f}× the time.",
            f"give {evidence.option}=True to the {evidence.name} that it makes",
            gain=share * (1 - evidence.time_ratio),
        )
