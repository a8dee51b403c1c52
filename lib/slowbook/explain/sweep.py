"""The result of a sweep: a few trials at many settings, with no intervals."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from slowbook.explain import caveats, figures, wording
from slowbook.explain.results import Result, seconds_per, wait_share
from slowbook.measure import statistics
from slowbook.measure.trials import Experiment, Trial
from slowbook.records.findings import ComparisonRow, Named


class Point(NamedTuple):
    """The trials of every variant at one combination of settings."""

    settings: Named
    trials: list[list[Trial]]  # of each variant, the baseline first
    taken_from: str = ""  # the comparison that had already measured these settings, if any


class Sweep(Result):
    """The result of `sweep`. Its table, plot and text all come from `points`, so they agree."""

    def __init__(
        self, experiment: Experiment, labels: Sequence[str], points: Sequence[Point], unit: str
    ) -> None:
        super().__init__(experiment)
        self._labels, self._points, self._unit = labels, points, unit
        self._tags = {id(t): tags for tags, _, trials in self._arms() for t in trials}

    @property
    def frame(self) -> pd.DataFrame:
        """A data frame with a row for each trial of the sweep.

        `time_ratio` is against the first variant, with the same settings and in the same round.
        """
        return pd.DataFrame(
            tags
            | {
                "round": trial.round,
                "seconds": trial.seconds_per(self._unit),
                "time_ratio": ratio,
                "wait_share": wait_share([trial]),
            }
            for tags, baseline, trials in self._arms()
            for trial, ratio in zip(trials, self._ratios(baseline, trials), strict=True)
        )

    @property
    def points(self) -> pd.DataFrame:
        """A data frame with each variant's time and time ratio at each combination of settings.

        `lowest` and `highest` are the extremes among the ratios of single runs.
        """
        return pd.DataFrame(
            tags
            | {
                "seconds": seconds_per(trials, self._unit),
                "time_ratio": self._ratio(baseline, trials),
                "lowest": min(self._ratios(baseline, trials)),
                "highest": max(self._ratios(baseline, trials)),
                "wait_share": wait_share(trials),
            }
            for tags, baseline, trials in self._arms()
        )

    def plot(self) -> plt.Axes:
        """Plot each variant's time ratio to the first variant, against the first swept setting."""
        return figures.swept(self._candidates, list(self._points[0].settings), self._labels[0])

    def in_words(self) -> str:
        """Return a sentence with each variant's time ratio to the first, at every swept setting."""
        names, sentences = list(self._points[0].settings), []
        for arm, arm_points in self._candidates.groupby("arm", sort=False):
            ratios = [
                f"{wording.ratio(row['time_ratio'])}×"
                + (" at " if names else "")
                + ", ".join(f"{name} = {row[name]}" for name in names)
                for row in arm_points.to_dict("records")
            ]
            sentences.append(f"“{arm}” took {wording.listed(ratios)}")
        return f"Against the time of “{self._labels[0]}”, {'; '.join(sentences)}."

    def rises(self) -> bool | None:
        """Say whether the last variant gets clearly slower, relative to the first, along the sweep.

        It is False if the ratio clearly falls anywhere, or ends no higher; and None if it is
        unclear.
        """
        return _rises(self._last_arm[["lowest", "time_ratio", "highest"]].to_numpy())

    def falls(self) -> bool | None:
        """Say whether the last variant gets clearly faster, relative to the first, along the sweep.

        It is False if the ratio clearly rises anywhere, or ends no lower; and None if it is
        unclear.
        """
        return _rises(-self._last_arm[["highest", "time_ratio", "lowest"]].to_numpy())

    @property
    def _last_arm(self) -> pd.DataFrame:
        """The last variant's times and ratios at each combination of settings, as a data frame."""
        return self.points[self.points.arm == self._labels[-1]]

    def counted(self) -> list[Trial]:
        """Return the trials of every variant at every combination of settings in the sweep."""
        return [trial for _, _, trials in self._arms() for trial in trials]

    def tags(self, trial: Trial) -> Named:
        """Return the swept settings and the variant's label for a trial, as data frame columns."""
        return self._tags[id(trial)]

    def rows(self) -> list[ComparisonRow]:
        """Return the sweep's time ratios for finding.json, except those from reused trials."""
        return [
            {
                "id": f"{self.experiment.name}: {trials[0].arm}",
                "role": "sweep",
                "baseline": point.trials[0][0].arm,
                "candidate": trials[0].arm,
                "method": self.experiment.method,
                "pairs": len(trials),
                "unit": self._unit,
                "baseline_seconds": seconds_per(point.trials[0], self._unit),
                "candidate_seconds": seconds_per(trials, self._unit),
                "time_ratio": self._ratio(point.trials[0], trials),
                "low": None,
                "high": None,
                "verdict": "inconclusive",
            }
            for point in self._points
            if not point.taken_from
            for trials in point.trials[1:]
        ]

    def lines(self) -> list[str]:
        """Return the notes shown above the sweep's table."""
        runs = wording.count(len(self.experiment.counted_rounds), "run")
        return [
            f"Exploratory: {runs} of each variant, and no interval.",
            *(
                f"At {', '.join(f'{name} = {value}' for name, value in point.settings.items())}, "
                f"these are the trials of “{point.taken_from}”."
                for point in self._points
                if point.taken_from
            ),
            *(f"Caveat: {caveat['text']}" for caveat in caveats.of_experiment(self.experiment)),
        ]

    def table(self) -> pd.DataFrame:
        """Return a table of each variant's time and time ratio at each combination of settings."""
        points = self.points
        ratios = points.time_ratio.map(wording.ratio) + "×"
        names = points[[*self._points[0].settings, "arm"]].rename(columns={"arm": "variant"})
        return names.assign(
            **{
                f"time per {self._unit}": points.seconds.map(wording.seconds),
                "time relative to the first variant": ratios.where(
                    points.arm != self._labels[0], ""
                ),
                "waiting for data": points.wait_share.map("{:.0%}".format),
            }
        )

    @property
    def _candidates(self) -> pd.DataFrame:
        """The sweep's times and ratios without the baseline's, unless it is the only variant."""
        points = self.points
        return points[points.arm != self._labels[0]] if self._labels[1:] else points

    def _arms(self) -> Iterator[tuple[Named, list[Trial], list[Trial]]]:
        """Yield three items for each variant at each combination of settings.

        They are the settings with the variant's label, the baseline's trials, and the variant's
        own.
        """
        for point in self._points:
            for label, trials in zip(self._labels, point.trials, strict=True):
                yield point.settings | {"arm": label}, point.trials[0], trials

    def _ratios(self, baseline: list[Trial], trials: list[Trial]) -> list[float]:
        """Return each trial's time divided by that of the baseline's trial in the same round."""
        pairs = zip(baseline, trials, strict=True)
        return [
            arm_points.seconds_per(self._unit) / first.seconds_per(self._unit)
            for first, arm_points in pairs
        ]

    def _ratio(self, baseline: list[Trial], trials: list[Trial]) -> float:
        """Return the Hodges-Lehmann estimate of a variant's time ratio to the baseline."""
        ratios = self._ratios(baseline, trials)
        return statistics.estimate([1.0] * len(ratios), ratios).time_ratio


def _rises(points: np.ndarray) -> bool | None:
    """Say whether a series of time ratios clearly rises, or return None if that is unclear.

    Each row of `points` has the lowest, central and highest ratio at one setting.
    """
    falls_somewhere = any(later[2] < first[0] for first, later in itertools.combinations(points, 2))
    if falls_somewhere or points[-1][1] <= points[0][1]:
        return False
    return True if points[-1][0] > points[0][2] else None
