"""Draw the figures of results and reports, in one style."""

import base64
import io
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from IPython.display import display
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from PIL import Image

from slowbook.explain import wording
from slowbook.records.findings import ComparisonRow, Finding, Reported

DOTS_PER_INCH = 140
BEHIND_TEXT = {"facecolor": "white", "edgecolor": "none", "pad": 1}
# From the colour-blind palette. A colour stands for a result, whatever was hoped for.
VERDICT_COLOURS = {"slower": "#d55e00", "faster": "#029e73"}


def set_theme() -> None:
    """Set matplotlib's style and default figure size."""
    # Narrow enough to be read on a phone. A dollar sign in a label stays a dollar sign.
    settings = {
        "figure.figsize": (6.4, 3.3),
        "text.parse_math": False,
        "legend.fontsize": 9.5,
        "legend.title_fontsize": 9.5,
    }
    sns.set_theme(style="whitegrid", palette="colorblind", rc=settings)


def to_png(figure: Figure, scrub: Callable[[str], str] = str) -> bytes:
    """Render a figure as a PNG, and close it. A 256-colour palette cuts the size to a third."""
    for axes in figure.axes:
        _plain_log_ticks(axes)
    for text in figure.findobj(Text):
        if text.get_text():
            text.set_text(scrub(text.get_text()))
    full, small = io.BytesIO(), io.BytesIO()
    figure.savefig(full, format="png", dpi=DOTS_PER_INCH, bbox_inches="tight")
    plt.close(figure)
    Image.open(full).convert("RGB").quantize(256).save(small, "png", optimize=True)
    return small.getvalue()


def legend_above(axes: plt.Axes) -> None:
    """Put the legend above the axes."""
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)


def show_png(png: bytes, alt: str) -> None:
    """Display a PNG in the notebook, with alternative text."""
    described = {"image/png": {"alt": alt, "width": 640}}
    image = base64.b64encode(png).decode()
    display({"image/png": image, "text/plain": alt}, raw=True, metadata=described)


def pairs(rows: Sequence[ComparisonRow], ratios: Sequence[Sequence[float]]) -> plt.Axes:
    """Draw each variant's time ratio and confidence interval, with a tick for each pair of runs."""
    axes = plt.subplots(figsize=(6.4, 0.9 + 0.62 * len(rows)), layout="constrained")[1]
    for place, (row, row_ratios) in enumerate(zip(rows, ratios, strict=True)):
        axes.plot(row_ratios, [place + 0.2] * len(row_ratios), "|", color="0.45")
        _mark(axes, place, f"{row['candidate']}: {wording.measured(row)}", row)
    _finish(axes, len(rows), rows[0].get("threshold"))
    axis_label = (
        f"time relative to “{rows[0]['baseline']}” (bar: 95% interval; ticks: pairs of runs)"
    )
    axes.set_xlabel(textwrap.fill(axis_label, 80), size=9.5)
    return axes


def ratios(finding: Finding, scrub: Callable[[str], str] = str) -> bytes | None:
    """Plot a run's time ratios with their intervals, and return the PNG, or None if it has none.

    Slowdowns lie to the right, and speed-ups to the left.
    """
    order = list(wording.ROLE_NAMES)
    rows = [row for row in finding["comparisons"] if row["role"] in order]
    rows.sort(key=lambda row: order.index(row["role"]))
    with plt.rc_context():  # in a user's own notebook, the theme is theirs
        set_theme()
        return to_png(_forest(finding["reported"], rows, scrub)) if rows else None


def swept(points: pd.DataFrame, settings: Sequence[str], baseline: str) -> plt.Axes:
    """Plot a sweep's time ratios against its first setting, each with the range of its runs."""
    axes = plt.subplots()[1]
    across, others = (settings[0], ["arm", *settings[1:]]) if settings else ("arm", [])
    places = {value: place for place, value in enumerate(dict.fromkeys(points[across].map(str)))}
    series = list(points.groupby(others, sort=False)) if others else [((), points)]
    for name, curve in series:
        x, y = curve[across].map(str).map(places), curve.time_ratio
        style = "o-" if settings else "o"
        named = (f"{key} = {value}" for key, value in zip(others[1:], name[1:], strict=True))
        (line,) = axes.plot(x, y, style, label=", ".join([*map(str, name[:1]), *named]))
        axes.vlines(x, curve.lowest, curve.highest, color=line.get_color(), alpha=0.5)
        if len(series) > 1:
            continue  # the values of lines that cross would hide each other
        for place in zip(x, y, strict=True):
            value = f"{wording.ratio(place[1])}×"
            axes.annotate(
                value, place, (7, 6), textcoords="offset points", size=9, bbox=BEHIND_TEXT
            )
    axes.axhline(1, color="0.2", linewidth=1)
    axes.set_xticks(range(len(places)), [textwrap.fill(value, 14) for value in places])
    axes.set(yscale="log", ylabel=textwrap.fill(f"time relative to “{baseline}”", 32))
    axes.set_xlabel(f"{across} (upright line: range of the runs)")
    axes.margins(x=0.12, y=0.12)
    if others:
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    return axes


