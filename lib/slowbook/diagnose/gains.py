"""Which phases and lines gained the time, between the arms of a comparison."""

from collections import defaultdict
from pathlib import Path

import pandas as pd

from slowbook.book import experiments
from slowbook.book.session import active
from slowbook.diagnose import stored
from slowbook.diagnose.account import APART
from slowbook.diagnose.job.examine import Examine
from slowbook.diagnose.observation import Observation, least_waiting
from slowbook.explain import gate, wording
from slowbook.explain.comparison import Comparison
from slowbook.explain.results import Result
from slowbook.measure.trials import Experiment
from slowbook.records.findings import ComparisonRow, LineRow, Named

SAMPLED_SECONDS, QUICK_SECONDS = 3.0, 0.5
LEAST_GAIN = 0.015  # of the baseline's step, below which sampling cannot tell
LINES_SHOWN = 5


def gains(comparison: Comparison) -> "Gains":
    """Sample the baseline and the slowest candidate, in a pass apart from the timed ones."""
    rows, (baseline, *candidates) = comparison.rows(), comparison.experiment.arms
    row, candidate = max(zip(rows, candidates, strict=True), key=lambda each: each[0]["time_ratio"])
    state, _ = active()
    asked = Examine(QUICK_SECONDS if state.values["quick"] else SAMPLED_SECONDS, only_account=True)
    name, arms = f"where {candidate.label} gains time", [baseline, candidate]
    experiment = experiments.once(
        name, "gains", arms, then=asked, expected_seconds=3 * asked.seconds
    )
    folders = [Path(state.bench.locate(arm).folder).resolve() for arm in arms]
    return experiments.kept(Gains(experiment, row, folders))


class Gains(Result):
    """`phases` and `by_line` say what each `added`, as a share of the baseline's time.

    The machine's speed drifts between the two passes. So only their shares are used, and the
    candidate's are scaled by the ratio that was measured in pairs.
    """

    def __init__(self, experiment: Experiment, row: ComparisonRow, folders: list[Path]) -> None:
        super().__init__(experiment)
        self._row = row
        old, new = arms = [least_waiting(trial.found) for trial in experiment.trials]
        scales = [1 / _timed_share(old), row["time_ratio"] / _timed_share(new)]
        before, after = ({r["phase"]: r["share"] for r in stored.phases(seen)} for seen in arms)
        phases = [
            {"phase": phase, "added": share * scales[1] - before.get(phase, 0.0) * scales[0]}
            for phase, share in after.items()
            if phase not in APART
        ]
        own_lines = [
            [r | {"share": r["share"] * scale} for r in stored.lines(seen, folder)]
            for seen, folder, scale in zip(arms, folders, scales, strict=True)
        ]
        self.phases = _largest(phases)
        self.by_line = _largest(line_gains(*own_lines))[:LINES_SHOWN]
        self.rank = new.job.rank if len(new.ranks) > 1 else None

    @property
    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.by_line)

    def details(self) -> Named:
        return {"phases": self.phases, "lines": self.by_line, "rank": self.rank}

    def lines(self) -> list[str]:
        if not self.phases:
            return ["No phase gained enough time to stand out."]
        phases = ", ".join(f"{each['phase']} {self._added(each)}" for each in self.phases)
        on_rank = "" if self.rank is None else f" on rank {self.rank}"
        return [
            f"Time gained in a step{on_rank}, by phase: {phases}.",
            *(f"{_place(e)} gained {self._added(e)}: {e['source']}" for e in self.by_line),
        ]

    def markdown(self) -> str:
        rows = [
            [gate.code(_place(each)), each["phase"], self._added(each), gate.code(each["source"])]
            for each in self.by_line
        ]
        table = gate.table(["Line", "Phase", "Gained", "Source"], rows)
        return self.lines()[0] + f"\n\n{table}" * bool(rows)

    def _added(self, row: Named) -> str:
        seconds = wording.seconds(row["added"] * self._row["baseline_seconds"])
        return f"{seconds} (+{row['added']:.0%})"


def line_gains(old: list[LineRow], new: list[LineRow]) -> list[Named]:
    """Lines move between commits, so they are matched by their text.

    What an old line with no match took is set against the unmatched new lines of its function,
    which most likely replaced it.
    """
    before, after = _by_text(old), _by_text(new)
    removed: dict[str, float] = defaultdict(float)
    added: dict[str, float] = defaultdict(float)
    for totals, ours, theirs in ((removed, before, after), (added, after, before)):
        for key in ours.keys() - theirs.keys():
            totals[key[0]] += _total(ours[key])
    found = []
    for key, rows in after.items():
        earlier = before.get(key, [])
        replaced = 0.0 if earlier else removed[key[0]] * _total(rows) / added[key[0]]
        leading = max(rows, key=lambda row: row["share"] - _total(earlier, row["phase"]))
        where = {name: dict(leading)[name] for name in ("file", "line", "cell", "phase", "source")}
        found.append(where | {"added": _total(rows) - _total(earlier) - replaced})
    return found


def _by_text(rows: list[LineRow]) -> dict[tuple[str, str], list[LineRow]]:
    grouped = defaultdict(list)
    for row in rows:
        if row["phase"] not in APART:
            grouped[row["function"], row["source"]].append(row)
    return grouped


def _total(rows: list[LineRow], phase: str | None = None) -> float:
    return sum(row["share"] for row in rows if phase in (None, row["phase"]))


def _timed_share(seen: Observation) -> float:
    """A comparison leaves validation and checkpoints out."""
    return max(1 - seen.account.share(*APART), 1e-6)


def _largest(rows: list[Named]) -> list[Named]:
    rows = sorted(rows, key=lambda row: -row["added"])
    return [row for row in rows if row["added"] >= max(LEAST_GAIN, rows[0]["added"] / 5)]


def _place(row: Named) -> str:
    return f"{row['file']}:{row['line']}" + f" in cell {row['cell']}" * bool(row["cell"])
