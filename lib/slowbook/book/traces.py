"""What a notebook calls to record a trace, to draw one, and to compare two."""

import shutil
from pathlib import Path

from slowbook.book import experiments
from slowbook.book.session import active
from slowbook.errors import BadInput
from slowbook.measure.arm import Arm, check_arms
from slowbook.records.steps import Amount
from slowbook.traces import figures
from slowbook.traces.diagnosis import TraceDiagnosis
from slowbook.traces.difference import TraceDifference
from slowbook.worker.commands import RecordTrace


def record_trace(arm: Arm, steps: int = 5, warmup: int = 5) -> Path:
    """Profile a few of an arm's steps, with call stacks. Return the trace, in the run's folder."""
    check_arms([arm])
    experiments.check_amounts(None, steps, warmup)
    bench, asked = active()[0].bench, RecordTrace(steps)
    with bench.opened(f"trace of {arm.label}", "profile", arm, asked, 3.0) as (experiment, running):
        running.run(Amount(warmup) if warmup else None, None)
        folder = bench.run.folder / experiment.folder / "trace"
        folder.mkdir()
        for rank, path in enumerate(running.ask(asked)):
            shutil.move(path, folder / f"rank-{rank}.json")
    return folder


def compare_traces(before: TraceDiagnosis, after: TraceDiagnosis) -> TraceDifference:
    """Say which phases, operators and kernels changed."""
    _require_traces(before, after)
    return TraceDifference(before, after)


def show_timeline(*traces: TraceDiagnosis, opening: bool = False) -> None:
    """Show the host and the GPU in a usual step of each, with the reasons for idle time."""
    _require_traces(*traces)
    titles = tuple(each.name for each in traces) if traces[1:] else ()
    axes = figures.timeline(*(each.traced for each in traces), titles=titles)
    said = " ".join(line for each in traces for line in each.lines())
    experiments.show(axes, f"A timeline of one step. {said}", opening)


def _require_traces(*traces: object) -> None:
    if not (traces and all(isinstance(each, TraceDiagnosis) for each in traces)):
        raise BadInput("Pass what read_trace() returned.")
