"""A bisection from end to end, as a notebook calls it, and its finding."""

import pandas as pd
import seaborn as sns
from IPython.display import display

from slowbook.book import experiments, kernel
from slowbook.book.session import active
from slowbook.environments.builds import parse_version
from slowbook.errors import BadInput, WorkloadError
from slowbook.explain import builds, wording
from slowbook.explain.comparison import Comparison
from slowbook.explain.results import TextResult
from slowbook.measure.arm import Arm, check_arms
from slowbook_diagnose.bisection.operators import SlowOperator
from slowbook_diagnose.bisection.search import WARMUP_STEPS, VersionSearch
from slowbook_diagnose.comparing.gains import Gains, gains

HELD = ("python", "numpy", "blas", "mkl")  # the same in every release, where the packages allow


class Bisection:
    """A bisection, run by calling its stages in order. A stage with nothing to do returns None."""

    def __init__(self, job: Arm, good: str, bad: str, steps: int | None = None) -> None:
        check_arms([job])
        self._state, self._run = active()
        self._search, self._given = VersionSearch(job, good, bad, steps), (good, bad)
        self._by_line: Gains | None = None
        self._operator: SlowOperator | None = None
        self._changes: dict[str, list[str]] = {}
        self._script: str | None = None
        self._alone: Comparison | None = None

    def compare_ends(self) -> Comparison:
        """Time the known good version against the known bad one, and return the comparison."""
        return self._search.compare_ends()

    def narrow(self) -> Comparison | None:
        """Bisect to the last good and first slow versions, then compare those two again."""
        self._search.narrow()
        return self._search.confirm()

    def show_history(self) -> None:
        """Plot each measured version's time against the good one's."""
        search, history = self._search, self._history()
        axes = sns.lineplot(history, x="release", y="time_ratio", marker="o", linestyle=":")
        axes.set(yscale="log", xlabel=f"each {search.kind} measured")
        axes.set(ylabel=f"time relative to {search.good}")
        axes.tick_params(axis="x", rotation=30 * search.by_commit)
        axes.margins(0.12)
        values = [f"{wording.ratio(ratio)}×" for ratio in history.time_ratio]
        for value, place in zip(values, enumerate(history.time_ratio), strict=True):
            axes.annotate(value, place, (6, 4), textcoords="offset points")
        points = ", ".join(f"{v} {value}" for v, value in zip(search.measured, values, strict=True))
        text = f"Each {search.kind}'s time relative to {search.good}: {points}."
        experiments.show(axes, text, opening=True)
        self._run.answer(f"How does each {search.kind} compare?", text)

    def explain(self) -> None:
        """Report what got slower: source lines for commits, or the operator for torch releases."""
        search = self._search
        if search.found and search.final_comparison and search.by_commit:
            self._by_line = gains(search.final_comparison)
            self._run.answer("Which lines?", "\n".join(self._by_line.lines()), why=True)
        elif search.found:
            operator = self._operator = SlowOperator(search)
            added = operator.calls.added_seconds.map(wording.seconds)
            shown = operator.calls[["name", "shapes"]].assign(**{"added to a step": added})
            display(operator.profile, shown.head(5).set_index("name"))
            text = f"Most of the added time is in calls of {operator.called_as}."
            self._run.answer("Which operator?", text, why=True)

    def compare_builds(self) -> pd.DataFrame | None:
        """Report how the measured versions' builds differ, such as in Python, NumPy or BLAS.

        Return a table of the builds when bisecting torch releases, and None for commits.
        """
        search = self._search
        known = pd.concat(search.builds).drop_duplicates("arm")
        labels = [search.arms[version].label for version in search.measured]
        if unheld := [name for name in builds.differences(known, labels) if name in HELD]:
            text = f"Not the same in every {search.kind} measured: {', '.join(unheld)}."
            self._run.note("not_held", text)
        self._changes = builds.differences(known, [arm.label for arm in search.pair])
        if self._operator:
            text = f"From {search.last_good} to {search.first_slow}, {self._changed}."
            self._run.answer("What changed in the build?", text, why=True)
        return None if search.by_commit else builds.table(known, labels)

    def isolate(self) -> Comparison | None:
        """Write the slow operator's calls to a stand-alone script, and time it in both releases."""
        if not self._operator:
            return None
        self._script = self._operator.script(self._run.device)
        kernel.write_workload(self._state.run, "slow_operator", self._script)
        first, second = (
            Arm("slow_operator", f"the script in {arm.label}", python=arm.python)
            for arm in self._search.pair
        )
        steps = max(self._operator.steps - WARMUP_STEPS, 1)
        try:
            self._alone = self._search.compare(first, second, "the script", steps, share=1.0)
        except (BadInput, WorkloadError) as error:
            self._run.not_run("the stand-alone script", str(error).splitlines()[-1])
        return self._alone

    def bug_report(self) -> str:
        """Return a bug report for PyTorch's maintainers, or "" if no release is to blame."""
        search, operator = self._search, self._operator
        if not (operator and search.final_comparison):
            return ""
        build, row = operator.profile.builds.iloc[-1], search.final_comparison.rows()[0]
        return (
            f"Title: {operator.called_as} is slower in {search.first_slow} than in "
            f"{search.last_good}\n\nOur workload takes {_ratio(search.final_comparison)} the time "
            f"in torch {search.first_slow} that it takes in {search.last_good} (95% interval, "
            f"{row['pairs']} pairs of processes). Most of the added time is in "
            f"{operator.called_as}, on inputs such as {operator.calls.shapes.iloc[0]}. The script "
            f"below {self._script_result}.\n\nDevice: {self._run.environment['Device']}, "
            f"{wording.count(build.threads, 'thread')}, Python {build.python}.\nBetween the two, "
            f"{self._changed}.\n\n```python\n{self._script}```"
        )

    def conclude(self) -> TextResult:
        """Save the bisection's result, with its headline and advice, as the run's finding."""
        search, operator = self._search, self._operator
        if search.found and (gaps := self._gaps()):
            text = f"The change may be anywhere after {search.last_good}: {'; '.join(gaps)}."
            self._run.note("range", text)
        shapes = operator.calls.drop(columns="arguments").to_dict("records") if operator else []
        return self._run.conclude(
            headline=self._headline(),
            advice=self._advice() if search.found else "",
            operators=operator.profile if operator else None,
            details={
                "first_slow": search.first_slow if search.found else None,
                "last_good": search.last_good if search.found else None,
                "history": self._history().to_dict("records"),
                "skipped": search.skipped,
                "shapes": shapes,
                "build_changes": self._changes if search.found else {},
                "script": self._script,
                "script_reproduces": self._reproduces if search.found else None,
                "bug_report": self.bug_report() or None,
                "gained": self._by_line.details() if self._by_line else None,
                "listing": self._listing(),
            },
        )

    def _history(self) -> pd.DataFrame:
        """Return each measured version with its time ratio."""
        versions, ratios = self._search.measured, self._search.ratios
        return pd.DataFrame({"release": versions, "time_ratio": [ratios[v] for v in versions]})

    @property
    def _changed(self) -> str:
        """How the builds of the last good and first slow versions differ, in words."""
        return builds.in_words(self._changes)

    @property
    def _reproduces(self) -> bool:
        """Whether the stand-alone script showed the slowdown."""
        return self._alone is not None and self._alone.gate == "tripped"

    @property
    def _script_result(self) -> str:
        """A phrase that says whether the stand-alone script reproduced the slowdown."""
        if self._alone and self._reproduces:
            return f"reproduces it, at {_ratio(self._alone)} the time"
        return "was not shown to reproduce it"

    def _headline(self) -> str:
        """Return the sentence that names the first slow version, or says why there is none."""
        search = self._search
        if not search.final_comparison:
            how = "is not" if search.ends.gate == "passed" else "was not shown to be"
            return (
                f"{search.prefix}{search.bad} {how} over {search.precision:g}% slower than "
                f"{search.good}, so nothing was bisected."
            )
        taking = f"{_ratio(search.final_comparison)} the time of {search.last_good}"
        if search.found:
            first = search.prefix + search.first_slow
            among = " of those measured" if self._gaps() else ""
            return f"{first} is the first slow {search.kind}{among}, taking {taking}."
        return (
            f"{search.bad} is slower than {search.good}, perhaps by small steps, as no one "
            f"{search.kind} was confirmed: {search.first_slow} takes {taking}."
        )

    def _listing(self) -> dict[str, str]:
        """Return the labelled sentences shown under the headline, such as the first slow commit."""
        search = self._search
        good, bad = (
            version
            if version.startswith(given) or given.startswith(version)
            else f"{given} ({version})"
            for given, version in zip(self._given, (search.good, search.bad), strict=True)
        )
        ends = f"{bad} takes {_ratio(search.ends)} the time of {good}."
        listing = {"The two ends": ends}
        if search.found and search.by_commit:
            listing["The commit"] = f"{search.first_slow} {search.subjects[search.first_slow]}"
        if self._operator:
            listing["Shapes"] = "; ".join(self._operator.calls.shapes.head(2))
            listing["Script"] = f"A script of those calls alone {self._script_result}."
        if changes := search.later_changes():
            listing["History"] = (
                f"The time changed again later: it {', and '.join(changes)}. That is exploratory."
            )
        return listing

    def _advice(self) -> str | tuple[str, str]:
        """Return advice for the user, with a `git diff` or `pip install` command to run."""
        search = self._search
        if search.by_commit:
            return "See what it changed.", f"git diff {search.last_good} {search.first_slow}"
        best = min(search.later, key=search.ratios.__getitem__)
        ratio, slow = (search.ratios[version] for version in (best, search.first_slow))
        script = "A script and text for an upstream bug report are at the end of the notebook."
        if ratio > slow / search.margin**2:
            words = f"No later release that was measured fixes it, so stay on {search.last_good}."
            return f"{words} {script}", f"pip install torch=={search.last_good}"
        words = (
            f"Move on to {best}, which took {wording.ratio(ratio)}× the time of {search.good}, "
            f"where {search.first_slow} took {wording.ratio(slow)}×. If that is still too slow, "
            f"stay on {search.last_good}."
        )
        return f"{words} {script}", f"pip install torch=={best}"

    def _gaps(self) -> list[str]:
        """Return a phrase for each unmeasured version between the last good and first slow one."""
        search, first, last = self._search, self._search.last_good, self._search.first_slow
        gaps = [f"{v} was skipped" for v in search.skipped if search.lies_between(first, v, last)]
        if search.by_commit:
            return gaps
        (major, minor, *_), (last_major, last_minor, *_) = map(parse_version, (first, last))
        served = {parse_version(version)[:2] for version in search.between}
        minors = range(minor + 1, last_minor) if major == last_major else ()
        missing = [f"{major}.{minor}" for minor in minors if (major, minor) not in served]
        return gaps + [f"the package source has no {name} to install" for name in missing]


def _ratio(result: Comparison) -> str:
    """Format a comparison's time ratio with its confidence interval."""
    return wording.ratio_with_interval(result.rows()[0])
