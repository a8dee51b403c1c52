"""The figures of a diagnosis."""

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns

from slowbook.book.experiments import show
from slowbook.explain.comparison import Comparison
from slowbook_diagnose.causes.weighing import breakdown_in_words
from slowbook_diagnose.diagnosis.reporting.profiling_run import ProfilingRun
from slowbook_diagnose.traces.figures import timeline


def show_time(profiled: ProfilingRun) -> None:
    """Plot a step's time by phase, after a GPU's timeline if there is one."""
    if traced := profiled.measured.recording.traced:
        show(timeline(traced), "The host and the GPU in one step, which the profiler has slowed.")
    shares = profiled.measured.breakdown.shares_by(lambda place: place.phase)
    shares = {phase: share for phase, share in shares.items() if share >= 0.005}
    if not shares:
        return
    axes = sns.barplot(
        x=[1000 * profiled.measured.whole * s for s in shares.values()], y=list(shares)
    )
    axes.bar_label(axes.containers[0], [f"{share:.0%}" for share in shares.values()], padding=3)
    axes.set(xlabel="ms of a step")
    axes.margins(x=0.15)
    axes.figure.set_size_inches(5.4, 0.9 + 0.35 * len(shares))
    show(axes, breakdown_in_words(profiled.measured))


def show_steps(profiled: ProfilingRun, final_benchmark: Comparison | None) -> None:
    """Plot the first steps as data waiting and computing, without the fix and with it."""
    lanes = {"as it is": profiled.steps}
    if final_benchmark:
        steps = final_benchmark.steps.query("phase == 'timed' and round == round.max()")
        by_arm = [arm_steps for _, arm_steps in steps.groupby("arm", sort=False)]
        lanes = {"as it is": by_arm[0], "with the change": by_arm[1]}
    axes = plt.subplots(figsize=(6.4, 1.9))[1]
    for lane, lane_rows in enumerate(lanes.values()):
        spans = 1000 * lane_rows.head(16)[["wait_seconds", "step_seconds"]].to_numpy().ravel()
        bars = list(zip(spans.cumsum() - spans, spans, strict=True))
        for part, (label, colour) in enumerate(
            {"waiting for data": "C1", "the step": "C0"}.items()
        ):
            style: dict = {"color": colour, "edgecolor": "white", "linewidth": 0.4}
            axes.broken_barh(
                bars[part::2], (lane - 0.3, 0.6), label=None if lane else label, **style
            )
    axes.set_yticks(range(len(lanes)), list(lanes))
    axes.set(xlabel="ms", ylim=(len(lanes) - 0.5, -0.5))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    show(axes, "A timeline of the same few steps, each as its wait for data and its own time.")


def show_gains(gains: pd.DataFrame) -> None:
    """Plot each fix's speed-up. `gains` has a row for each fix, and a column for each test."""
    tidy = gains.rename_axis("change").reset_index().melt("change").dropna()
    changes = tidy.change.str.wrap(32)
    axes = sns.barplot(x=tidy.value, y=changes, hue=tidy.variable)
    lines = 1 + changes.str.count("\n").max()
    axes.figure.set_size_inches(6.4, 1 + 0.25 * max(lines, 2) * changes.nunique())
    axes.axvline(1, color="0.2", linewidth=1)
    axes.set(xlabel="times faster", ylabel="")
    sns.move_legend(axes, "lower center", bbox_to_anchor=(0.3, 1), ncols=3, title=None)
    show(axes, "Each fix's gain in a quick A/B test, and in the final benchmark if it had one.")
