"""Read stock.json, a record of the bundled notebooks as they were shipped.

scripts/write_stock.py writes the record. In a git clone, users edit the bundled notebooks
themselves, so those files cannot show what was shipped.
"""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from slowbook import parts
from slowbook.records.findings import Reported

RECORD = Path(__file__).with_name("stock.json")


@dataclass(frozen=True)
class BundledNotebook:
    order: float
    opt_in: bool
    summary: str
    reported: Reported | None  # its arguments to run.predict, named as in a finding
    workloads: dict[str, str]


@cache
def notebooks() -> dict[str, BundledNotebook]:
    """Return the record of each bundled notebook as it was shipped, by name, in listing order."""
    return {
        name: BundledNotebook(**fields) for name, fields in json.loads(RECORD.read_bytes()).items()
    }


def workloads(notebook: str) -> dict[str, str]:
    """Return the shipped source of each `%%workload` cell of a bundled notebook, by name.

    The result is empty for a user's own notebook.
    """
    shipped = notebooks().get(notebook)
    return dict(shipped.workloads) if shipped else {}


def is_a_workload(source: str) -> bool:
    """Say whether `source` is an unedited bundled `%%workload` cell, or a module in `parts`."""
    text = re.sub(r"\A# %%workload .*", "", source).strip()
    shipped = [workload for book in notebooks().values() for workload in book.workloads.values()]
    return text in map(str.strip, [*shipped, *parts.sources().values()])
