"""The folder of reports. Its index is made from the pages in it, so it needs no runs."""

import html
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from slowbook.errors import BadInput
from slowbook.publish import pages
from slowbook.store import Run, find_runs, require_writable, write_atomically

_SUMMARY = re.compile(r'<meta name="slowbook-run" content="([^"]*)"')


def publish(run: Run, reports_dir: Path) -> Path:
    page = _write_page(run, reports_dir)
    _write_index(reports_dir)
    return page


def rebuild(
    named: Sequence[Path], runs_dir: Path, reports_dir: Path
) -> tuple[list[Path], list[str]]:
    """Render the named runs, or all. Return the pages, and why any run was skipped."""
    require_writable(reports_dir, "--reports")
    places = [path if path.exists() or path.parent != Path() else runs_dir / path for path in named]
    runs = [run for place in places or [runs_dir] for run in find_runs(place)]
    if not runs:
        where = ", ".join(map(str, places or [runs_dir]))
        raise BadInput(f"There are no runs in {where}. Make one with `slowbook run`.")
    written, problems = [], []
    for run in runs:
        try:
            written.append(_write_page(run, reports_dir))
        except BadInput as error:
            problems.append(str(error))
        except (LookupError, TypeError, ValueError, pages.jinja2.UndefinedError) as error:
            problems.append(f"{run.folder} is damaged ({error!r}). Copy the run's folder again.")
    _write_index(reports_dir)
    return written, problems


def _write_page(run: Run, reports_dir: Path) -> Path:
    page = reports_dir / f"{run.name}.html"
    write_atomically(page, pages.report(run))
    return page


def _write_index(reports_dir: Path) -> None:
    summaries = []
    for page in reports_dir.glob("*.html"):
        with suppress(OSError, ValueError):  # the folder may hold other people's pages too
            if found := _SUMMARY.search(page.read_text(encoding="utf-8")):
                summaries.append(json.loads(html.unescape(found[1])) | {"link": quote(page.name)})
    write_atomically(reports_dir / "index.html", pages.index(summaries))
