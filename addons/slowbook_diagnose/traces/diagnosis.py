"""Present the diagnosis of a trace, or of one for each rank, as DataFrames and as a finding."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import pandas as pd

from slowbook.errors import BadInput
from slowbook.explain.finding import Section
from slowbook.explain.results import TextResult
from slowbook.quantities import count, seconds
from slowbook.records.findings import CauseRow, Caveat, DeviceName, Named
from slowbook.store import EXPLORER, TIMELINE
from slowbook_diagnose.pages.rows import LineRow
from slowbook_diagnose.traces import call_tree, causes, figures, reading
from slowbook_diagnose.traces.analysis import analyse_trace
from slowbook_diagnose.traces.cause import Cause
from slowbook_diagnose.traces.inside.traced import PARTS, Charge, TraceSummary
from slowbook_diagnose.traces.names import shortened
from slowbook_diagnose.traces.timeline_file import trace_events

LEAST_LINE_SHARE, OPERATORS_SHOWN, KERNELS_SHOWN = 0.002, 5, 3
NO_ANSWER = "this trace cannot show why the job is slow"
_BETTER = {
    "end": "The file is cut off, so only what comes before the cut was read. Copy it again.",
    "steps": "It has no step marks, so its whole span counts as one step. Call step() on the "
    "profiler after each, and give it a schedule that skips the first few.",
    "step marks": "It has no step marks, so a step is taken to end with each optimizer.step(). "
    "What comes before the first one's end, or after the last, is left out.",
    "warm-up": "Its first steps were left out, because slow calls of the driver show that the job "
    "was still warming up.",
    "GPU": "Its machine has a GPU, but it has no GPU activity, so the job was taken to run on the "
    "CPU. If it ran on the GPU, this answer does not hold: record ProfilerActivity.CUDA too.",
    "stacks": "It has no call stacks, so no line or module is named. with_stack=True adds them.",
    "lines": "Its lines are those at which functions are defined, not those that were running.",
    "launches": "Most of its kernels have no launch on the host, so they are charged to no code. "
    "Record ProfilerActivity.CPU too, and more steps.",
    "kernels": "It has none of the GPU's kernels, so its times are the host's alone.",
    "other GPUs": "It has work on several GPUs, and only the one with the most was read.",
}


def read_trace(path: str | os.PathLike[str]) -> "TraceDiagnosis":
    """Diagnose a trace of PyTorch's profiler, or a folder that has one for each rank."""
    traces, others = {}, {}
    for file in reading.files(os.fspath(path)):
        try:
            traces[file.name] = analyse_trace(file)
        except reading.NotATrace as error:
            others[file.name] = error
    if not traces:
        raise BadInput(*next(iter(others.values())).args)
    files, ranks = list(traces), list(traces.values())
    numbers = [rank.rank for rank in ranks]
    if ranks[1:] and (None in numbers or len(set(numbers)) < len(numbers)):
        raise BadInput(
            f"The traces in that folder, such as {files[0]} and {files[1]}, are not each "
            "of another rank. Name one of them, or keep one for each rank of one run."
        )
    name = os.path.basename(os.path.abspath(path))
    return TraceDiagnosis(name, sorted(ranks, key=lambda rank: rank.rank or 0), list(others))


