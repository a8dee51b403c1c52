"""What a notebook calls to draw a trace, and to compare two. Neither needs Linux."""

from slowbook.errors import BadInput, is_linux
from slowbook_diagnose.traces import figures
from slowbook_diagnose.traces.diagnosis import TraceDiagnosis
from slowbook_diagnose.traces.difference import TraceDifference


def compare_traces(before: TraceDiagnosis, after: TraceDiagnosis) -> TraceDifference:
    """Return the phases, operators and kernels that changed between two traces."""
    _require_traces(before, after)
    return TraceDifference(before, after)


def show_timeline(*traces: TraceDiagnosis, opening: bool = False) -> None:
    """Plot the host and the GPU in a typical step of each trace, with why the GPU was idle."""
    _require_traces(*traces)
    titles = tuple(trace.name for trace in traces) if traces[1:] else ()
    axes = figures.timeline(*(trace.traced for trace in traces), titles=titles)
    text = " ".join(line for trace in traces for line in trace.lines())
    if is_linux():  # elsewhere there is no run to record it, and Jupyter shows it by itself
        from slowbook.book import experiments

        experiments.show(axes, f"A timeline of one step. {text}", opening)


def _require_traces(*traces: object) -> None:
    """Raise BadInput unless every argument came from `read_trace`."""
    if not (traces and all(isinstance(trace, TraceDiagnosis) for trace in traces)):
        raise BadInput("Pass what read_trace() returned.")
