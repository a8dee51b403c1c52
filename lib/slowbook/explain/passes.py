"""Results of running each variant once: step times, operator times, or a check of its outputs."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns

from slowbook.explain import figures, wording
from slowbook.explain.results import Result, wait_share
from slowbook.measure.trials import Experiment
from slowbook.records.findings import Check, OperatorRow
from slowbook.records.passes import Checksum, LoaderSamples

OPERATORS_SHOWN = 5


class Trace(Result):
    """The result of `trace`: every step of one run of each variant."""

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each variant: step time, data wait and the last 20,000 characters printed."""
        return pd.DataFrame(
            {
                "arm": trial.arm,
                "seconds": trial.seconds_per(),
                "wait_share": wait_share([trial]),
                "output": trial.output,
            }
            for trial in self.counted()
        )

    def plot(self, y: str = "ms", x: str = "step", **labels: Any) -> plt.Axes:
        """Plot column `y` of the `steps` frame against `x`, for each variant. `ms` is step time.

        Other arguments, such as `ylabel` or `yscale`, go to the axes.
        """
        steps = self.steps.query("phase == 'timed'").eval(
            "ms = 1000 * (wait_seconds + step_seconds)"
        )
        draw = sns.lineplot if x == "step" else sns.scatterplot
        axes = draw(steps, x=x, y=y, hue="arm", style="arm", ax=plt.subplots()[1])
        axes.set(**{"ylabel": "ms a step" if y == "ms" else y} | labels)
        figures.legend_above(axes)
        return axes

    def timeline(self) -> plt.Axes:
        """Draw a timeline of when each step ran, and when its batch was loaded.

        The step must return the keys `began` and `ended`: the values of `time.perf_counter()`
        before and after its batch was loaded.
        """
        by_arm = self.steps.query("phase == 'timed'").groupby("arm", sort=False)
        size = 6.4, 0.7 + 1.05 * len(by_arm)
        _, panels = plt.subplots(len(by_arm), 1, figsize=size, layout="constrained", sharex=True)
        for axes, (label, rows) in zip(np.atleast_1d(panels), by_arm, strict=True):
            model = rows.start + rows.wait_seconds, rows.step_seconds
            for lane, (began, lasted) in enumerate([model, (rows.began, rows.ended - rows.began)]):
                bars = list(zip(1000 * (began - rows.start.min()), 1000 * lasted, strict=True))
                axes.broken_barh(bars, (lane - 0.4, 0.8), facecolor=f"C{lane}")
            axes.set(yticks=[0, 1], yticklabels=["model", "loading"])
            axes.set_title(label, loc="left", size=10)
        axes.set(xlabel="ms since the first of these steps began")
        return axes

    def lines(self) -> list[str]:
        """Return the note shown above the table, which warns that each variant ran only once."""
        return ["Exploratory: one run of each variant."]

    def table(self) -> pd.DataFrame:
        """Return a table with each variant's mean step time and share of time waiting for data."""
        return self.frame.drop(columns="output").rename(columns={"arm": "variant"})


class Profile(Result):
    """The result of `profile`: the time in each operator, for each variant."""

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each operator and variant, with the operator's self time in a step."""
        return pd.DataFrame(
            # Host and device work at once, so an operator costs the longer of the two.
            {"arm": trial.arm, "seconds": max(entry.host_seconds, entry.device_seconds)}
            | entry._asdict()
            for trial in self.counted()
            for entry in trial.found.operators
        )

    def _by_arm(self) -> pd.DataFrame:
        """Return a table of self time per step, with operators as rows and variants as columns."""
        table = self.frame.pivot_table("seconds", "name", "arm", "sum", fill_value=0.0)
        return table[[arm.label for arm in self.experiment.arms]]

    def plot(self) -> plt.Axes:
        """Draw the operators that take longest, with a bar for each variant."""
        table = 1000 * self._by_arm()
        table = table.loc[table.max(axis="columns").nlargest(OPERATORS_SHOWN).index[::-1]]
        axes = table.plot.barh(xlabel="ms a step, in the operator itself", ylabel="", width=0.8)
        for bars in axes.containers:
            axes.bar_label(bars, fmt=wording.significant, padding=3, size=9)
        axes.margins(x=0.12)
        figures.legend_above(axes)
        return axes

    def gained(self) -> list[OperatorRow]:
        """Return the operators that slowed down most from the first variant to the last."""
        table = self._by_arm()
        added = (table.iloc[:, -1] - table.iloc[:, 0]).nlargest(OPERATORS_SHOWN)
        within = {entry.name: entry.within for entry in self.counted()[-1].found.operators}
        return [
            {"name": name, "added_seconds": seconds, "within": within[name]}
            for name, seconds in added.items()
            if seconds > 0
        ]

    def lines(self) -> list[str]:
        """Return the note shown above the table, on how the operators were timed."""
        note = "Each operator's own time in a step, from one profiled pass, which is exploratory."
        if any("CUDA_LAUNCH_BLOCKING" in arm.env for arm in self.experiment.arms):
            note += " Each kernel was waited for, so that its time is its own operator's."
        return [note]

    def table(self) -> pd.DataFrame | None:
        """Return the table of each operator's time in each variant."""
        table = self._by_arm()
        if len(table.columns) > 1:
            table["difference"] = table.iloc[:, -1] - table.iloc[:, 0]
        largest = table.iloc[:, -1].abs().nlargest(OPERATORS_SHOWN).index
        shown = table.loc[largest].map(wording.seconds)
        if "within" in self.frame:
            shown.insert(0, "called as", self.frame.groupby("name").within.last())
        return shown.rename_axis(index="operator", columns=None).reset_index()


