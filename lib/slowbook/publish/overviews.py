"""Render the pages that cover many runs: the index, and the page of a parameter grid."""

import base64
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, cast

from slowbook import stock
from slowbook.explain import wording
from slowbook.publish import machines
from slowbook.publish.pages import ORIGINALS, templates
from slowbook.records.findings import ComparisonRow, GridPlace, Named, Reported, Summary
from slowbook.surveys.record import NOTEBOOKS

_WORKBOOK = (*NOTEBOOKS, "operator_rewrites", ORIGINALS)  # listed whether or not they were run
_SAME_QUESTION = ("device", "budget", "seed")  # runs may differ in these and share a history


@dataclass
class Entry:
    """A row of the index: a notebook as it was shipped, or one edit of it."""

    notebook: str
    edit: str | None = None  # the digest of the edited workloads
    runs: dict[str, list[Summary]] = field(default_factory=dict)  # by machine, in display order

    @property
    def anchor(self) -> str:
        """The id of this entry's element on the index page."""
        return f"{self.notebook}-edited-{self.edit[:8]}" if self.edit else self.notebook

    @property
    def shipped(self) -> stock.BundledNotebook | None:
        """The bundled notebook's record, or None for an edited notebook or the user's own."""
        return None if self.edit else stock.notebooks().get(self.notebook)

    @property
    def all_runs(self) -> list[Summary]:
        """This notebook's runs, from all machines."""
        return [run for runs in self.runs.values() for run in runs]

    @property
    def reported(self) -> Reported | None:
        """The slowdown claim that this notebook passes to `run.predict`, if it has one."""
        shipped = self.shipped.reported if self.shipped else None
        claims = [shipped, *(run["reported"] for run in self.all_runs)]
        return next(filter(None, claims), None)


def index(
    summaries: Sequence[Summary],
    copy_of: Callable[[str], str | None] = lambda _: None,
    surveys: Sequence[machines.Row] = (),
    runs_are_published: bool = False,
) -> str:
    """Render the index page: machines against notebooks, and then each notebook's runs.

    `copy_of` gives a report's text from its link, for JupyterLab's viewer.
    """
    newest_first = sorted(summaries, key=lambda summary: summary["started"], reverse=True)
    ranked = sorted(newest_first, key=_rank)
    entries: dict[tuple[str, str | None], Entry] = {(n, None): Entry(n) for n in _WORKBOOK}
    for summary in ranked:
        key = summary["notebook"], _edit(summary)
        entry = entries.setdefault(key, Entry(*key))
        entry.runs.setdefault(_machine_name(summary), []).append(summary)
    workbook = [entries.pop((name, None)) for name in _WORKBOOK]
    others = sorted(entries.values(), key=lambda entry: (entry.notebook, bool(entry.edit)))
    full, reports = list(filter(_is_full, ranked)), workbook[: len(NOTEBOOKS)]
    claims = {entry.notebook: entry.reported for entry in reports if entry.reported}
    full_runs = [run for entry in reports for run in entry.all_runs if _is_full(run)]
    rows = [
        machines.run_row(run, runs_are_published)
        for run in full_runs
        if run.get("machine") and not run["grid"]
    ]
    tables = machines.tables([*surveys, *rows])
    has_a_gpu = any(table.device_type == "cuda" for table in tables)
    has_a_gpu |= any(run["device"]["type"] == "cuda" for run in full_runs)
    from_gpus = [name for name, claim in claims.items() if claim.get("on_gpu")]
    return (
        templates()
        .get_template("index.html.j2")
        .render(
            tables=tables,
            notebooks=NOTEBOOKS,
            only_on_a_cpu=[] if has_a_gpu else from_gpus,
            reports=reports,
            rest=workbook[len(NOTEBOOKS) :] + others,
            originals=next((r for r in full if r["notebook"] == ORIGINALS and not _edit(r)), None),
            grids={s["grid"]["name"]: s for s in newest_first if s["grid"]},
            history=_history,
            copy_of=copy_of,
        )
    )


def grid(summaries: Sequence[Summary]) -> str:
    """Render a parameter grid's page, with the latest finished run of each set of values."""
    ordered = sorted(summaries, key=lambda s: (s["status"] == "finished", s["started"]))
    runs = [run for _, run in sorted({_place(s)["number"]: s for s in ordered}.items())]
    measured = [run for run in runs if run["leading"]["main"]]
    figure = base64.b64encode(_grid_figure(measured)).decode() if measured else None
    return templates().get_template("grid.html.j2").render(runs=runs, figure=figure)


