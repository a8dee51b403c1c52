"""What a notebook calls to draw a trace, and to compare two. Neither needs Linux."""

from slowbook.errors import BadInput, is_linux
from slowbook_diagnose.traces import figures
from slowbook_diagnose.traces.diagnosis import TraceDiagnosis
from slowbook_diagnose.traces.difference import TraceDifference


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
    if is_linux():  # elsewhere there is no run to record it, and Jupyter shows it by itself
        from slowbook.book import experiments

        experiments.show(axes, f"A timeline of one step. {said}", opening)


def _require_traces(*traces: object) -> None:
    if not (traces and all(isinstance(each, TraceDiagnosis) for each in traces)):
        raise BadInput("Pass what read_trace() returned.")
