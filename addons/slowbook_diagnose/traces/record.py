"""What a notebook calls to record a trace."""

import shutil
from pathlib import Path

from slowbook.book import experiments
from slowbook.book.session import active
from slowbook.measure.arm import Arm, check_arms
from slowbook.records.steps import Amount
from slowbook_diagnose.traces.inside.command import RecordTrace


def record_trace(arm: Arm, steps: int = 5, warmup: int = 5) -> Path:
    """Record a few steps of a job's variant with PyTorch's profiler, including call stacks.

    Return a folder, within the run's folder, that has a trace file for each rank.
    """
    check_arms([arm])
    experiments.check_amounts(None, steps, warmup)
    bench, asked = active()[0].bench, RecordTrace(steps)
    with bench.opened(f"trace of {arm.label}", "profile", arm, asked) as (experiment, running):
        running.run(Amount(warmup) if warmup else None, None)
        folder = bench.run.folder / experiment.folder / "trace"
        folder.mkdir()
        for rank, path in enumerate(running.ask(asked)):
            shutil.move(path, folder / f"rank-{rank}.json")
    return folder
