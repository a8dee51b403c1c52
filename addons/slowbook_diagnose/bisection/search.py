"""The binary search: compare the good and bad versions, bisect, and confirm the final pair."""

import itertools
import math
import sys
from collections.abc import Callable

import pandas as pd

from slowbook.book import experiments
from slowbook.book.session import active
from slowbook.environments import builds, releases
from slowbook.errors import BadInput, WorkloadError
from slowbook.explain.comparison import Comparison
from slowbook.explain.results import Result
from slowbook.measure.arm import Arm
from slowbook_diagnose.git.arms import at_commit, commits

LARGEST_MARGIN = 1.25  # a probe that is this much slower counts as slow, whatever the ends' ratio
WARMUP_STEPS = 2


class VersionSearch:
    """A binary search over versions: releases of torch, or commits by short hash."""

    def __init__(self, job: Arm, good: str, bad: str, steps: int | None) -> None:
        state, self._run = active()
        self.precision, self._quick = state.values["precision"], state.values["quick"]
        self.by_commit = not releases.is_a_version(good)
        self.kind, self.prefix = ("commit", "") if self.by_commit else ("release", "torch ")
        self.subjects = commits(self._run, good, bad) if self.by_commit else {}
        self.good, *_, self.bad = self.subjects or (good, bad)
        self.last_good, self.first_slow = self.good, self.bad
        self._job, self._steps = job, steps
        self.arms = {version: self._arm(version) for version in (self.good, self.bad)}
        self.ratios = {self.good: 1.0}  # each version's time ratio to the good one
        self.skipped: list[str] = []
        self.between: list[str] = []
        self.builds: list[pd.DataFrame] = []
        self.differ = self.found = False
        self.final_comparison: Comparison | None = None
        self._seconds: dict[str, float] = {}  # the time of one step, by version

    def compare_ends(self) -> Comparison:
        """Compare the good and bad versions, and decide whether there is a slowdown to find."""
        calibration = experiments.trace(
            self.arms[self.bad], steps=5, warmup=WARMUP_STEPS, name="calibration"
        )
        self._count = self._steps_for(calibration.frame.seconds[0])
        pair = self.arms[self.good], self.arms[self.bad]
        self.ends = self.compare(*pair, "the two ends", self._count, share=0.4)
        self._note(self.bad, self.ends)
        ratio = self.ratios[self.bad]
        # A quick run has no confidence interval, so the ratio alone decides.
        self.differ = (
            ratio > 1 + self.precision / 100 if self._quick else self.ends.gate == "tripped"
        )
        self.margin = min(math.sqrt(max(ratio, 1)), LARGEST_MARGIN)
        return self.ends

    def narrow(self) -> None:
        """Binary-search the versions, to find the last good one and the first slow one."""
        known = (self.subjects or self._run.releases()) if self.differ else []
        self.between = remaining = [v for v in known if self.lies_between(self.good, v, self.bad)]
        self.last_good, self.first_slow = self.good, self.bad
        while remaining := [version for version in remaining if version not in self.skipped]:
            middle = len(remaining) // 2
            version = remaining[middle]
            if not self._probe(version):
                self.skipped.append(version)
            elif self.ratios[version] > self.margin:
                self.first_slow, remaining = version, remaining[:middle]
            else:
                self.last_good, remaining = version, remaining[middle + 1 :]

    def confirm(self) -> Comparison | None:
        """Compare the last good and first slow versions again, in fresh processes.

        Return None if the original good and bad versions showed no slowdown.
        """
        if self.differ:
            self.final_comparison = self.compare(
                *self.pair, "the final pair", self.pair_steps, share=0.7
            )
            self.found = self._quick or self.final_comparison.gate == "tripped"
            if self.last_good == self.good:  # replace the earlier timing of the same pair
                self._note(self.first_slow, self.final_comparison)
        return self.final_comparison

    def compare(
        self, first: Arm, second: Arm, name: str, steps: int, share: float, limit: float = 0.0
    ) -> Comparison:
        """Time two variants, and check whether the second is over `limit` percent slower.

        `limit` defaults to the search's precision. `share` is the share of the time budget to use.
        """
        amounts: dict = {"steps": steps, "warmup": WARMUP_STEPS, "share": share, "unit": "step"}
        return experiments.compare(
            first, second, name=name, limit=limit or self.precision, **amounts
        )

    @property
    def pair(self) -> tuple[Arm, Arm]:
        """The variants for the last good and the first slow version."""
        return self.arms[self.last_good], self.arms[self.first_slow]

    @property
    def pair_steps(self) -> int:
        """The number of steps per trial when timing the last good and first slow versions."""
        return self._steps_for(self._seconds[self.first_slow])

    @property
    def measured(self) -> list[str]:
        """The versions that have been measured, oldest first."""
        return sorted(self.ratios, key=self._order)

    @property
    def later(self) -> list[str]:
        """The versions that were measured, from the first slow one on."""
        return self.measured[self.measured.index(self.first_slow) :] if self.found else []

    def later_changes(self) -> list[str]:
        """Return a phrase for each slowdown or recovery after the first slow version."""
        beyond = self.margin**2  # two probes are compared, and each has its own noise
        changes = {
            (a, b): self.ratios[b] / self.ratios[a] for a, b in itertools.pairwise(self.later)
        }
        return [
            f"{'got slower again' if change > 1 else 'partly recovered'} between {a} and {b}"
            for (a, b), change in changes.items()
            if not 1 / beyond < change < beyond
        ]

    def lies_between(self, first: str, version: str, last: str) -> bool:
        """Say whether a version comes after `first` and before `last`."""
        return self._order(first) < self._order(version) < self._order(last)

    @property
    def _order(self) -> Callable[[str], tuple[int, ...]]:
        """A sort key that puts versions in order."""
        commits = list(self.subjects)
        return (lambda commit: (commits.index(commit),)) if commits else builds.parse_version

    def _arm(self, version: str) -> Arm:
        """Install a torch release or check out a commit, and return the job variant using it."""
        job = self._job.but(self.prefix + version)
        if self.by_commit:
            return at_commit(self._run, job, version)
        beside = None if job.python == sys.executable else job.python
        (python,) = self._run.interpreters([version], required=True, beside=beside).values()
        return job.but(job.label, python=python)

    def _steps_for(self, seconds: float) -> int:
        """Return how many steps a trial should time, given the seconds that one step takes.

        The user's own count is used if given. Otherwise commits get about a second of steps, and
        releases a multiple of 50, or fewer if that would take over half a second. The least is 3.
        """
        if self.by_commit:  # a project's steps vary more, and it starts more slowly
            return self._steps or max(3, round(1 / seconds))
        return self._steps or max(3, min(50 * math.ceil(0.002 / seconds), int(0.5 / seconds)))

    def _probe(self, version: str) -> bool:
        """Time a version against the good one. Return False if it had to be skipped."""
        good, name = self.arms[self.good], f"probe of {version}"
        # Ask for twice the time, which leaves as much again for the final pair.
        ends = good, self.arms[self.bad]
        if not (allowed := self._run.time_for(self.prefix + version, *ends, points=2, share=0.05)):
            return False
        try:
            arm = self.arms[version] = self._arm(version)
            if self.by_commit:
                limit = 100 * (self.margin - 1)
                probe = self.compare(good, arm, name, self._count, 0.15, limit)
                probe.irrelevant_caveats.add("same_code")  # many commits change only other files
                self._note(version, probe)
            else:
                amounts: dict = {"steps": self._count, "warmup": WARMUP_STEPS, "budget": allowed}
                self._note(version, experiments.sweep(good, arm, name=name, trials=2, **amounts))
        except (BadInput, WorkloadError) as error:
            why = f"It was skipped: {str(error).splitlines()[-1]}"
            self._run.not_run(self.prefix + version, why)
            return False
        return True

    def _note(self, version: str, result: Result) -> None:
        """Record a measured version's time ratio, step time and torch build information."""
        (row,) = result.rows()
        self.ratios[version], self._seconds[version] = row["time_ratio"], row["candidate_seconds"]
        self.builds.append(result.builds)
