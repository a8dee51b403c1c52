"""The result of examining a job, and of checking that two arms get the same samples."""

from collections import Counter

import pandas as pd

from slowbook.explain import caveats, diagnosis, remedies, wording
from slowbook.explain.passes import OPERATORS_SHOWN, Profile, SameWork
from slowbook.measure.records import Experiment
from slowbook.store import Json


class Examination(Profile):
    """`causes`, `candidates` for a fix, and `facts` about the job. Its frame is of operators."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        trial = experiment.trials[0]
        seen = diagnosis.Seen(trial.examined | {"operators": trial.operators})
        self.causes = diagnosis.causes(seen)
        self.candidates = remedies.candidates(seen, self.causes)
        copied = ("epoch_steps", "batches_a_step", "threads", "threads_set_at", "cores", "loader")
        self.facts = {name: seen.data[name] for name in (*copied, "dataset_is_changed")} | {
            "compute": diagnosis.compute(seen),
            "steps_timed": len(seen.data["rows"]),
            "step_seconds": seen.total,
            "wait_seconds": seen.wait,
            "startup_seconds": sum(seen.data["first"][n] for n in ("wait", "step", "validation")),
            "validation_seconds": seen.apart("validation"),
            "checkpoint_seconds": seen.apart("checkpoint"),
            "recompiles": seen.recompiles,
            "marked_by": seen.data.get("marked_by", "build"),
            "read_only": seen.data.get("read_only"),
        }

    @property
    def steps(self) -> pd.DataFrame:
        """One row a timed step."""
        rows = pd.DataFrame(self._experiment.trials[0].examined["rows"])
        names = {name: f"{name}_seconds" for name in ("wait", "step", "validation", "checkpoint")}
        return rows[["start", "epoch", "size", *names]].rename(columns=names)

    def _gained(self) -> list[Json]:
        top = self.frame.nlargest(OPERATORS_SHOWN, "seconds") if len(self.frame) else self.frame
        return [{"name": row.name, "added_seconds": row.seconds} for row in top.itertuples()]

    def _caveats(self) -> list[Json]:
        return caveats.of_experiment(self._experiment)

    def _lines(self) -> list[str]:
        return [f"A step takes {wording.seconds(self.facts['step_seconds'])}."]

    def _table(self) -> pd.DataFrame:
        return pd.DataFrame(cause | {"share": f"{cause['share']:.0%}"} for cause in self.causes)


class SameSamples(SameWork):
    def _checks(self) -> list[Json]:
        baseline, *candidates = self._counted()
        return [
            {"baseline": baseline.arm, "candidate": trial.arm, "same_outputs": None}
            | compared(baseline.samples, trial.samples)
            for trial in candidates
        ]

    def _lines(self) -> list[str]:
        words = {True: "the same samples", False: "DIFFERENT samples", None: "not checked"}
        return [
            f"“{check['candidate']}”: {words[check['same_samples']]}"
            + (", in another order." if check["same_samples"] and not check["same_order"] else ".")
            for check in self._checks()
        ]


def compared(first: Json | None, second: Json | None) -> Json:
    """Say whether two loaders give the same samples, and in the same order. None is unknown."""
    if not (first and second):
        return {"same_samples": None, "same_order": None}
    count = min(len(first["content"]), len(second["content"]))
    ours, theirs = first["content"][:count], second["content"][:count]
    same: bool | None
    if len(set(theirs)) < 0.9 * len(set(ours)):  # each worker repeats the others
        same, order = False, False
    elif first["epochs"]:
        same = first["epochs"][0]["any_order"] == second["epochs"][0]["any_order"]
        order = first["epochs"] == second["epochs"]
    elif first["complete"] and second["complete"]:
        same = Counter(first["content"]) == Counter(second["content"])
        order = first["content"] == second["content"]
    else:
        # Of a part of an epoch, the most that can be said is that the one began like the other.
        shorter, longer = sorted((first["content"], second["content"]), key=len)
        same, order = set(shorter[: count // 2]) <= set(longer) or None, ours == theirs
    return {"same_samples": same, "same_order": order if same else None}
