"""Save the data for a report's source view, call tree and chart of the whole run."""

import difflib
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from slowbook import redaction
from slowbook.errors import BadInput
from slowbook.measure.targets import read_source
from slowbook.records.findings import Named
from slowbook.records.location import CELL, KERNEL, Location
from slowbook.store import EXPLORER
from slowbook_diagnose.diagnosis.reporting.outcome import Benchmarked
from slowbook_diagnose.diagnosis.reporting.profiling_run import ProfilingRun
from slowbook_diagnose.fixes.trying.fixing import Fixer
from slowbook_diagnose.profile.inside.timeline import Frame
from slowbook_diagnose.profile.rows import reported_phase
from slowbook_diagnose.scripts import cells
from slowbook_diagnose.traces import call_tree
from slowbook_diagnose.training import whole_run

WHOLE_FILE_LINES = 120  # of a longer one, only the lines around those that matter are shown
AROUND, LEAST_SHARE, MOST_FILES, DEEPEST = 3, 0.005, 8, 100


def save(fixing: Fixer, profiled: ProfilingRun, tried: list[Benchmarked]) -> None:
    """Write explorer.json: the data for the report's source view, call tree and whole-run chart."""
    measured, texts = profiled.measured, SourceTexts(fixing)
    timeline, outline = measured.recording.timeline, measured.recording.outline
    calls = [texts.call(frame) for frame in timeline.frames]
    runs = next(filter(None, (outcome.whole_runs for outcome in tried)), [measured.whole_run or {}])
    content = {
        "sources": _sources(profiled, _to_change(fixing, profiled, tried), texts),
        "tree": call_tree.tree(([calls[n] for n in s[:DEEPEST]], p) for s, p in timeline.stacks),
        "runs": [
            {"name": name, "parts": [[k, whole_run.NAMES[k], s] for k, s in parts.items() if s]}
            for name, parts in zip(("As it is", "With the patch"), runs, strict=False)
            if parts and outline and not outline.is_endless
        ],
    }
    fixing.context.bench.run.write(EXPLORER, content)


class SourceTexts:
    """Reads the user's files and cells, and removes secrets before any line is shortened."""

    def __init__(self, fixing: Fixer) -> None:
        self._folder, self._known = Path(fixing.target.folder), dict[str, list[str]]()

    def lines(self, path: str) -> list[str]:
        """Return the source lines of a file or notebook cell, with secrets removed."""
        if path not in self._known:
            (name, _, cell), text = path.partition(CELL), ""
            with suppress(OSError, BadInput, IndexError):  # the job may have written it itself
                file = str(self._folder / name)
                text = cells.read(file).cells[int(cell) - 1].source if cell else read_source(file)
            redaction.learn_from_source(text)
            self._known[path] = redaction.redactor()(text).split("\n")
        return self._known[path]

    def title(self, path: str) -> str:
        """Return the heading for a file or cell."""
        name, _, cell = path.partition(CELL)
        if Path(name).name == KERNEL:
            return f"Cell [{cell}]"
        inside = os.path.relpath(self._folder / name, self._folder)
        return (Path(name).name if inside.startswith("..") else inside) + (
            f", cell {cell}" if cell else ""
        )

    def call(self, frame: Frame) -> call_tree.Call:
        """Return a frame's label and location, for the call tree."""
        if not frame.line:
            return frame.name, frame.file.partition("/")[0].removesuffix(".py")
        line = Location(frame.file, frame.line, frame.name)
        return self.source(line), str(line)

    def source(self, line: Location) -> str:
        """Return the source text at a location, without secrets and cut to 120 characters."""
        return "".join(self.lines(line.path)[line.line - 1 : line.line]).strip()[:120]


def _to_change(
    fixing: Fixer, profiled: ProfilingRun, tried: list[Benchmarked]
) -> set[tuple[str, int]]:
    """Return the (path, line) pairs that the patch edits, or else those where causes were found."""
    changed = set()
    for patch in (fixing.patch(outcome.chosen.fixes) for outcome in tried if outcome.is_advised):
        for path, edited in patch.sources().items():
            old = patch.source(Location(path, 0, "")).original.splitlines()
            changes = difflib.SequenceMatcher(None, old, edited.splitlines(), False).get_opcodes()
            for how, start, end, *_ in changes:
                lines = range(start + 1, max(end, start + 1) + 1)
                changed |= {(path, line) for line in lines if how != "equal"}
    return changed or {(_real(c.where.path), c.where.line) for c in profiled.found if c.where}


def _sources(
    profiled: ProfilingRun, marked: set[tuple[str, int]], texts: SourceTexts
) -> list[Named]:
    """Return the report's source view: lines of the slow or marked files, with time shares."""
    shares: dict[str, dict[int, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    by_line = profiled.measured.breakdown.shares_by(lambda p: (p.location, reported_phase(p.phase)))
    for (at, phase), share in by_line.items():
        if at and not at.in_library and share >= LEAST_SHARE:
            by_phase = shares[_real(at.path)][at.line]
            by_phase[phase] = by_phase.get(phase, 0.0) + share
    sources = []
    for path in list(dict.fromkeys([*sorted(path for path, _ in marked), *shares]))[:MOST_FILES]:
        lines, timed = texts.lines(path), shares[path]
        wanted = {*timed, *(line for file, line in marked if file == path)}
        rows = [
            {"line": n, "text": text, "shares": timed.get(n, {}), "marked": (path, n) in marked}
            for n, text in enumerate(lines, start=1)
            if len(lines) <= WHOLE_FILE_LINES or any(abs(n - place) <= AROUND for place in wanted)
        ]
        if any(lines):
            share = sum(phase_times for phases in timed.values() for phase_times in phases.values())
            sources.append({"title": texts.title(path), "share": share, "rows": rows})
    return sources


def _real(path: str) -> str:
    """Resolve the symbolic links in an absolute path. Return a relative path unchanged."""
    return os.path.realpath(path) if os.path.isabs(path) else path
