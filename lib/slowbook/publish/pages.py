"""A run's report and the index, as self-contained HTML."""

import base64
import json
import shlex
from collections.abc import Sequence
from functools import cache

import jinja2
from pygments.formatters import HtmlFormatter

from slowbook.explain import finding as findings
from slowbook.explain import wording
from slowbook.publish import notebook
from slowbook.publish.privacy import scrubbed, scrubber
from slowbook.store import Json, Run

_INDEXED = ("notebook", "status", "quick", "outcome", "headline", "reported", "device")


def report(run: Run) -> str:
    opened = run.read("run.json")
    private, scrub = opened["private"], scrubber(opened["private"])
    finding = scrubbed(run.read("finding.json"), scrub)
    has_environment = (run.folder / "environment.json").exists()
    leading = {
        role: next(iter(findings.with_role(finding["comparisons"], role)), None)
        for role in ("reported", "analogue")
    }
    summary = {name: finding[name] for name in _INDEXED} | {
        "started": opened["started"],
        "leading": leading,
        "fix": next(iter(finding["fixes"]), None),
    }
    figure = run.figure_path.read_bytes() if run.figure_path.exists() else b""
    return (
        _templates()
        .get_template("report.html.j2")
        .render(
            finding=finding,
            summary=summary,
            summary_json=json.dumps(summary),
            figure=base64.b64encode(figure).decode(),
            notebook=run.notebook_path.exists() and notebook.render(run.notebook_path, private),
            environment=has_environment and scrubbed(run.read("environment.json"), scrub),
            command=_command(finding),
            code_style=HtmlFormatter(style="default").get_style_defs(".highlight"),
        )
    )


def index(summaries: Sequence[Json]) -> str:
    """Lay out notebooks against devices. A cell leads with its latest full, finished run."""
    newest_first = sorted(summaries, key=lambda summary: summary["started"], reverse=True)
    rows: dict[str, Json] = {}
    for summary in sorted(newest_first, key=lambda s: (s["status"] != "finished", s["quick"])):
        row = rows.setdefault(summary["notebook"], {"reported": None, "runs": {}})
        row["reported"] = row["reported"] or summary["reported"]
        row["runs"].setdefault(wording.device(summary["device"]), []).append(summary)
    devices = sorted({device for row in rows.values() for device in row["runs"]})
    ordered = sorted(rows.items(), key=lambda item: (item[1]["reported"] is None, item[0]))
    return _templates().get_template("index.html.j2").render(rows=ordered, devices=devices)


def _command(finding: Json) -> str:
    words = ["slowbook", "run", finding["notebook"]]
    for name, value in finding["parameters"].items():
        if name == "device" and value == "auto" and finding["device"]["type"] != "unknown":
            value = finding["device"]["type"]
        if isinstance(value, list):
            value = json.dumps(value) if "," in "".join(value) else ",".join(value) or None
        if value is not None and value is not False:
            words += ["-p", name, str(value)]
    return shlex.join(words)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("slowbook.publish"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals["wording"] = wording
    templates.filters["as_title"] = lambda name: name.replace("_", " ").capitalize()
    templates.filters["as_time"] = lambda moment: f"{moment[:16].replace('T', ' ')} UTC"
    return templates
