"""Render a stored diagnosis: as sections of its report, and under a notebook's cell."""

import base64
import gzip
import json
from collections.abc import Callable
from functools import cache

import jinja2
from markupsafe import Markup

from slowbook import quantities, redaction
from slowbook.publish import pages
from slowbook.publish.privacy import scrubbed
from slowbook.records.findings import Finding, Named
from slowbook.store import EXPLORER, TIMELINE, Run


def of_a_report(run: Run, finding: Finding, scrub: Callable[[str], str]) -> dict[str, Markup]:
    """Render the HTML that a diagnosis adds to a report, keyed by page slot, such as "opening"."""
    macros = _templates().get_template("sections.html.j2").module
    explorer = _explorer(run, finding, scrub)
    return {place: getattr(macros, place)(finding, explorer) for place in pages.PLACES}


def under_a_cell(run: Run, report_path: str) -> str:
    """Render a diagnosis as HTML to show under a notebook's cell.

    File paths are not hidden as in a report, since the reader is the user who owns them.
    """
    finding, template = run.finding(), _templates().get_template("cell.html.j2")
    explorer, caveats = _explorer(run, finding, str), pages.caveats(finding)
    return template.render(finding=finding, explorer=explorer, caveats=caveats, report=report_path)


def _explorer(run: Run, finding: Finding, scrub: Callable[[str], str]) -> Named:
    """Load the source view and call tree, and encode the files that the page offers to download."""

    def stored(name: str) -> Named:
        """Read a JSON file of the run without secrets or private names, or {} if it is missing."""
        is_there = (run.folder / name).is_file()
        return scrubbed(redaction.redacted(run.read(name)), scrub) if is_there else {}

    downloads, timeline = {}, stored(TIMELINE)
    if timeline:
        downloads[f"{TIMELINE}.gz"] = gzip.compress(json.dumps(timeline).encode(), mtime=0)
    patch = run.patch_path.read_bytes() if run.patch_path.is_file() else b""
    # A redacted patch would not apply, so only an intact one is offered.
    if patch and (finding.get("patch") or "").encode().endswith(patch):
        downloads[run.patch_path.name] = patch
    code = finding["details"].get("code")
    if code and code == run.finding()["details"]["code"] and redaction.SECRET not in code:
        downloads["fix.py"] = f"{code}\n".encode()
    encoded = {name: base64.b64encode(content).decode() for name, content in downloads.items()}
    return stored(EXPLORER) | {"downloads": encoded}


@cache
def _templates() -> jinja2.Environment:
    """Return the Jinja environment with the diagnosis's templates."""
    templates = pages.new_templates(jinja2.PackageLoader("slowbook_diagnose.pages"))
    templates.filters["percent"] = lambda share: (
        f"{share:.0%}" if share >= 0.0095 else f"{share:.1%}"
    )
    templates.filters["rough"] = quantities.rough
    return templates
