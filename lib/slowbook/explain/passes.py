"""Results of running each arm once: its steps, its operators, or a check of its work."""

import math

import pandas as pd

from slowbook.explain import wording
from slowbook.explain.results import Result, wait_share
from slowbook.measure.records import Experiment
from slowbook.store import Json

OPERATORS_SHOWN = 5


class Trace(Result):
    @property
    def frame(self) -> pd.DataFrame:
        """One row an arm, with all that it printed."""
        return pd.DataFrame(
            {
                "arm": trial.arm,
                "seconds": trial.seconds_per(),
                "wait_share": wait_share([trial]),
                "output": trial.output,
            }
            for trial in self._counted()
        )

    def _lines(self) -> list[str]:
        return ["Exploratory: one trial of each arm."]

    def _table(self) -> pd.DataFrame:
        return self.frame.drop(columns="output")


class Profile(Result):
    @property
    def frame(self) -> pd.DataFrame:
        """One row an operator and arm: its own time a step, without that of its callees."""
        return pd.DataFrame(
            # Host and device work at once, so an operator costs the longer of the two.
            {"arm": trial.arm, "seconds": max(entry["host_seconds"], entry["device_seconds"])}
            | entry
            for trial in self._counted()
            for entry in trial.operators
        )

    def _by_arm(self) -> pd.DataFrame:
        table = self.frame.pivot_table("seconds", "name", "arm", "sum", fill_value=0.0)
        return table[[arm.label for arm in self._experiment.arms]]

    def _gained(self) -> list[Json]:
        """Return the operators that take longer in the last arm than in the first."""
        table = self._by_arm()
        added = (table.iloc[:, -1] - table.iloc[:, 0]).nlargest(OPERATORS_SHOWN)
        within = {entry["name"]: entry["within"] for entry in self._counted()[-1].operators}
        return [
            {"name": name, "added_seconds": seconds, "within": within[name]}
            for name, seconds in added.items()
            if seconds > 0
        ]

    def _lines(self) -> list[str]:
        return [f"Operators in {self._experiment.name}, a step. One profiled pass: exploratory."]

    def _table(self) -> pd.DataFrame:
        table = self._by_arm()
        if len(table.columns) > 1:
            table["gained"] = table.iloc[:, -1] - table.iloc[:, 0]
        largest = table.iloc[:, -1].abs().nlargest(OPERATORS_SHOWN).index
        shown = table.loc[largest].map(wording.seconds)
        return shown.rename_axis(index="operator", columns=None).reset_index()


class Calls(Profile):
    @property
    def frame(self) -> pd.DataFrame:
        """One row a call, in order. `seconds` is its time over the number of steps."""
        return pd.DataFrame(
            {"arm": trial.arm} | call for trial in self._counted() for call in trial.calls
        )


class SameWork(Result):
    def __init__(self, experiment: Experiment, tolerance: float) -> None:
        super().__init__(experiment)
        self._tolerance = tolerance

    @property
    def frame(self) -> pd.DataFrame:
        """One row a candidate. A check is None where the steps had no tensors to compare."""
        return pd.DataFrame(self._checks())

    def _checks(self) -> list[Json]:
        baseline, *candidates = self._counted()
        return [
            {
                "baseline": baseline.arm,
                "candidate": trial.arm,
                "same_samples": _same_samples(baseline.checksums, trial.checksums),
                "same_outputs": _same_outputs(baseline.checksums, trial.checksums, self._tolerance),
            }
            for trial in candidates
        ]

    def _lines(self) -> list[str]:
        words = {True: "the same", False: "DIFFERENT", None: "not checked"}
        steps = len(self._counted()[0].checksums)
        return [
            f"“{check['candidate']}” against “{check['baseline']}”, over {steps} steps: "
            f"batches {words[check['same_samples']]}, outputs {words[check['same_outputs']]}."
            for check in self._checks()
        ]


def _same_samples(first: list[Json], second: list[Json]) -> bool | None:
    ours, theirs = ([step["batch"] for step in steps] for steps in (first, second))
    return ours == theirs if any(ours + theirs) else None


def _same_outputs(first: list[Json], second: list[Json], tolerance: float) -> bool | None:
    ours, theirs = ([out for step in steps for out in step["output"]] for steps in (first, second))
    if not ours + theirs:
        return None
    return len(ours) == len(theirs) and all(
        a["shape"] == b["shape"]
        # The first sum is of magnitudes, and sets the scale for rounding errors in all three.
        and all(
            math.isclose(x, y, rel_tol=0, abs_tol=tolerance * a["sums"][0])
            for x, y in zip(a["sums"], b["sums"], strict=True)
        )
        for a, b in zip(ours, theirs, strict=True)
    )
