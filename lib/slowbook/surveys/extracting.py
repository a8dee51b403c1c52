"""Take a survey's results from stored runs, and leave out all that is private."""

import json
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from slowbook import private, redaction
from slowbook.publish import privacy
from slowbook.store import Run
from slowbook.surveys import record

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# A path or an address: in quotes, where it may hold spaces, or else as one word.
_PATH = re.compile(r"""(?<=")[~.]*/[^"\n]*(?=")|(?<=')[~.]*/[^'\n]*(?=')|[^\s"'(=,]*/[^\s"',)]*""")
_SOURCE_FILE = re.compile(r"[\w.-]+\.(py|so|c|cc|cpp|cu|cuh|h)\b(:\d+)?")
_CAVEATS_KEPT = 6


def notebook_result(run: Run) -> record.NotebookResult:
    """Extract one notebook's anonymized results from its run, for the survey file.

    A run that failed keeps the comparisons that it finished.
    """
    finding = run.finding()
    details = finding["details"]
    mechanism = details.get("mechanism")
    sizes = ", ".join(f"{name} = {value}" for name, value in details.get("sizes", {}).items())
    return record.NotebookResult.model_validate(
        {
            "status": finding["status"],
            "error": _traceback(run),
            "workload_digest": details.get("main_workload_digest"),
            "comparisons": [
                row | {"baseline": name(row["baseline"]), "candidate": name(row["candidate"])}
                for row in finding["comparisons"]
                if row["role"] in ("reported", "analogue", "why")
            ],
            "mechanism": mechanism and mechanism | {"seen": text(mechanism["seen"])},
            "sizes": text(sizes),
            "caveats": [text(caveat["text"]) for caveat in finding["caveats"][:_CAVEATS_KEPT]],
        }
    )


def doctor_result(run: Run) -> record.DoctorResult:
    """Extract the results of the `doctor` notebook's machine checks, for the survey file."""
    checks = run.finding()["details"].get("checks", [])
    return record.DoctorResult.model_validate({"error": _traceback(run), "checks": checks})


def name(original: str) -> str:
    """Remove private details from a name, and cut it to the length that a survey file allows."""
    return text(original)[: record.LONGEST_NAME]


def text(original: str) -> str:
    """Remove private details from a text, and cut it to one line that fits in a survey file."""
    return " ".join(anonymous(original).split())[: record.LONGEST_TEXT]


def anonymous(original: str, private_words: Mapping[str, str] | None = None) -> str:
    """Remove secrets, paths and the user's and host's names from a text.

    The path of a source file is reduced to the file's name.
    """
    words = {**private.words(Path(tempfile.gettempdir())), **(private_words or {})}
    # Known folders go first, since their names may hold spaces.
    stand_ins = {word: "/" if "/" in word else stand_in for word, stand_in in words.items()}
    cleaned = redaction.redactor()(_COLOUR_CODE.sub("", original))
    cleaned = _PATH.sub(_without_folders, privacy.scrubber(stand_ins)(cleaned))
    return "".join(char if char.isprintable() or char == "\n" else " " for char in cleaned)


def _without_folders(path: re.Match[str]) -> str:
    """Replace a matched path with its source file's name, or with a placeholder."""
    if re.fullmatch(r"[\d.]*/=?[\d.]*|//|\w/\w?", path[0]):  # such as 1/16, I/O or w/
        return path[0]
    source_file = _SOURCE_FILE.match(path[0].rpartition("/")[2])
    return source_file[0] if source_file else "<path>"


def _traceback(run: Run) -> str | None:
    """Return the anonymized end of a failed run's traceback, or None if the run finished.

    The failed cell's traceback includes that of the measured process.
    """
    finding = run.finding()
    if finding["status"] == "finished":
        return None
    lines = []
    with suppress(FileNotFoundError):  # the kernel may never have started
        for cell in json.loads(run.notebook_path.read_bytes())["cells"]:
            for output in cell.get("outputs", []):
                lines += output.get("traceback", [])
    private_words = run.opening()["private"]
    whole = anonymous("\n".join(lines), private_words)
    reason = anonymous(finding["error"] or "", private_words).strip()
    if reason not in whole:  # as when it ran out of time
        whole = f"{whole}\n{reason}".strip()
    return whole.encode()[-record.LONGEST_ERROR :].decode(errors="ignore")
