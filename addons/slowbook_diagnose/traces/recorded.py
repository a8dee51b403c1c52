"""Read a trace that one of slowbook's own trials has recorded."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from slowbook.errors import BadInput
from slowbook.records.passes import PassResult
from slowbook_diagnose.traces.analysis import analyse_trace
from slowbook_diagnose.traces.inside.traced import COMPUTING, TraceSummary


def read_and_delete(path: str, whole: bool = False) -> TraceSummary:
    """Analyse a trace, and delete its file, which is large and holds the job's paths."""
    try:
        return analyse_trace(Path(path), whole)
    finally:
        Path(path).unlink(missing_ok=True)


def with_gpu_times(result: PassResult) -> PassResult:
    """Return a profiling result with each operator's GPU time added, as read from its trace file.

    The trace file is deleted.
    """
    traced, by_operator = None, defaultdict[str, float](float)
    with suppress(BadInput):  # the trace is empty if the step calls no operator
        traced = read_and_delete(result.trace, whole=True)
    if not (traced and traced.device):  # as with a build that has no Kineto
        return result._replace(trace="")
    for kernel in traced.kernels:
        by_operator[kernel.operator] += kernel.seconds / result.steps
    operators = [
        operator._replace(device_seconds=by_operator[operator.name])
        for operator in result.operators
    ]
    busy = traced.seconds_in(COMPUTING) / result.steps
    return result._replace(operators=operators, gpu_busy_seconds=busy, trace="")
