"""What changed between two traces: phases, operators and kernels."""

import pandas as pd

from slowbook.explain.finding import Section
from slowbook.explain.results import TextResult
from slowbook.quantities import seconds
from slowbook.records.findings import Caveat, ComparisonRow, Named
from slowbook.store import EXPLORER, TIMELINE
from slowbook_diagnose.traces import figures
from slowbook_diagnose.traces.diagnosis import OPERATORS_SHOWN, TraceDiagnosis, in_words
from slowbook_diagnose.traces.names import shortened
from slowbook_diagnose.traces.timeline_file import trace_events

LEAST_CHANGE = 0.01  # of the first trace's step


class TraceDifference(TextResult):
    """The changes between two traces, as DataFrames of seconds `before`, `after` and `added`."""

    def __init__(self, before: TraceDiagnosis, after: TraceDiagnosis) -> None:
        self.before, self.after = both = before, after
        self._seconds = [trace.traced.step_seconds for trace in both]
        self._names = (
            [trace.name for trace in both]
            if before.name != after.name
            else ["the first", "the second"]
        )
        self.phases = _changes(*(trace.phases.seconds for trace in both))
        self.operators = _changes(*(trace.operators.seconds for trace in both))
        self.kernels = _changes(*(trace.kernels.groupby("name").seconds.sum() for trace in both))

    def lines(self) -> list[str]:
        """Return the lines of text that list what changed between the two traces."""
        return [f"{name}: {text}" for name, text in self._listing().items()]

    def answers(self) -> list[str]:
        """Return a list of one capitalized text, which compares the two traces' step times."""
        return [self._headline()[0].upper() + self._headline()[1:]]

    def finding(self) -> Named:
        """Return the headline, advice, details and figure for the report that compares two traces.

        They are the keyword arguments for a run's `conclude`.
        """
        frames = {"phases": self.phases, "operators": self.operators, "kernels": self.kernels}
        changes = {
            n: f.head(20).reset_index(names="name").to_dict("records") for n, f in frames.items()
        }
        gained = self.operators.added[self.operators.added > 0].head(OPERATORS_SHOWN)
        row = ComparisonRow(
            id="traces",
            role="user",
            baseline=self._names[0],
            candidate=self._names[1],
            method="traces",
            pairs=1,
            unit="step",
            baseline_seconds=self._seconds[0],
            candidate_seconds=self._seconds[1],
            time_ratio=self._seconds[1] / self._seconds[0],
            low=None,
            high=None,
            verdict="inconclusive",
        )
        named = dict(zip(self._names, (self.before, self.after), strict=True))
        slower = max(named, key=lambda name: named[name].traced.step_seconds)
        trees = [
            {"calls": [(name, "")], "share": 1.0, "children": trace.explorer()["tree"]}
            for name, trace in named.items()
        ]
        bars = {name: trace.traced.timeline for name, trace in named.items()}
        timeline = figures.timeline(self.before.traced, self.after.traced, titles=tuple(named))
        return {
            "headline": self._headline(),
            "advice": "\n".join(
                f"In “{slower}”, {advice[0].lower()}{advice[1:]}"
                for advice in named[slower].advice()
            ),
            "details": {
                "listing": self._listing(),
                "changes": changes,
                "conclusions": [f"In “{n}”, {trace.sentences()[0]}" for n, trace in named.items()],
                "is_a_trace": True,
            },
            "section": Section(
                fields={
                    "device": self.after.device,
                    "gpu": self.after.gpu,
                    "comparisons": [row],
                    "operators": [{"name": n, "added_seconds": s} for n, s in gained.items()],
                    "caveats": self._caveats(),
                },
                files={EXPLORER: {"tree": trees}, TIMELINE: trace_events(bars)},
                figure=timeline.figure,
                figure_alt=f"A timeline of one step of each. {figures.LANES}",
            ),
        }

    def _headline(self) -> str:
        """Return a phrase that compares the two traces' step times."""
        (first, second), (before, after) = self._names, self._seconds
        return (
            f"a step of “{second}” takes {after / before:.2f}× the time of one of “{first}”: "
            f"{seconds(after)}, {'up' if after > before else 'down'} from {seconds(before)}. "
            "Two traces give no interval."
        )

    def _listing(self) -> dict[str, str]:
        """Return the largest changes in phases, operators and kernels, as labelled sentences."""
        both = zip(self._names, (self.before, self.after), strict=True)
        listing = {f"The GPU in {name}": in_words(trace.gpu) for name, trace in both if trace.gpu}
        frames = {"Phases": self.phases, "Operators": self.operators}
        frames |= {"Kernels": self.kernels} if self.before.gpu or self.after.gpu else {}
        for title, frame in frames.items():
            added = frame.added[frame.added.abs() >= LEAST_CHANGE * self._seconds[0]].head(3)
            listed = [
                f"{shortened(name)} takes {seconds(abs(change))} {'more' if change > 0 else 'less'}"
                for name, change in added.items()
            ]
            text = f"In {self._names[1]}, {'; '.join(listed)}."
            listing[title] = text if listed else "None changed by 1% of a step."
        return listing

    def _caveats(self) -> list[Caveat]:
        """Return what could make the comparison of two traces misleading."""
        texts = {
            "no_interval": "Each trace is one run of a few steps, so chance and the machine's "
            "state are in the difference. To get an interval, compare the jobs themselves."
        }
        traces = self.before.traced, self.after.traced
        if traces[0].device != traces[1].device:
            devices = " and ".join(trace.device or "a CPU" for trace in traces)
            texts["different_devices"] = f"The traces are from different devices: {devices}."
        if len({(bool(trace.steps), "stacks" in trace.lacks) for trace in traces}) > 1:
            texts["different_recording"] = (
                "Only one of the two has step marks, or call stacks, which slow the host. Record "
                "both in the same way."
            )
        texts |= {c["code"]: c["text"] for d in (self.before, self.after) for c in d.caveats()}
        return [Caveat(code=code, text=text) for code, text in texts.items()]


def _changes(before: pd.Series, after: pd.Series) -> pd.DataFrame:
    """Join two Series of times into a DataFrame of `before`, `after` and `added` seconds.

    The largest change, up or down, comes first.
    """
    frame = pd.DataFrame({"before": before, "after": after}, dtype=float).fillna(0.0)
    return frame.eval("added = after - before").sort_values("added", key=abs, ascending=False)
