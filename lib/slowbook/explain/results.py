"""The base classes of results, which give them data frames and show them in a notebook."""

import textwrap
from collections.abc import Sequence
from html import escape
from urllib.parse import quote

import pandas as pd

from slowbook import redaction
from slowbook.explain import wording
from slowbook.measure.trials import Experiment, Trial
from slowbook.records.findings import Caveat, ComparisonRow, Named

_STEP_FIELDS = ("start", "wait_seconds", "step_seconds", "device_seconds", "size", "epoch")


class TextResult:
    """Sentences and an optional table to show in a notebook, with any markup in them escaped."""

    def __init__(self, *lines: str) -> None:
        self.given = list(lines)

    def lines(self) -> list[str]:
        """Return the sentences that come before the table."""
        return self.given

    def table(self) -> pd.DataFrame | None:
        """Return the table to show, if there is one."""
        return None

    def answers(self) -> list[str]:
        """Return the concluding sentences, which are shown in bold."""
        return []

    def __repr__(self) -> str:
        lines, table, answers = self._without_secrets()
        shown = [] if table is None else [table.to_string(index=False, **_NUMBERS)]
        return "\n".join([*lines, *shown, *answers])

    def _repr_html_(self) -> str:
        """Show the result in Jupyter."""
        return self.html()

    def _without_secrets(self) -> tuple[list[str], pd.DataFrame | None, list[str]]:
        """Return the result's sentences, table and conclusions with secrets removed, unescaped."""
        table = self.table()
        table = None if table is None else table.map(redaction.redacted).map(wording.yes_or_no)
        return redaction.redacted(self.lines()), table, redaction.redacted(self.answers())

    def html(self) -> str:
        """Render the result's sentences, table and answers as HTML."""
        lines, table, answers = self._without_secrets()
        paragraphs = "".join(map(_paragraph, lines))
        shown = "" if table is None else table.to_html(index=False, border=0, **_NUMBERS)
        shown += "".join(f"<p><b>{escape(line)}</b></p>" for line in answers)
        # JupyterLab would typeset whatever stands between two dollar signs.
        return f'<div class="result tex2jax_ignore mathjax_ignore">{paragraphs}{shown}</div>'


def _paragraph(line: str) -> str:
    """Return a line as HTML. An indented line is shown as code."""
    is_code = line.startswith("    ")
    return f"<pre>{escape(textwrap.dedent(line))}</pre>" if is_code else f"<p>{escape(line)}</p>"


class Conclusion(TextResult):
    """Concluding sentences, shown in bold."""

    def lines(self) -> list[str]:
        """Return no introductory sentences, since all of a conclusion is shown in bold."""
        return []

    def answers(self) -> list[str]:
        """Return the conclusion's sentences."""
        return self.given


class ReportLink(TextResult):
    """Sentences, and a link to the full report."""

    def __init__(self, page: str, *lines: str) -> None:
        super().__init__(*lines)
        self._page = page

    def __repr__(self) -> str:
        return f"{super().__repr__()}\nReport: {self._page}"

    def html(self) -> str:
        """Render the result as HTML, with a link to the report."""
        link = f'<a href="{quote(self._page)}">{escape(self._page)}</a>'
        return f'{super().html()}<p class="mathjax_ignore">Report: {link}</p>'


_NUMBERS: Named = {"float_format": wording.significant, "na_rep": ""}


class Result(TextResult):
    """The base class of an experiment's result."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment

    @property
    def steps(self) -> pd.DataFrame:
        """A data frame with each step's times and returned values, warm-up steps included."""
        return pd.DataFrame(
            row for trial in self.counted() for row in _step_rows(trial, self.tags(trial))
        ).astype({"device_seconds": float})

    @property
    def trials(self) -> pd.DataFrame:
        """A data frame with the mean step time of each trial that the result is based on."""
        return pd.DataFrame(
            self.tags(trial)
            | {"round": trial.round, "steps": trial.steps, "seconds": trial.seconds_per()}
            for trial in self.counted()
        )

    @property
    def builds(self) -> pd.DataFrame:
        """A row for each variant, with its versions, libraries, threads and precision settings."""
        latest = {trial.arm: trial.facts.build for trial in self.experiment.trials}
        return pd.DataFrame({"arm": arm} | build._asdict() for arm, build in latest.items())

    def counted(self) -> list[Trial]:
        """Return the trials that the result is based on."""
        return [trial for arm in self.experiment.arms for trial in self.experiment.counted(arm)]

    def tags(self, trial: Trial) -> Named:
        """Return the column values that identify a trial's variant in the result's data frames."""
        return {"arm": trial.arm}

    def rows(self) -> list[ComparisonRow]:
        """Return the time ratios that this result adds to finding.json. The base class has none."""
        return []

    def caveats(self) -> list[Caveat]:
        """Return warnings about what could make this result misleading. The base class has none."""
        return []


def wait_share(trials: Sequence[Trial]) -> float:
    """Return the fraction of the trials' time that was spent waiting for data."""
    return sum(t.wait_seconds for t in trials) / sum(t.seconds for t in trials)


def seconds_per(trials: Sequence[Trial], unit: str) -> float:
    """Return the mean time per step or other unit. A median would hide stalls."""
    work = sum(trial.steps if unit == "step" else trial.size for trial in trials)
    return sum(trial.seconds for trial in trials) / work


def _step_rows(trial: Trial, tags: Named) -> list[Named]:
    """Return a data frame row for each step of a trial, with its times and returned values."""
    rows: list[Named] = []
    windows = [("warmup", trial.warmup)] if trial.warmup else []
    for phase, window in [*windows, *(("timed", window) for window in trial.windows)]:
        for index, signals in enumerate(window.signals):
            recorded = {name: getattr(window, name)[index] for name in _STEP_FIELDS}
            elapsed = recorded["start"] - (rows[0] if rows else recorded)["start"]
            place = {"round": trial.round, "phase": phase, "step": len(rows), "elapsed": elapsed}
            ours = tags | place | recorded
            rows.append(ours | {k: v for k, v in (signals or {}).items() if k not in ours})
    return rows


def is_clear_gain(row: ComparisonRow, most_time_ratio: float) -> bool:
    """Say whether a variant is clearly faster, with a time ratio of at most `most_time_ratio`.

    The whole confidence interval must lie below 1, and the gain must not be negligible.
    """
    is_faster = row["verdict"] == "faster" and not row["negligible"]
    return is_faster and row["time_ratio"] <= most_time_ratio
