"""Render a run's report as self-contained HTML."""

import base64
import hashlib
import inspect
import json
import re
import shlex
from functools import cache
from pathlib import Path
from typing import cast

import jinja2
from bs4 import BeautifulSoup
from markupsafe import Markup
from pygments.formatters import HtmlFormatter

from slowbook import addons, quantities, redaction
from slowbook.explain import finding as findings
from slowbook.explain import wording
from slowbook.publish import notebook, tables, viewer
from slowbook.publish.privacy import scrubbed, scrubber
from slowbook.records.findings import Finding, Fix, Named, Summary
from slowbook.store import EXPLORER, Run

PLACES = ("style", "opening", "overview", "details")  # the parts of a report that add-ons fill
ORIGINALS = "original_frameworks"
_INDEXED = ("notebook", "status", "quick", "outcome", "headline", "reported", "device")
_ROLES = ("reported", "user", "analogue", "fix")  # in order of preference for a run's main ratio


def report(run: Run) -> str:
    """Render the report of one run."""
    opened = run.opening()
    private, scrub = opened["private"], scrubber(opened["private"])
    stored = run.finding()
    redaction.learn(stored["parameters"])  # an earlier release may have stored secrets
    finding = scrubbed(redaction.redacted(stored), scrub)
    grid = opened.get("grid")
    has_environment = (run.folder / "environment.json").exists()
    environment = scrubbed(run.read("environment.json"), scrub) if has_environment else {}
    leading = {
        role: next(iter(findings.with_role(finding["comparisons"], role)), None) for role in _ROLES
    }
    leading["main"] = next(filter(None, leading.values()), None)
    check = finding["details"].get("gate")
    summary: Summary = {
        **cast(Summary, {name: finding[name] for name in _INDEXED}),
        "started": opened["started"],
        "leading": leading,
        "parameters": finding["parameters"],
        "grid": scrubbed(grid, scrub) | {"name": grid["name"]} if grid else None,
        "fingerprint": fingerprint(run),
        "fix": next(filter(_is_advised, finding["fixes"]), None),
        "edited": [edit["workload"] for edit in finding.get("edits") or []],
        "workloads_digest": finding.get("workloads_digest"),
        "originals": _originals(finding),
        "mechanism": finding["details"].get("mechanism"),
        "check": check if check in wording.CHECK_STATES else None,
        "machine": _machine(environment),
        "main_workload_digest": finding["details"].get("main_workload_digest"),
    }
    sections = dict.fromkeys(PLACES, Markup())
    for sections_of in addons.every("pages"):
        for place, text in sections_of(run, finding, scrub).items():
            sections[place] += text
    figure = run.figure_path.read_bytes() if run.figure_path.exists() else b""
    return (
        templates()
        .get_template("report.html.j2")
        .render(
            finding=finding,
            summary=summary,
            caveats=caveats(finding),
            summary_json=json.dumps(summary),
            figure=base64.b64encode(figure).decode(),
            notebook=run.notebook_path.exists()
            and notebook.render(run.notebook_path, private, finding["parameters"]),
            environment=environment,
            command=_command(finding),
            sections=sections,
            code_styles=[
                HtmlFormatter(style=name).get_style_defs(".highlight")
                for name in ("default", "github-dark")
            ],
        )
    )


def fingerprint(run: Run) -> str:
    """Hash a run's files and the rendering code, to tell whether its report is up to date."""
    inputs = (
        "run.json",
        "finding.json",
        "environment.json",
        "notebook.ipynb",
        "figure.png",
        EXPLORER,
    )
    paths = [run.folder / name for name in inputs]
    return hashlib.sha256(
        _renderer() + b"".join(p.read_bytes() for p in paths if p.is_file())
    ).hexdigest()


@cache
def _renderer() -> bytes:
    """Return the bytes of the code and templates that render pages."""
    here = Path(__file__).parent
    paths = [*here.glob("*.py"), *here.glob("templates/*"), Path(wording.__file__)]
    paths.append(Path(quantities.__file__))
    for sections_of in addons.every("pages"):
        module = Path(inspect.getfile(sections_of))
        paths += [module, *module.parent.glob("templates/*")]
    return b"".join(path.read_bytes() for path in sorted(paths))


def _originals(finding: Finding) -> Named:
    """Return the results of the `original_frameworks` run, keyed by the notebook each is about.

    Return an empty dict for a run of any other notebook. Early runs stored only a text.
    """
    details = finding["details"]
    if finding["notebook"] != ORIGINALS:
        return {}
    return details.get("originals") or {
        re.sub(r"\W", "_", title): {"text": row["original framework"]}
        for title, row in details.get("table", {}).items()
    }


def _machine(environment: Named) -> Named | None:
    """Return a run's machine id, core count and torch version, or None if it recorded no id.

    Earlier releases of slowbook recorded none.
    """
    if "machine_id" not in environment:
        return None
    return {
        "id": environment["machine_id"],
        "cores": environment["usable_cores"],
        "torch": environment["own_torch"],
    }


def _is_advised(fix: Fix) -> bool:
    """Say whether a fix was benchmarked in full, and is more than a suggestion."""
    return fix.get("measured") != wording.QUICKLY_TESTED and not fix.get("risk")


def caveats(finding: Finding) -> list[str]:
    """Return the texts of a run's caveats, and a line for each experiment that did not run."""
    skipped = (f"Not run: {entry['what']}. {entry['why']}" for entry in finding.get("not_run", []))
    return [*(caveat["text"] for caveat in finding["caveats"]), *skipped]


def _command(finding: Finding) -> str:
    """Return the `slowbook run` command that repeats a run."""
    words = ["slowbook", "run", finding["notebook"]]
    for name, value in finding["parameters"].items():
        if name == "device" and value == "auto" and finding["device"]["type"] != "unknown":
            value = finding["device"]["type"]
        if isinstance(value, list):
            value = json.dumps(value) if "," in "".join(value) else ",".join(value) or None
        if value is not None and value is not False:
            words += ["-p", name, str(value)]
    return shlex.join(words)


def _for_every_screen(body: str) -> Markup:
    """Add a table of contents to a page, and adapt it to phones and JupyterLab's viewer."""
    page = BeautifulSoup(body, "html.parser")
    _list_contents(page)
    tables.label_wide(page)
    viewer.name_link_targets(page)
    return Markup(page.decode())


def _list_contents(page: BeautifulSoup) -> None:
    """Fill a page's table of contents from its headings."""
    for contents in page.select("nav.contents"):
        for number, heading in enumerate(page.select("main h2"), start=1):
            heading["id"] = f"section-{number}"
            link = page.new_tag("a", href=f"#section-{number}")
            link.string = heading.get_text().partition(":")[0]
            contents.append(link)


@cache
def templates() -> jinja2.Environment:
    """Return the cached Jinja environment with slowbook's page templates."""
    return new_templates()


def new_templates(*more: jinja2.BaseLoader) -> jinja2.Environment:
    """Return a new Jinja environment with slowbook's templates and filters, and `more` loaders."""
    loaded = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader("slowbook.publish"), *more]),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    loaded.globals["wording"] = wording
    loaded.filters["for_every_screen"] = _for_every_screen
    loaded.filters["as_title"] = lambda name: (
        name.replace("_", " ").capitalize().replace("Gpu ", "GPU ")
    )
    loaded.filters["as_time"] = lambda moment: f"{moment[:16].replace('T', ' ')} UTC"
    return loaded