def _forest(
    reported: Reported | None, rows: list[ComparisonRow], scrub: Callable[[str], str]
) -> Figure:
    """Draw a forest plot of time ratios, with the original GitHub issue's ratio at the top."""
    marks: list[tuple[str, Any]] = [(_caption(row, reported), row) for row in rows]
    if reported and reported["time_ratio"]:
        where = f", on {reported['device']}" if reported["device"] else ""
        marks.insert(0, (f"The original issue{where}: {reported['time_ratio']:g}×", reported))
    figure, axes = plt.subplots(figsize=(5.4, 0.7 + 0.68 * len(marks)), layout="constrained")
    for place, (caption, row) in enumerate(marks):
        _mark(axes, place, scrub(caption), row)
    limits = {row.get("threshold") for row in rows if row["role"] in ("user", "reported")}
    _finish(axes, len(marks), limits.pop() if len(limits) == 1 else None)
    axes.set_xlabel("← faster      time ratio, with its 95% interval      slower →", size=10)
    return figure


def _mark(axes: plt.Axes, place: int, caption: str, row: Any) -> None:
    """Draw one row of a forest plot: a caption, a time ratio and its confidence interval.

    A ratio that someone else reported is drawn as a diamond.
    """
    wrapped, across = textwrap.fill(caption, 68, max_lines=2), axes.get_yaxis_transform()
    axes.text(0, place - 0.16, wrapped, transform=across, size=9.5, va="bottom", bbox=BEHIND_TEXT)
    colour = VERDICT_COLOURS.get(row.get("verdict"), "0.35")
    axes.plot(row["time_ratio"], place, "o" if "verdict" in row else "D", color=colour)
    if row.get("low"):
        axes.plot([row["low"], row["high"]], [place, place], "|-", color=colour, linewidth=2)


def _finish(axes: plt.Axes, marks: int, limit: float | None) -> None:
    """Add vertical lines at 1 and at `limit` to a plot of time ratios, and set its log scale."""
    axes.axvline(1, color="0.2", linewidth=1)
    if limit and limit != 1:
        axes.axvline(limit, color="#b3261e", linewidth=1, linestyle="--")
        above = axes.get_xaxis_transform()
        axes.text(limit, 1.01, f"limit, {limit:g}×", transform=above, ha="center", size=9)
    axes.set(xscale="log", yticks=[], ylim=(marks - 0.6, -0.8))
    axes.margins(x=0.08)
    sns.despine(ax=axes, left=True)


def _caption(row: ComparisonRow, reported: Reported | None) -> str:
    """Return the label of one comparison in the forest plot."""
    per = "" if row["unit"] == "step" else f" per {row['unit']}"
    ratio = f"{wording.ratio(row['time_ratio'], row)}× the time{per}"
    name = wording.role(row["role"], reported)
    if row["role"] == "fix":
        return f"{name}: {row['candidate']}: {wording.speed_up(row).partition(' (')[0]}"
    return f"{name}: {row['candidate']}, against {row['baseline']}: {ratio}"


def _plain_log_ticks(axes: plt.Axes) -> None:
    """Label log axes with plain numbers, since the theme turns off matplotlib's TeX labels."""
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            low, high = sorted(axis.get_view_interval())
            multiples = (1, 2, 5) if high / low < 300 else (1,)
            even = MaxNLocator(7, steps=[1, 2, 5, 10])  # so that 1 is among the ticks
            axis.set_major_locator(even if high / low < 6 else LogLocator(subs=multiples))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axis.set_minor_locator(NullLocator())
