"""The bundled notebooks as they were shipped. scripts/write_stock.py makes the record.

In a clone those notebooks are the very files that users edit, so they cannot vouch for themselves.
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
    reported: Reported | None  # what it gives run.predict, named as in a finding
    workloads: dict[str, str]


@cache
def notebooks() -> dict[str, BundledNotebook]:
    """Return the notebooks by name, in the workbook's order."""
    return {
        name: BundledNotebook(**fields) for name, fields in json.loads(RECORD.read_bytes()).items()
    }


def workloads(notebook: str) -> dict[str, str]:
    """Return the source of each `%%workload` cell by name; nothing for a user's own notebook."""
    shipped = notebooks().get(notebook)
    return dict(shipped.workloads) if shipped else {}


def is_a_workload(source: str) -> bool:
    """Say whether this text is one of the bundled `%%workload` cells or parts, unedited."""
    text = re.sub(r"\A# %%workload .*", "", source).strip()
    shipped = [workload for book in notebooks().values() for workload in book.workloads.values()]
    return text in map(str.strip, [*shipped, *parts.sources().values()])
