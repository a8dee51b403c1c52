"""Print a survey's results beside the published ones."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from slowbook.explain import wording
from slowbook.surveys.record import NOTEBOOKS, NotebookResult, Survey, TimeRatio

MOST_PUBLISHED_SHOWN = 5
ERROR_LINES_SHOWN = 6


def summary(survey: Survey, published: Sequence[Survey], path: Path) -> str:
    """Return the text to print at the end of a survey."""
    problems = "; ".join(survey.doctor.problems) or "all checks passed"
    lines = ["", f"doctor: {problems}.", *_last_lines(survey.doctor.error)]
    for notebook in NOTEBOOKS:
        result = survey.notebooks[notebook]
        lines += ["", notebook, *_own_lines(result)]
        lines += _published_lines(notebook, survey, published) + _explanation_lines(result)
    lines += [
        "",
        "Each ratio is the first variant's time divided by the second's, with its 95% interval.",
        f"To see every machine on one page: slowbook report {path}",
        "To contribute this result, read the file, and add it to reports/machines/ in a pull",
        "request. A survey with failures is welcome too. Nothing has been sent anywhere.",
    ]
    return "\n".join(lines)


def _own_lines(result: NotebookResult) -> list[str]:
    """Return the lines to print for one notebook's main comparison on this machine."""
    lines = []
    if main := result.main:
        lines.append(f"  “{main.candidate}” against “{main.baseline}”")
        lines.append(f"    {_measured(main)}  this machine")
    return lines


def _explanation_lines(result: NotebookResult) -> list[str]:
    """Return the lines to print for a notebook's tests of a slowdown's cause, caveats and error."""
    texts = [
        f"A test of the cause, “{row.candidate}” against “{row.baseline}”: {_ratio(row)}."
        for row in result.comparisons
        if row.role == "why"
    ]
    if result.mechanism:
        texts.append(wording.mechanism(result.mechanism.model_dump()))
    texts += [f"Caveat: {caveat}" for caveat in result.caveats]
    lines = [textwrap.fill(t, 100, initial_indent="  ", subsequent_indent="    ") for t in texts]
    return lines + _last_lines(result.error)


def _published_lines(notebook: str, survey: Survey, published: Sequence[Survey]) -> list[str]:
    """Return lines to print with other machines' published results for the same workload.

    If there are none, list the notebook's results for other workloads or devices, and say so.
    """
    alike, unlike = [], []
    for other in published:
        result = other.notebooks.get(notebook)
        if result and result.main and result.workload_digest:
            line = f"    {_measured(result.main)}  published: {_described(other)}"
            if _workload(other, notebook) == _workload(survey, notebook):
                alike.append(line)
            else:
                unlike.append(line)
    if unlike and not alike:
        heading = "  Not comparable, since the workload or the kind of device differs:"
        if not survey.notebooks[notebook].main:
            heading = "  No result on this machine. On others:"
        return [heading, *unlike[:MOST_PUBLISHED_SHOWN]]
    more = len(alike) - MOST_PUBLISHED_SHOWN
    return alike[:MOST_PUBLISHED_SHOWN] + ([f"    and {more} more"] if more > 0 else [])


def _workload(survey: Survey, notebook: str) -> tuple[str, str | None]:
    """Return the device type and workload hash, which must match for results to be comparable."""
    return survey.machine.device_type, survey.notebooks[notebook].workload_digest


def _described(survey: Survey) -> str:
    """Describe a survey's machine in one line."""
    machine = survey.machine
    return f"{machine.device}, {machine.cores:g} cores, torch {machine.torch}"


def _measured(row: TimeRatio) -> str:
    """Format a time ratio and its verdict, such as "reproduced", as two columns."""
    return f"{_ratio(row):24} {row.verdict:14}"


def _ratio(row: TimeRatio) -> str:
    """Format a time ratio with its confidence interval."""
    return wording.ratio_with_interval(row.ratio)


def _last_lines(error: str | None) -> list[str]:
    """Return the last few lines of an error, or none if there was no error."""
    if error is None:
        return []
    ending = error.strip().splitlines()[-ERROR_LINES_SHOWN:]
    return ["  It failed. The file has the error, which ends:", *(f"    {e}" for e in ending)]
