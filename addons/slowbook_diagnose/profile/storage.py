"""A recording as a file: plain JSON, checked against its types. Nothing in it is run."""

import gzip
import json
from pathlib import Path
from typing import Any

from slowbook.errors import BadInput
from slowbook.store import Run
from slowbook_diagnose.profile.inside.recording import VERSION, Recording

NAME = "recording.json"
# The fields that only earlier versions had, by the name of the record that held them.
_REMOVED_FIELDS = {
    "evidence": ["no_grad", "precision", "denormals", "batching", "evaluation"],
    "padding": ["axis", "is_on_the_left"],
    "calls": ["multiplies_in_float32"],
    "repeated": ["result_bytes", "has_same_objects"],
    "loader": ["shuffles"],
    "search": ["steps"],
    "outline": ["paces"],
    "parts": ["where"],
    "tables": ["is_exact", "optimizer"],
    "accumulation": ["model", "forward", "update"],
}
_RENAMED_FIELDS = {"piles": "growing_values", "tables": "embeddings"}


def save(run: Run, experiment_folder: str, ranks: list[Recording]) -> None:
    """Write the ranks' recordings to an experiment's folder."""
    run.write(f"{experiment_folder}/{NAME}", {"version": VERSION, "ranks": ranks})


def load(path: Path) -> list[Recording]:
    """Read each rank's recording, from a file or from the latest diagnosis in a run's folder."""
    import pydantic

    if path.is_dir():
        if not (recordings := sorted(path.glob(f"experiments/*/{NAME}"))):
            raise BadInput(
                f"{path} holds no recording. Name the folder of one run of `slowbook diagnose`; "
                "if an earlier slowbook made it, diagnose the job again."
            )
        path = recordings[-1]
    try:
        with gzip.open(path) if path.suffix == ".gz" else open(path, "rb") as file:
            stored = json.load(file, object_hook=_migrated)
        if stored["version"] > VERSION:
            raise BadInput(f"A later slowbook recorded {path}. Upgrade slowbook.")
        ranks = pydantic.TypeAdapter(pydantic.conlist(Recording, min_length=1))
        return ranks.validate_python(stored["ranks"])
    except (OSError, EOFError, ValueError, KeyError, TypeError, RecursionError) as error:
        message = " ".join(str(error).splitlines()[:3])
        raise BadInput(f"Cannot read {path} as a recording: {message}. Copy it again.") from None


def _migrated(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert one JSON object of an older recording to the current format."""
    for name in fields.keys() & _REMOVED_FIELDS.keys():
        for record in fields[name] if isinstance(fields[name], list) else [fields[name]]:
            for field in _REMOVED_FIELDS[name] if isinstance(record, dict) else ():
                record.pop(field, None)
    return {_RENAMED_FIELDS.get(name, name): value for name, value in fields.items()}
