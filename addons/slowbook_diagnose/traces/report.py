"""Store a run for one trace or two, and publish it. No other process is started."""

from pathlib import Path
from typing import cast

from slowbook import redaction
from slowbook.explain import figures, finding
from slowbook.publish import privacy, site
from slowbook.publish.ownership import require_own_page
from slowbook.records.findings import Finding, Named
from slowbook.store import Run, require_writable, write_atomically
from slowbook_diagnose.traces.diagnosis import read_trace
from slowbook_diagnose.traces.difference import TraceDifference
from slowbook_diagnose.traces.parameters import trace_folders

# The fields of a finished finding that a trace may have nothing for.
_EMPTY: Named = {"status": "finished", "error": None, "advice_code": "", "guard": None}
_EMPTY |= {"workloads_digest": None, "edits": [], "not_run": [], "resources": []}
_EMPTY |= {"time": [], "lines": []}


def publish(paths: list[str], parameters: Named, runs_dir: Path, reports_dir: Path) -> Finding:
    """Diagnose one trace or compare two, save the result in `runs_dir`, and write its HTML report.

    Return the finding (the saved result), with the paths of the run's folder and of the report.
    """
    require_writable(runs_dir, "--runs")
    require_writable(reports_dir, "--reports")
    require_own_page(reports_dir / "index.html")
    figures.set_theme()
    first, *second = map(read_trace, paths)
    fields = (TraceDifference(first, *second) if second else first).finding()
    named = dict(zip(("trace", "changed"), [*paths, None], strict=False))
    run = Run.create(runs_dir, "gpu_trace", parameters | named | {"source": None})
    run.add_private_words(trace_folders(paths))
    scrub = privacy.scrubber(run.opening()["private"])
    section = fields["section"]
    png = figures.to_png(section.figure, lambda text: scrub(redaction.redactor()(text)))
    write_atomically(run.figure_path, png)
    for name, content in section.files.items():
        run.write(name, content)
    saved = run.finding() | _EMPTY | section.fields | {"figure_alt": section.figure_alt}
    saved |= {"advice": fields["advice"], "details": fields["details"]}
    saved["headline"] = finding.headline(cast(Finding, saved), False, custom=fields["headline"])
    run.write("finding.json", saved)
    run.release_reserve()
    run.export_comparisons()
    report = site.publish(run, reports_dir)
    return run.finding() | {"run": str(runs_dir / run.name), "report": str(report)}
