"""Write the folder of reports. Its index is built from the pages, so it needs no stored runs."""

import hashlib
import html
import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

import jinja2

from slowbook.errors import BadInput
from slowbook.publish import machines, overviews, pages, viewer
from slowbook.publish.ownership import require_own_page
from slowbook.records.findings import Summary
from slowbook.store import Run, find_runs, require_writable, write_atomically
from slowbook.surveys import record

ADDED_SURVEYS = "surveys"  # the subfolder of the reports that has a copy of each added survey
_SUMMARY = re.compile(r'<meta name="slowbook-run" content="([^"]*)"')
_HEAD_LINES = 20
_DAMAGE: tuple[type[Exception], ...]
_DAMAGE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)
_DAMAGE += (jinja2.UndefinedError,)


def publish(run: Run, reports_dir: Path) -> Path:
    """Write a run's report and update the index. Return the report's path."""
    require_own_page(reports_dir / "index.html")
    page = _write_page(run, reports_dir)
    _write_overviews(reports_dir, [page])
    return page


def rebuild(
    named: Sequence[Path], runs_dir: Path, reports_dir: Path
) -> tuple[list[Path], list[str]]:
    """Publish the named runs and surveys to `reports_dir`, or all in `runs_dir` if none are named.

    Return the paths of the pages and the copied surveys, and a message for each item skipped.
    """
    require_writable(reports_dir, "--reports")
    require_own_page(reports_dir / "index.html")
    places = [path if path.exists() or path.parent != Path() else runs_dir / path for path in named]
    runs, survey_files = _find(places or [runs_dir])
    surveys, problems = record.read_all(survey_files)
    written = [_copy_survey(survey, reports_dir) for survey in surveys]
    for run in runs:
        try:
            written.append(_write_page(run, reports_dir))
        except BadInput as error:
            problems.append(str(error))
        except _DAMAGE as error:
            problems.append(f"{run.folder} is damaged ({error!r}). Copy the run's folder again.")
    problems += _write_overviews(reports_dir, written)
    return list(dict.fromkeys(written)), list(dict.fromkeys(problems))


def _find(places: Sequence[Path]) -> tuple[list[Run], list[Path]]:
    """Return the runs and the survey files found at the given file and folder paths."""
    runs, survey_files = [], []
    for place in places:
        if place.is_file() or (place.suffix == ".json" and not place.is_dir()):
            survey_files.append(place)
            continue
        folders = find_runs(place)
        runs += folders
        if Run(place.resolve()) not in folders:  # a run's own files are JSON too
            survey_files += record.files_in(place)
    if not (runs or survey_files):
        raise BadInput(
            f"There are no runs in {', '.join(map(str, places))}. Make one with `slowbook run` "
            "or `slowbook survey`."
        )
    return runs, survey_files


def _copy_survey(survey: record.Survey, reports_dir: Path) -> Path:
    """Save a validated survey in the reports folder, so that later indexes include it too."""
    text = survey.as_json()
    copy = reports_dir / ADDED_SURVEYS / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.json"
    write_atomically(copy, text)
    return copy


def _survey_rows(reports_dir: Path) -> tuple[list[machines.Row], list[str]]:
    """Return a table row for each bundled or user-added survey, and why any file was skipped."""
    published, problems = record.read_all(record.files_in(record.PUBLISHED))
    added, more_problems = record.read_all(record.files_in(reports_dir / ADDED_SURVEYS))
    known = {(survey.machine, survey.started) for survey in published}
    rows = [machines.survey_row(survey, is_published=True) for survey in published]
    rows += [
        machines.survey_row(survey, is_published=False)
        for survey in added
        if (survey.machine, survey.started) not in known
    ]
    return rows, problems + more_problems


def _write_page(run: Run, reports_dir: Path) -> Path:
    """Write a run's report unless it is up to date, and return its path."""
    # Use the run's original name, since folders from two machines may have been renamed alike.
    page = reports_dir / _file_name(run.opening().get("name", run.name))
    summary = _summary(page)
    if not summary or summary["fingerprint"] != pages.fingerprint(run):
        text = pages.report(run)
        _check_summary(_parsed(text, page))
        _write_own(page, text)
    return page


def _write_overviews(reports_dir: Path, changed: Iterable[Path]) -> list[str]:
    """Write the index, and the page of each parameter grid that has a report in `changed`.

    Return a message for each survey file that was skipped.
    """
    reports_dir.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        with suppress(ImportError, OSError):  # not every system can lock a folder
            import fcntl

            lock = os.open(reports_dir, os.O_RDONLY)
            held.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
        summaries = {page: s for page in reports_dir.glob("*.html") if (s := _summary(page))}
        surveys, problems = _survey_rows(reports_dir)
        is_reference = reports_dir.resolve() == record.PUBLISHED.with_name("reference").resolve()
        rest = viewer.EmbeddedReports(reports_dir), surveys, is_reference
        try:
            index = overviews.index(list(summaries.values()), *rest)
        except _DAMAGE:
            summaries = {
                page: summary for page, summary in summaries.items() if _is_valid_summary(summary)
            }
            index = overviews.index(list(summaries.values()), *rest)
        _write_own(reports_dir / "index.html", index)
        grids = {page: s["grid"]["name"] for page, s in summaries.items() if s["grid"]}
        for name in {grids[page] for page in changed if page in grids}:
            members = [summaries[page] for page in grids if grids[page] == name]
            with suppress(*_DAMAGE):  # its runs keep their own pages
                _write_own(reports_dir / _file_name(name), overviews.grid(members))
    return problems


def _write_own(page: Path, text: str) -> None:
    """Write an HTML page. Raise BadInput if that would replace a file slowbook did not write."""
    require_own_page(page)
    write_atomically(page, text)


def _check_summary(summary: Summary) -> None:
    """Raise if this run's summary would break the index."""
    datetime.fromisoformat(summary["started"])
    overviews.index([summary, summary])


def _is_valid_summary(summary: Summary) -> bool:
    """Say whether a run's summary can be put in the index."""
    with suppress(*_DAMAGE):
        _check_summary(summary)
        return True
    return False


def _summary(page: Path) -> Summary | None:
    """Read the run summary embedded in a report's HTML head. Return None for any other page."""
    # The folder may hold other people's pages too.
    with suppress(OSError, *_DAMAGE), open(page, encoding="utf-8") as file:
        summary = _parsed("".join(file.readline() for _ in range(_HEAD_LINES)), page)
        return summary if "fingerprint" in summary else None
    return None


def _parsed(text: str, page: Path) -> Summary:
    """Extract the JSON run summary from a report's HTML, and add a link to the report."""
    return json.loads(html.unescape(_SUMMARY.findall(text)[0])) | {"link": quote(page.name)}


def _file_name(name: str) -> str:
    """Return a safe file name for the page of a run or grid."""
    return re.sub(r"[^\w-]|^index$", "_", name) + ".html"
