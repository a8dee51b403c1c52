"""Render an executed notebook as HTML that runs no script and loads nothing."""

import re
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import nbformat
import nh3
from nbconvert import HTMLExporter

from slowbook import redaction
from slowbook.errors import BadInput
from slowbook.publish.privacy import scrubbed, scrubber

_TAGS = {"div", "p", "span", "pre", "code", "b", "i", "em", "strong", "br", "ul", "ol", "li"}
_TAGS |= {"table", "caption", "thead", "tbody", "tr", "th", "td"}
_KEPT_TYPES = ("text/html", "image/png", "image/jpeg", "text/plain")


def render(path: Path, private: Mapping[str, str], parameters: Mapping[str, Any]) -> str:
    """Return a notebook as an HTML fragment, without secrets or private names."""
    try:
        notebook = nbformat.from_dict(redaction.redacted(nbformat.read(path, as_version=4)))
    except (OSError, ValueError, AttributeError, nbformat.ValidationError) as error:
        raise BadInput(f"Cannot read {path}: {error}. Copy the run's folder again.") from error
    # papermill's red banners go, since the page says what failed. A cell that is tagged
    # "unless-target" is about the example, which does not run if `target` is given.
    hidden = {"papermill-error-cell-tag", *(f"unless-{n}" for n in parameters if parameters[n])}
    cells = [cell for cell in notebook.cells if hidden.isdisjoint(cell.metadata.get("tags", []))]
    notebook.cells = [cell for part in _sections(cells) if _has_run(part) for cell in part]
    for cell in notebook.cells:
        if cell.cell_type == "markdown":  # the page has its own title
            cell.source = re.sub(r"\A# ", "## ", cell.source)
        else:
            cell.source = scrubber({w: s for w, s in private.items() if "/" in w})(cell.source)
        if _tagged(cell, "injected-parameters"):
            cell.source = scrubber(private)(cell.source)
        for output in cell.get("outputs", []):
            _make_safe(output, private)
    return _exporter().from_notebook_node(notebook)[0]


def _sections(cells: list[Any]) -> list[list[Any]]:
    """Split a notebook's cells into sections, starting one at each Markdown heading."""
    sections: list[list[Any]] = []
    for cell in cells:
        if not sections or (cell.cell_type == "markdown" and cell.source.startswith("#")):
            sections.append([])
        sections[-1].append(cell)
    return sections


def _has_run(section: list[Any]) -> bool:
    """Say whether a notebook section belongs in the report because it ran or has no code.

    Its code counts as run if a cell has output, or is a `%%workload` or parameters cell.
    """
    code = [cell for cell in section if cell.cell_type == "code"]
    return not code or any(
        cell.outputs or cell.source.startswith(("%%workload", "# Parameters")) for cell in code
    )


def _tagged(cell: Any, tag: str) -> bool:
    """Say whether a cell has this tag."""
    return tag in cell.metadata.get("tags", [])


def _make_safe(output: Any, private: Mapping[str, str]) -> None:
    """Sanitize a cell's output in place, and replace private names in it."""
    for field in {"text", "traceback", "evalue"} & set(output):
        output[field] = scrubbed(output[field], scrubber(private))
    data = output.get("data", {})
    for kind in list(data):
        if kind not in _KEPT_TYPES:
            del data[kind]
        elif kind == "text/html":
            clean = nh3.clean(data[kind], _TAGS, attributes={"*": {"class", "colspan", "rowspan"}})
            data[kind] = scrubber(private, markup=True)(clean)
        elif kind == "text/plain":
            data[kind] = scrubber(private)(data[kind])


@cache
def _exporter() -> HTMLExporter:
    """Return the nbconvert exporter, with our template."""
    # A venv may inherit nbconvert from its base, as on a cluster, and then misses its templates.
    inherited = str(Path(sys.base_prefix, "share/jupyter/nbconvert/templates"))
    return HTMLExporter(
        template_name="basic",
        template_file="notebook.html.j2",
        extra_template_paths=[str(Path(__file__).with_name("templates")), inherited],
        extra_template_basedirs=[inherited],
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        exclude_anchor_links=True,
    )