class TraceDiagnosis(TextResult):
    """The diagnosis of a profiler trace: the GPU's use, the causes of slowness and time tables.

    The seconds in its DataFrames are for one step.
    """

    def __init__(self, name: str, ranks: list[TraceSummary], skipped: list[str]) -> None:
        self.skipped = skipped  # the files in its folder that are not traces
        self.name, self.ranks, self.traced = name, ranks, causes.pace_setter(ranks)
        self.found = causes.causes(self.traced, ranks)
        self.gpu = shares_of_the_gpu(self.traced)

    @property
    def causes(self) -> pd.DataFrame:
        """A DataFrame with a row for each cause of slowness found in the trace."""
        return pd.DataFrame(list(map(_with_its_ceiling, self.found)))

    @property
    def frame(self) -> pd.DataFrame:
        """A DataFrame of a step's time, by what the GPU was doing and by the code responsible."""
        frame = pd.DataFrame(self.traced.charges)
        return frame.assign(location=[str(charge.location or "") for charge in self.traced.charges])

    @property
    def phases(self) -> pd.DataFrame:
        """A DataFrame of a step's time by training phase, such as data, forward or backward."""
        return self._by("phase")

    @property
    def code(self) -> pd.DataFrame:
        """A DataFrame of a step's time by line of the user's code."""
        return self._by("location")

    @property
    def modules(self) -> pd.DataFrame:
        """A DataFrame of a step's time by `nn.Module`."""
        return self._by("module")

    @property
    def operators(self) -> pd.DataFrame:
        """A DataFrame of a step's time by PyTorch operator."""
        return self._by("operator")

    @property
    def kernels(self) -> pd.DataFrame:
        """A DataFrame of calls and seconds per step, by GPU kernel (on a CPU, by operator)."""
        return pd.DataFrame(self.traced.kernels, columns=["name", "operator", "calls", "seconds"])

    @property
    def device(self) -> DeviceName:
        """The device that the trace was recorded on."""
        if self.traced.device or "kernels" in self.traced.lacks:
            return {"type": "cuda", "name": self.traced.device or "the trace's GPU"}
        return {"type": "cpu", "name": "the trace's processor"}

    def lines(self) -> list[str]:
        """Return the lines of text that summarize the trace."""
        skipped = [caveat["text"] for caveat in self.caveats() if caveat["code"] == "skipped_files"]
        return [f"{name}: {text}" for name, text in self._listing().items()] + skipped

    def answers(self) -> list[str]:
        """Return a capitalized sentence for each cause of slowness, or for why none was found."""
        return [sentence[0].upper() + sentence[1:] for sentence in self.sentences()]

    def finding(self) -> Named:
        """Return the trace's headline, advice, details and figure, from which its report is made.

        They are the keyword arguments for a run's `conclude`.
        """
        traced, (headline, *others) = self.traced, self.sentences()
        evidence = {f"Evidence for {c.kind.replace('_', ' ')}": c.evidence for c in self.found}
        operators = self._shares(lambda charge: charge.part != "idle" and charge.operator)
        return {
            "headline": headline,
            "advice": "\n".join(self.advice()),
            "details": {
                "listing": self._listing()
                | {name: text for name, text in evidence.items() if text},
                "conclusions": [f"Also, {other}" for other in others],
                "is_a_trace": True,
                "step_seconds": traced.step_seconds,
                "modules": dict(list(self._shares(lambda charge: charge.module).items())[:20]),
                "gpus": [{"rank": r.rank, "gpu": shares_of_the_gpu(r)} for r in self.ranks],
            },
            "section": Section(
                fields={
                    "device": self.device,
                    "gpu": self.gpu,
                    "causes": list(map(_with_its_ceiling, self.found)),
                    "time": [
                        {"phase": p, "share": s} for p, s in self._shares(lambda c: c.phase).items()
                    ],
                    "lines": self._line_rows(),
                    "operators": [
                        {"name": name, "added_seconds": share * traced.step_seconds}
                        for name, share in list(operators.items())[:OPERATORS_SHOWN]
                    ],
                    "caveats": self.caveats(),
                },
                files={
                    EXPLORER: self.explorer(),
                    TIMELINE: trace_events({self.name: traced.timeline}),
                },
                figure=figures.timeline(traced).figure,
                figure_alt=f"A timeline of one step. {figures.LANES}",
            ),
        }

    def explorer(self) -> Named:
        """Return the call tree for the report: from phase to line, module and operator."""

        def calls(charge: Charge) -> list[call_tree.Call]:
            """Return a time entry's path in the call tree: phase, line, module and operator."""
            named = (charge.phase, ""), (str(charge.location or ""), ""), (charge.module, "module")
            return [call for call in (*named, (charge.operator, charge.part)) if call[0]]

        whole = self.traced.step_seconds
        return {"tree": call_tree.tree((calls(c), c.seconds / whole) for c in self.traced.charges)}

    def caveats(self) -> list[Caveat]:
        """Return what the trace lacks, and what else could make its diagnosis misleading."""
        texts = {
            "unconfirmed": "This was read from a trace, and nothing was confirmed by experiment. "
            "The profiler slows the host, so the time that is charged to the host is overstated."
        }
        if self.skipped:
            texts["skipped_files"] = f"Skipped, as not a trace: {', '.join(self.skipped)}."
        size = self.traced.world_size or 1
        if size > len(self.ranks):
            texts["missing_ranks"] = (
                f"The job has {size} ranks, and {len(self.ranks)} of them were given. A wait for "
                "another looks like communication. Give a folder with a trace of each."
            )
        if self.ranks[1:] and len(self.traced.steps) < 2:
            texts["one_step"] = "One step cannot show that a rank is a straggler. Record several."
        lacks = dict.fromkeys(lack for rank in self.ranks for lack in rank.lacks)
        texts |= {
            f"trace_lacks_{re.sub('[ -]', '_', lack).lower()}": _BETTER[lack] for lack in lacks
        }
        return [Caveat(code=code, text=text) for code, text in texts.items()]

    def advice(self) -> list[str]:
        """Return what to do about each cause of slowness, or how to get a usable trace."""
        if "kernels" not in self.traced.lacks:
            return [_advice(cause) for cause in self.found if cause.advice]
        if "end" in self.traced.lacks:
            return ["Copy the file again, once the profiler has finished writing it."]
        return ["Record ProfilerActivity.CUDA too, with a build of torch that has CUPTI."]

    def sentences(self) -> list[str]:
        """Return a sentence for each cause of slowness, or one on why the trace shows none."""
        if "kernels" in self.traced.lacks:
            why = "the job ran on an accelerator, and the trace has no CUDA or ROCm kernels"
            if "end" in self.traced.lacks:
                why = "it is cut off before the GPU's kernels"
            return [f"{NO_ANSWER}: {why}."]
        if self.found and self.found[0].kind == "startup":
            sentence = self.found[0].in_words()
            return [f"{NO_ANSWER}: it seems to hold only a first step, in which {sentence}"]
        unknown = "no cause was established, and none that is looked for takes 5% of the time."
        return [cause.in_words() for cause in self.found] or [unknown]

    def _listing(self) -> dict[str, str]:
        """Return labelled facts about the trace, such as a step's time."""
        traced, steps = self.traced, sorted(self.traced.steps)
        listing = {"The whole trace": f"{seconds(traced.step_seconds)}."}
        if steps:
            spread = f", from {seconds(steps[0])} to {seconds(steps[-1])}" if len(steps) > 1 else ""
            counted = count(len(steps), "step")
            listing = {"A step": f"{seconds(traced.step_seconds)}, over {counted}{spread}."}
        for rank in self.ranks if self.gpu else ():
            whose = f"Rank {rank.rank}'s GPU" if self.ranks[1:] else "The GPU"
            listing[whose] = in_words(shares_of_the_gpu(rank) or {})
        if self.gpu:
            largest = self.kernels.groupby("name").seconds.sum().nlargest(KERNELS_SHOWN)
            named = (f"{shortened(name)}, {seconds(time)}" for name, time in largest.items())
            listing["The longest kernels, in a step"] = "; ".join(named) + "."
        if self.ranks[1:]:
            listing["Ranks"] = f"The rest is of rank {traced.rank}, which waits least."
        return listing

    def _line_rows(self) -> list[LineRow]:
        """Return each source line's share of a step, by training phase, largest first.

        These rows are the `lines` of finding.json.
        """
        by_line, rows = defaultdict(list), []
        for charge in self.traced.charges:
            by_line[charge.location, charge.phase].append(charge)
        for (at, phase), line_charges in by_line.items():
            operators = causes.shares_by(
                line_charges, lambda charge: charge.operator, self.traced.step_seconds
            )
            share = sum(charge.seconds for charge in line_charges) / self.traced.step_seconds
            if at and share >= LEAST_LINE_SHARE:
                # An operator is named only if it is most of the line's time.
                within = next((name for name, part in operators.items() if part > share / 2), "")
                rows.append(
                    LineRow(
                        file=at.path,
                        line=at.line,
                        cell=None,
                        phase=phase,
                        function=at.function,
                        share=share,
                        source="",
                        within=within,
                    )
                )
        return sorted(rows, key=lambda row: -row["share"])

    def _shares(self, key: Callable[[Charge], Any]) -> dict[Any, float]:
        """Group a trace's time by `key`, and return each group's share of a step, largest first."""
        return causes.shares_by(self.traced.charges, key, self.traced.step_seconds)

    def _by(self, column: str) -> pd.DataFrame:
        """Return a DataFrame of a step's seconds, grouped by `column`, largest first.

        It has a column for each GPU state, such as computing or idle, and one for the total.
        """
        frame = self.frame[self.frame[column] != ""]
        table = frame.pivot_table("seconds", column, "part", "sum", fill_value=0.0)
        table = table.reindex(columns=[part for part in PARTS if part in table], fill_value=0.0)
        table = table.rename(columns={} if self.gpu else {"idle": "not computing"})
        table["seconds"] = table.sum(axis=1)
        return table.sort_values("seconds", ascending=False).rename_axis(columns=None)


def shares_of_the_gpu(traced: TraceSummary) -> dict[str, float] | None:
    """Return the shares of a step that the GPU spends computing, communicating, copying and idle.

    Return None if the trace has no GPU work.
    """
    shares = {part: traced.seconds_in(part) / traced.step_seconds for part in PARTS}
    return shares if traced.device else None


def in_words(shares: dict[str, float]) -> str:
    """Format the GPU's shares of time as text, such as "Computing 60%, idle 40%"."""
    return ", ".join(f"{part} {share:.0%}" for part, share in shares.items()).capitalize() + "."


def _with_its_ceiling(cause: Cause) -> CauseRow:
    """Return a cause of slowness as a row for the report, with a `ceiling` on what fixing it gains.

    The ceiling is the ratio of new to old step time if the cause were removed entirely.
    """
    return cause.as_row() | {"ceiling": None if cause.kind == "compute" else 1 - cause.share}


def _advice(cause: Cause) -> str:
    """Return a sentence that tells the user how to fix a cause of slowness, and at which line."""
    opening = f"At {cause.where}" if cause.where else f"For {cause.what.partition(',')[0]}"
    return f"{opening}: {cause.advice}."
