"""The rows that a diagnosis adds to a finding. docs/reference.md says what each field means."""

from typing import NotRequired, TypedDict

from slowbook.records.findings import Named


class PhaseRow(TypedDict):
    phase: str
    share: float


class LineRow(PhaseRow):
    file: str
    line: int
    cell: int | None  # of a notebook, from 1; the line is then counted within it
    function: str
    source: str
    within: str  # the library's module, transform or callback that takes most of the line's time
    parts: NotRequired[list[Named]]  # each `within` with its `share`, where there are several


class SlowLine(TypedDict):
    """A slow source line that a diagnosis shows, with what was observed there."""

    where: str
    heading: str  # a sentence with the line's location and its time
    line: int
    source: str
    facts: list[str]


class TriedFixRow(TypedDict):
    change: str
    time_ratio: float | None  # of a step, in the quick test. None if it was not measured
    low: float | None
    high: float | None
    outcome: str
