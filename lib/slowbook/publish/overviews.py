"""Pages about many runs, made from their reports' summaries: the index, and a grid's."""

import base64
import math
from collections.abc import Sequence
from datetime import datetime

from slowbook.explain import wording
from slowbook.publish.pages import templates
from slowbook.store import Json

_SAME_QUESTION = ("device", "budget", "seed")  # runs may differ in these and share a history


def index(summaries: Sequence[Json]) -> str:
    """Lay out notebooks against devices. A cell leads with its latest full, finished run."""
    newest_first = sorted(summaries, key=lambda summary: summary["started"], reverse=True)
    rows: dict[str, Json] = {}
    for summary in sorted(newest_first, key=_rank):
        row = rows.setdefault(summary["notebook"], {"reported": None, "runs": {}})
        row["reported"] = row["reported"] or summary["reported"]
        row["runs"].setdefault(wording.device(summary["device"]), []).append(summary)
    return (
        templates()
        .get_template("index.html.j2")
        .render(
            rows=sorted(rows.items(), key=lambda item: (item[1]["reported"] is None, item[0])),
            devices=sorted({device for row in rows.values() for device in row["runs"]}),
            grids={s["grid"]["name"]: s for s in newest_first if s["grid"]},
            history=_history,
        )
    )


def grid(summaries: Sequence[Json]) -> str:
    """Show each point's best run: its latest finished one, if it has one."""
    ordered = sorted(summaries, key=lambda s: (s["status"] == "finished", s["started"]))
    runs = [run for _, run in sorted({s["grid"]["number"]: s for s in ordered}.items())]
    measured = [run for run in runs if run["leading"]["main"]]
    figure = base64.b64encode(_grid_figure(measured)).decode() if measured else None
    return templates().get_template("grid.html.j2").render(runs=runs, figure=figure)


def _rank(summary: Json) -> tuple[bool, ...]:
    return summary["status"] != "finished", summary["quick"], bool(summary["grid"])


def _history(runs: Sequence[Json]) -> Json | None:
    """Place the runs that asked the leading one's question in a unit square, oldest first."""

    def question(run: Json) -> Json:
        return {name: v for name, v in run["parameters"].items() if name not in _SAME_QUESTION}

    alike = [run for run in runs if run["leading"]["main"] and question(run) == question(runs[0])]
    if len(alike) < 2:
        return None
    alike.sort(key=lambda run: run["started"])
    times = [datetime.fromisoformat(run["started"]).timestamp() for run in alike]
    rows = [run["leading"]["main"] for run in alike]
    ratios = [
        [row[end] or row["time_ratio"] for end in ("low", "time_ratio", "high")] for row in rows
    ]
    low, high = min(1, *map(min, ratios)), max(1, *map(max, ratios))

    def height(ratio: float) -> float:
        return math.log(ratio / low) / (math.log(high / low) or 1)

    across = [(time - times[0]) / (times[-1] - times[0] or 1) for time in times]
    points = [[x, *map(height, three)] for x, three in zip(across, ratios, strict=True)]
    return {"runs": alike, "points": points, "low": low, "high": high, "one": height(1)}


def _grid_figure(runs: Sequence[Json]) -> bytes:
    import matplotlib.pyplot as plt
    import pandas as pd
    import seaborn as sns

    from slowbook.explain import figures

    first, *others = runs[0]["grid"]["point"]
    points = pd.DataFrame(
        run["leading"]["main"]
        | {
            "x": str(run["grid"]["point"][first]),
            "series": ", ".join(f"{name}={run['grid']['point'][name]}" for name in others),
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
        axes.set(xlabel=first, ylabel="time ratio (line: 95% interval)", yscale="log")
        if others:
            sns.move_legend(axes, "upper left", bbox_to_anchor=(1, 1), title=None)
        return figures.to_png(figure)
