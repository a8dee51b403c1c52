"""Examine a job, and show what was found."""

import pandas as pd

from slowbook.book import experiments
from slowbook.book.session import active
from slowbook.diagnose import stored
from slowbook.diagnose.job.examine import Examine
from slowbook.diagnose.observation import Observation, least_waiting
from slowbook.diagnose.weighing import (
    account_in_words,
    arithmetic_share,
    as_row,
    judged,
    weighed,
)
from slowbook.explain import caveats
from slowbook.explain.passes import OPERATORS_SHOWN, Profile
from slowbook.measure.arm import Arm, check_arms
from slowbook.measure.trials import Experiment
from slowbook.records.findings import Caveat, Named, OperatorRow

EXAMINATION = "examination"


def examined(arm: Arm, seconds: float) -> "Examination":
    check_arms([arm])
    experiments.check_amounts(seconds, None, None)
    experiment = experiments.once(
        EXAMINATION, "examine", [arm], then=Examine(seconds), expected_seconds=3 * seconds
    )
    result = Examination(experiment)
    active()[0].run.write(
        f"{experiment.folder}/predictions.json", {"candidates": result.candidates}
    )
    return experiments.kept(result)


class Examination(Profile):
    """`causes`, `candidates` for a fix, and `facts` about the job. Its frame is of operators."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        self.seen = least_waiting(experiment.trials[0].found)
        self.found, self.fixes = weighed(self.seen)
        self.causes = [as_row(each) for each in judged(self.seen, self.found)]
        self.candidates = [
            {
                "change": f.change,
                "outside": f.outside,
                "predicted_time_ratio": f.predicted_time_ratio,
            }
            for f in self.fixes
        ]
        self.facts = _facts(self.seen)

    @property
    def steps(self) -> pd.DataFrame:
        """One row a timed step."""
        names = {name: f"{name}_seconds" for name in ("wait", "step", "validation", "checkpoint")}
        steps = pd.DataFrame(self.seen.job.steps)
        return steps[["start", "epoch", "size", *names]].rename(columns=names)

    def gained(self) -> list[OperatorRow]:
        top = self.frame.nlargest(OPERATORS_SHOWN, "seconds") if len(self.frame) else self.frame
        return [{"name": row.name, "added_seconds": row.seconds} for row in top.itertuples()]

    def caveats(self) -> list[Caveat]:
        return caveats.of_experiment(self.experiment)

    def lines(self) -> list[str]:
        return account_in_words(self.seen).splitlines()

    def table(self) -> pd.DataFrame | None:
        rows = [{**cause, "share": f"{cause['share']:.0%}"} for cause in self.causes]
        return pd.DataFrame(rows) if rows else None


def _facts(seen: Observation) -> Named:
    job, loader = seen.job, None
    if job.loader:
        loader = job.loader._asdict() | {"made_at": seen.made_at and str(seen.made_at)}
    return {
        "epoch_steps": job.epoch_steps,
        "batches_a_step": job.batches_a_step,
        "loader": loader,
        "steps_timed": len(job.steps),
        "step_seconds": seen.total,
        "startup_seconds": job.first.wait + job.first.step + job.first.validation,
        "validation_seconds": sum(step.validation for step in job.warmup + job.steps),
        "checkpoint_seconds": sum(step.checkpoint for step in job.warmup + job.steps),
        "marked_by": job.marked_by,
        "whole_step_seconds": seen.whole,
        "epoch_seconds": job.epoch_steps and job.epoch_steps * seen.whole,
        "arithmetic_share": arithmetic_share(seen),
        "ranks": stored.ranks(seen),
    }