def _edit(summary: Summary) -> str | None:
    """Return a hash of the user's edits to a bundled notebook's workloads, or None if unedited."""
    digest = summary.get("workloads_digest")
    if summary.get("edited") or (digest and summary["notebook"] in _WORKBOOK):
        return digest or "unknown"
    return None


def _machine_name(run: Summary) -> str:
    """Return a label with a run's device, and its torch version and machine id if recorded."""
    device, machine = wording.device(run["device"]), run.get("machine")
    if not machine:
        return device
    return f"{device}, torch {machine['torch']}, machine {machine['id']}"


def _place(run: Summary) -> GridPlace:
    """Return which parameter grid a run belongs to, and its number and values in that grid."""
    return cast(GridPlace, run["grid"])


def _main(run: Summary) -> ComparisonRow:
    """Return a run's main comparison."""
    return cast(ComparisonRow, run["leading"]["main"])


def _is_full(run: Summary) -> bool:
    """Say whether a run finished, and was not a `--quick` smoke run."""
    return run["status"] == "finished" and not run["quick"]


def _rank(summary: Summary) -> tuple[bool, ...]:
    """Return a sort key that puts finished runs first, then those not quick, then non-grid ones."""
    return summary["status"] != "finished", summary["quick"], bool(summary["grid"])


def _is_of_a_fix(run: Summary) -> bool:
    """Say whether a run's main comparison measures a fix."""
    return bool(run["leading"]["main"]) and _main(run)["role"] == "fix"


def _history(runs: Sequence[Summary]) -> Named | None:
    """Return the data to plot the time ratio by date, for the runs comparable to the first.

    Return None if fewer than two runs are comparable.
    """

    def question(run: Summary) -> tuple[Any, ...]:
        """Return what two runs must share to be plotted together, such as their parameters."""
        asked = {name: v for name, v in run["parameters"].items() if name not in _SAME_QUESTION}
        return asked, run.get("workloads_digest"), _is_of_a_fix(run)

    alike = [run for run in runs if run["leading"]["main"] and question(run) == question(runs[0])]
    if len(alike) < 2:
        return None
    alike.sort(key=lambda run: run["started"])
    times = [datetime.fromisoformat(run["started"]).timestamp() for run in alike]
    rows = [wording.oriented(_main(run)) for run in alike]
    ratios = [
        [end or row["time_ratio"] for end in (row["low"], row["time_ratio"], row["high"])]
        for row in rows
    ]
    low, high = min(1, *map(min, ratios)), max(1, *map(max, ratios))

    def height(ratio: float) -> float:
        """Return a ratio's height in the plot, from 0 to 1."""
        return math.log(ratio / low) / (math.log(high / low) or 1)

    across = [(time - times[0]) / (times[-1] - times[0] or 1) for time in times]
    points = [[x, *map(height, three)] for x, three in zip(across, ratios, strict=True)]
    return {"runs": alike, "points": points, "low": low, "high": high, "one": height(1)}


def _grid_figure(runs: Sequence[Summary]) -> bytes:
    """Plot the time ratio and interval of each run in a parameter grid, and return the PNG."""
    import matplotlib.pyplot as plt
    import pandas as pd
    import seaborn as sns

    from slowbook.explain import figures

    of_fixes = all(map(_is_of_a_fix, runs))
    quantity = "times faster" if of_fixes else "time ratio"
    first, *others = _place(runs[0])["point"]
    points = pd.DataFrame(
        dict(wording.oriented(_main(run)) if of_fixes else _main(run))
        | {
            "x": str(_place(run)["point"][first]),
            "series": ", ".join(f"{name}={_place(run)['point'][name]}" for name in others),
        }
        for run in runs
    ).astype({"low": float, "high": float})
    (places, labels), (series, names) = points.x.factorize(), points.series.factorize()
    points["place"] = places + 0.3 * (series - (len(names) - 1) / 2) / len(names)
    with plt.rc_context():
        figures.set_theme()
        by_series = {"hue": "series", "style": "series", "markers": True} if others else {}
        figure, axes = plt.subplots()
        sns.lineplot(points, x="place", y="time_ratio", ax=axes, **by_series or {"marker": "o"})
        axes.vlines(points.place, points.low, points.high, color="0.3")
        axes.axhline(1, color="0.2", linewidth=1)
        axes.set_xticks(range(len(labels)), labels)
        axes.set(xlabel=first, ylabel=f"{quantity} (line: 95% interval)", yscale="log")
        if others:
            sns.move_legend(axes, "upper left", bbox_to_anchor=(1, 1), title=None)
        return figures.to_png(figure)
