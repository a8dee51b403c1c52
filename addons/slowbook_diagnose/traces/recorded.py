"""Read a trace that one of slowbook's own trials has recorded."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from slowbook.errors import BadInput
from slowbook.records.passes import PassResult
from slowbook_diagnose.traces.account import account
from slowbook_diagnose.traces.inside.traced import COMPUTING, Traced


def taken(path: str, whole: bool = False) -> Traced:
    """Analyse a trace, and delete its file, which is large and holds the job's paths."""
    try:
        return account(Path(path), whole)
    finally:
        Path(path).unlink(missing_ok=True)


def with_gpu_times(found: PassResult) -> PassResult:
    """Add its kernels' time to each profiled operator, from the pass's trace."""
    traced, by_operator = None, defaultdict[str, float](float)
    with suppress(BadInput):  # it is empty if the step calls no operator
        traced = taken(found.trace, whole=True)
    if not (traced and traced.device):  # as with a build that has no Kineto
        return found._replace(trace="")
    for kernel in traced.kernels:
        by_operator[kernel.operator] += kernel.seconds / found.steps
    operators = [each._replace(device_seconds=by_operator[each.name]) for each in found.operators]
    busy = traced.seconds_in(COMPUTING) / found.steps
    return found._replace(operators=operators, gpu_busy_seconds=busy, trace="")
