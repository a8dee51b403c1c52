"""The host and the GPU on one timeline."""

import matplotlib.pyplot as plt
from matplotlib.patches import Patch

from slowbook_diagnose.traces.inside.traced import Bar, TraceSummary
from slowbook_diagnose.traces.lanes import IDLE_LANE

LEAST_LABELLED = 0.07  # of a step: a narrower gap has no room for its label
_COLOURS = {"data": "#de8f05", "forward": "#56b4e9", "backward": "#0173b2", "optimizer": "#029e73"}
_COLOURS |= {"communication": "#cc78bc", "communicating": "#cc78bc", "computing": "#5f6fa8"}
_COLOURS |= {"copying": "#d55e00", "launches": "#ece133"}
_COLOURS |= {"waits for the GPU": "#b7cfb0", "host work": "#ca9161", "validation": "#fbafe4"}
_OTHER_COLOUR = "#949494"

LANES = "It shows what each thread did and, with a GPU, when that was busy and why it was idle."


def timeline(*traces: TraceSummary, titles: tuple[str, ...] = ()) -> plt.Axes:
    """Plot the CPU threads and the GPU during a typical step of each trace, on one time scale."""
    lanes = [list(dict.fromkeys(bar.lane for bar in trace.timeline)) for trace in traces]
    height = 0.9 + sum(0.36 * len(lane) + 0.35 for lane in lanes)
    figure, rows = plt.subplots(
        len(traces), figsize=(6.4, height), sharex=True, squeeze=False, layout="constrained"
    )
    longest = max(
        (bar.start + bar.seconds for trace in traces for bar in trace.timeline), default=1
    )
    for axes, traced, names in zip(rows[:, 0], traces, lanes, strict=True):
        for place, name in enumerate(names):
            _draw(axes, place, [bar for bar in traced.timeline if bar.lane == name], longest)
        axes.set_yticks(range(len(names)), names, size=9.5)
        axes.set(ylim=(len(names) - 0.5, -0.5), xlim=(0, 1000 * longest))
        axes.grid(False)
    for axes, title in zip(rows[:, 0], titles, strict=False):
        axes.set_title(title, size=10, loc="left")
    labels = dict.fromkeys(bar.label for trace in traces for bar in trace.timeline)
    keys = [Patch(color=_COLOURS.get(label, _OTHER_COLOUR), label=label) for label in labels]
    figure.legend(handles=keys, loc="outside upper center", ncols=4, frameon=False)
    rows[-1, 0].set_xlabel("ms, in a step of the median length")
    return rows[0, 0]


def _draw(axes: plt.Axes, place: int, bars: list[Bar], longest: float) -> None:
    """Draw the bars of row `place` in a timeline plot, and label the GPU's long idle gaps."""
    spans = [(1000 * bar.start, 1000 * bar.seconds) for bar in bars]
    colours = [_COLOURS.get(bar.label, _OTHER_COLOUR) for bar in bars]
    axes.broken_barh(spans, (place - 0.36, 0.72), facecolors=colours, linewidth=0)
    for bar, (start, length) in zip(bars, spans, strict=True):
        if bar.lane == IDLE_LANE and bar.seconds >= LEAST_LABELLED * longest:
            axes.text(start + length / 2, place, bar.label, ha="center", va="center", size=8.5)
