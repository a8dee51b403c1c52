"""A run's folder and its format. docs/reference.md describes the files."""

import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from slowbook import private, redaction
from slowbook.errors import BadInput
from slowbook.records.findings import Finding, GridPlace, Named, RunHeader

FORMAT = 1
RUN_VARIABLE = "SLOWBOOK_RUN"  # how `slowbook run` hands a run's folder to the Jupyter kernel
REPORT_PREFIX_VARIABLE = "TEST_REPORT_FILE_PREFIX"
EXPLORER, TIMELINE = "explorer.json", "trace.json"  # of a diagnosis
RESERVE_BYTES = 128 * 1024


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write a temporary file and rename it, so that no reader sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        aside.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def project_folder() -> Path:
    """Return the user's project folder: the working folder, or its parent if it is notebooks/."""
    return Path("..") if Path.cwd().name == "notebooks" else Path()


def require_writable(folder: Path, option: str) -> None:
    """Raise BadInput unless this folder can be written or created. Nothing is created."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise BadInput(
            f"Cannot write to {folder}: {existing} is not a writable folder. "
            f"Name another with {option}."
        )


def blank_finding(notebook: str, parameters: Named) -> Finding:
    """Return the initial contents of a run's finding.json, which mark the run as interrupted.

    They are replaced when the run saves its real results.
    """
    return {
        "format": FORMAT,
        "notebook": notebook,
        "status": "interrupted",
        "error": "The run has not saved a finding: it was stopped, or is still going.",
        "quick": bool(parameters.get("quick")),
        "parameters": parameters,
        "outcome": None,
        "headline": "No finding: the run did not finish.",
        "reported": None,
        "device": {"type": "unknown", "name": "unknown"},
        "comparisons": [],
        "causes": [],
        "fixes": [],
        "patch": None,
        "why": "",
        "advice": "",
        "answers": [],
        "operators": [],
        "details": {},
        "caveats": [],
    }


@dataclass(frozen=True)
class Run:
    """The folder of one run."""

    folder: Path

    @classmethod
    def create(
        cls, runs_dir: Path, notebook: str, parameters: Named, grid: GridPlace | None = None
    ) -> "Run":
        """Create a new run's folder, with run.json, parameters.json and a blank finding.json."""
        redaction.learn(parameters)
        run = cls(runs_dir.absolute() / new_name(notebook))
        started, words = datetime.now(UTC).isoformat(), private.words(run.folder)
        run.folder.mkdir(parents=True)
        try:
            run.write(
                "run.json", RunHeader(name=run.name, started=started, grid=grid, private=words)
            )
            run.write("parameters.json", {"parameters": parameters})
            run.write("finding.json", blank_finding(notebook, parameters))
            # Reserve space to record an error if the disk fills up. The bytes are random,
            # since some file systems compress.
            (run.folder / ".reserve").write_bytes(os.urandom(RESERVE_BYTES))
        except OSError:
            shutil.rmtree(run.folder)
            raise
        return run

    def add_private_words(self, more: Mapping[str, str] | None = None) -> None:
        """Store this machine's user name, host name and paths in run.json, for reports to hide."""
        opened = self.opening()
        words = opened["private"] | private.words(self.folder) | dict(more or {})
        self.write("run.json", opened | {"private": words})

    def release_reserve(self) -> None:
        """Delete the file that reserves disk space for writing the run's final status."""
        (self.folder / ".reserve").unlink(missing_ok=True)

    @property
    def name(self) -> str:
        """The name of the run's folder."""
        return self.folder.name

    @property
    def notebook_path(self) -> Path:
        """The path of the executed notebook."""
        return self.folder / "notebook.ipynb"

    @property
    def figure_path(self) -> Path:
        """The path of the report's first figure."""
        return self.folder / "figure.png"

    @property
    def progress_path(self) -> Path:
        """The path of the file in which the Jupyter kernel writes its current progress line."""
        return self.folder / "progress.txt"

    @property
    def news_path(self) -> Path:
        """The path of the file in which the Jupyter kernel writes early results to print."""
        return self.folder / "news.txt"

    def workload_path(self, name: str) -> Path:
        """Return the path of a `%%workload` cell's source file."""
        return self.folder / "workloads" / f"{name}.py"

    def new_experiment(self, name: str) -> str:
        """Create a numbered folder for an experiment, and return its path within the run."""
        number = len(list(self.folder.glob("experiments/*"))) + 1
        relative = f"experiments/{number:03}-{_slug(redaction.redactor()(name))}"
        (self.folder / relative).mkdir(parents=True)
        return relative

    def write(self, relative: str, content: Mapping[str, Any]) -> None:
        """Write a JSON file in the run, with its format number and without secrets."""
        indent = None if "/" in relative else 2  # raw trials are bulky, and not read by eye
        text = json.dumps(
            redaction.redacted(_portable({"format": FORMAT, **content})), indent=indent
        )
        write_atomically(self.folder / relative, text + "\n")

    @property
    def patch_path(self) -> Path:
        """The path of the patch file with the fixes that a diagnosis found."""
        return self.folder / "fix.patch"

    @property
    def fixed_notebook_path(self) -> Path:
        """The path of the copy of the user's notebook that has a diagnosis's fixes applied."""
        return self.folder / "fixed.ipynb"

    def opening(self) -> RunHeader:
        """Read run.json, which has the run's name, start time, grid position and private names."""
        return self.read("run.json")

    def finding(self) -> Finding:
        """Read finding.json, which has the run's status, results and conclusions."""
        return self.read("finding.json")

    def read(self, relative: str) -> Any:
        """Read one of the run's JSON files. Raise BadInput if it is damaged or too new."""
        path = self.folder / relative
        try:
            content = json.loads(path.read_bytes())
            newer = content["format"] > FORMAT
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise BadInput(f"Cannot read {path}: {error}. Copy the run's folder again.") from error
        if newer:
            raise BadInput(
                f"{path} has format {content['format']}, and this slowbook reads up to {FORMAT}. "
                "Upgrade slowbook."
            )
        return content

    def has_results(self) -> bool:
        """Say whether any experiment in this run has a timed trial that counts towards a result."""
        stored = self.folder.glob("experiments/*/experiment.json")
        return any(self.read(str(path))["counted_rounds"] for path in stored)

    def amend_finding(self, **fields: Any) -> None:
        """Update the given fields in the run's finding.json."""
        self.write("finding.json", self.read("finding.json") | fields)

    def export_comparisons(self) -> None:
        """Write the run's comparisons as JSON for a test harness, if it asked for them.

        A harness asks by setting the environment variable TEST_REPORT_FILE_PREFIX.
        """
        if prefix := os.environ.get(REPORT_PREFIX_VARIABLE):
            finding = self.read("finding.json")
            kept = {name: finding[name] for name in ("format", "notebook", "device", "comparisons")}
            write_atomically(Path(f"{prefix}{self.name}.json"), json.dumps(kept, indent=2) + "\n")

    def mark_stopped(self, status: str, error: str) -> None:
        """Record that the run failed or was interrupted."""
        headline = f"No finding: the run {'failed' if status == 'failed' else 'was interrupted'}."
        if self.finding().get("time"):
            headline = f"The run stopped early ({status}), after it had profiled the job."
        self.release_reserve()
        self.amend_finding(status=status, error=error, headline=headline, outcome=None)


def find_runs(path: Path) -> list[Run]:
    """Return the run at `path`, or the runs within it, oldest first."""
    if not path.is_dir():
        raise BadInput(f"There is no folder {path}. Name a run's folder, or one that holds runs.")
    markers = (*path.rglob("run.json"), *path.rglob("finding.json"))
    return [Run(folder) for folder in sorted({marker.parent.resolve() for marker in markers})]


def new_name(notebook: str) -> str:
    """Return a unique name for a run, from the time and the notebook's name."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{_slug(notebook)}-{secrets.token_hex(3)}"


def _slug(text: str) -> str:
    """Reduce a text to characters that are safe in a file name."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")[:60]


def _portable(value: Any) -> Any:
    """Convert a value to types that JSON can hold. NaN becomes None, and arrays become lists."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, dict):
        return {str(key): _portable(item) for key, item in value.items()}
    if hasattr(value, "_asdict"):  # a record
        return _portable(value._asdict())
    if isinstance(value, list | tuple):
        return [_portable(item) for item in value]
    if hasattr(value, "tolist"):
        return _portable(value.tolist())
    return str(value)
