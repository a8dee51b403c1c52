"""Examine a job, and show what was found."""

from collections.abc import Collection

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
    compute,
    judged,
    sentence,
    weighed,
)
from slowbook.explain import caveats
from slowbook.explain.passes import OPERATORS_SHOWN, Profile
from slowbook.measure.arm import Arm, check_arms
from slowbook.measure.trials import Experiment
from slowbook.records.findings import Caveat, Named, OperatorRow

# Copies of the first release's notebook index a table by kind, so `examine` gives no others.
FIRST_KINDS = ("input", "restart", "shapes", "threads", "sync", "transfer")


def examine(arm: Arm, seconds: float = 3.0) -> "Examination":
    """Find a job's causes among the first release's kinds, and predict the gain of each fix.

    It is timed for `seconds`; the interventions that follow take about twice as long.
    `Diagnosis` knows every kind of cause.
    """
    return examined(arm, seconds, FIRST_KINDS)


def examined(arm: Arm, seconds: float, kinds: Collection[str] | None = None) -> "Examination":
    check_arms([arm])
    experiments.check_amounts(seconds, None, None)
    experiment = experiments.once(
        "examination", "examine", [arm], then=Examine(seconds), expected_seconds=3 * seconds
    )
    result = Examination(experiment, kinds)
    active()[0].run.write(
        f"{experiment.folder}/predictions.json", {"candidates": result.candidates}
    )
    return experiments.kept(result)


class Examination(Profile):
    """`causes`, `candidates` for a fix, and `facts` about the job. Its frame is of operators."""

    def __init__(self, experiment: Experiment, kinds: Collection[str] | None) -> None:
        super().__init__(experiment)
        self.seen = least_waiting(experiment.trials[0].found)
        self.found, self.fixes = weighed(self.seen, kinds)
        named = (
            judged(self.seen, self.found) if kinds is None else self.found or [compute(self.seen)]
        )
        self.causes = [as_row(each) for each in named]
        self._left_out = [f for f in weighed(self.seen)[0] if kinds and f.kind not in kinds]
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
        found = caveats.of_experiment(self.experiment)
        for each in self._left_out:
            text = f"This notebook is too old to name a cause that was found: {sentence(each)}"
            found.append(
                {"code": "newer_cause", "text": f"{text} Run `slowbook init` in a new folder."}
            )
        return found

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
        "threads": job.threads,
        "threads_set_at": job.threads_set_at and str(job.threads_set_at),
        "cores": job.cores,
        "loader": loader,
        "dataset_is_changed": job.dataset_is_changed,
        "compute": as_row(compute(seen)),
        "steps_timed": len(job.steps),
        "step_seconds": seen.total,
        "wait_seconds": seen.wait,
        "startup_seconds": job.first.wait + job.first.step + job.first.validation,
        "validation_seconds": sum(step.validation for step in job.warmup + job.steps),
        "checkpoint_seconds": sum(step.checkpoint for step in job.warmup + job.steps),
        "recompiles": seen.recompiles,
        "marked_by": job.marked_by,
        "read_only": job.read_only,
        "whole_step_seconds": seen.whole,
        "epoch_seconds": job.epoch_steps and job.epoch_steps * seen.whole,
        "arithmetic_share": arithmetic_share(seen),
        "ranks": stored.ranks(seen),
    }