class CallProfile(Profile):
    """The result of `profile(calls=True)`: every operator call, with its arguments."""

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each operator call, in order. `seconds` is its time divided by the steps."""
        return pd.DataFrame(
            {"arm": trial.arm} | call._asdict()
            for trial in self.counted()
            for call in trial.found.calls
        )


class CheckResult(Result):
    """The base class of results that say whether variants get the same batches and outputs."""

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each candidate variant, on whether its samples and outputs match the baseline.

        A value is None where there was nothing to compare.
        """
        return pd.DataFrame(self.checks())

    def checks(self) -> list[Check]:
        """Return whether each candidate variant's samples and outputs match the baseline's."""
        raise NotImplementedError


class SameWork(CheckResult):
    """The result of `same_work`: whether the batches and outputs match the baseline's."""

    def __init__(self, experiment: Experiment, tolerance: float) -> None:
        super().__init__(experiment)
        self._tolerance = tolerance

    def checks(self) -> list[Check]:
        """Return whether each candidate's batches and outputs match the baseline's."""
        baseline, *candidates = self.counted()
        return [
            {
                "baseline": baseline.arm,
                "candidate": trial.arm,
                "same_samples": _same_samples(baseline.found.checksums, trial.found.checksums),
                "same_outputs": _same_outputs(
                    baseline.found.checksums, trial.found.checksums, self._tolerance
                ),
            }
            for trial in candidates
        ]

    def lines(self) -> list[str]:
        """Return a sentence for each candidate, on whether its batches and outputs match."""
        words = {True: "the same", False: "DIFFERENT", None: "not checked"}
        steps = len(self.counted()[0].found.checksums)
        return [
            f"“{check['candidate']}” against “{check['baseline']}”, over {steps} steps: "
            f"batches {words[check['same_samples']]}, outputs {words[check['same_outputs']]}."
            for check in self.checks()
        ]


class SameSamples(CheckResult):
    """The result of `same_work(epoch=True)`: whether the loaders give the same samples."""

    def checks(self) -> list[Check]:
        """Return whether each candidate variant's DataLoader gives the baseline's samples."""
        baseline, *candidates = self.counted()
        results = [
            compared_samples(baseline.found.samples, trial.found.samples) for trial in candidates
        ]
        return [
            Check(
                baseline=baseline.arm,
                candidate=trial.arm,
                same_outputs=None,
                same_samples=same,
                same_order=order if same else None,
            )
            for trial, (same, order) in zip(candidates, results, strict=True)
        ]

    def lines(self) -> list[str]:
        """Return a sentence for each variant, on whether its samples match the baseline's."""
        words = {True: "the same samples", False: "DIFFERENT samples", None: "not checked"}
        return [
            f"“{check['candidate']}”: {words[check['same_samples']]}"
            + (", in another order." if check["same_samples"] and not check["same_order"] else ".")
            for check in self.checks()
        ]


def compared_samples(
    first: LoaderSamples | None, second: LoaderSamples | None
) -> tuple[bool | None, bool]:
    """Return whether two DataLoaders give the same samples, and whether the order is the same.

    The first value is None if that cannot be told.
    """
    if not (first and second):
        return None, False
    count = min(len(first.content), len(second.content))
    ours, theirs = first.content[:count], second.content[:count]
    if len(set(theirs)) < 0.9 * len(set(ours)):  # each worker repeats the others
        return False, False
    if first.epochs:
        same = first.epochs[0].any_order == second.epochs[0].any_order
        return same, first.epochs == second.epochs
    if first.complete and second.complete:
        return Counter(first.content) == Counter(second.content), first.content == second.content
    # With only part of an epoch, we can only check that both loaders began with the same samples.
    shorter, longer = sorted((first.content, second.content), key=len)
    return set(shorter[: count // 2]) <= set(longer) or None, ours == theirs


def _same_samples(first: Sequence[Checksum], second: Sequence[Checksum]) -> bool | None:
    """Say whether two runs got identical batches, or return None if neither had any batches."""
    ours, theirs = ([step.batch for step in steps] for steps in (first, second))
    return ours == theirs if any(ours + theirs) else None


def _same_outputs(
    first: Sequence[Checksum], second: Sequence[Checksum], tolerance: float
) -> bool | None:
    """Say whether two runs' outputs agree within `tolerance`, or None if neither had outputs."""
    ours, theirs = ([out for step in steps for out in step.output] for steps in (first, second))
    if not ours + theirs:
        return None
    return len(ours) == len(theirs) and all(
        a.shape == b.shape
        and math.dist(a.fingerprint, b.fingerprint) <= tolerance * math.hypot(*a.fingerprint)
        for a, b in zip(ours, theirs, strict=True)
    )
