"""Measure the padding in the model's input, and find the line that adds it."""

import ast
import contextlib
import re
import statistics
import sys
from typing import Any

from slowbook.records.location import Location
from slowbook.worker import patching, stacks
from slowbook.worker.overrides import changed_copy
from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside import statements
from slowbook_diagnose.profile.inside.evidence import LEAST_TRIMMABLE, Filler
from slowbook_diagnose.profile.inside.filler import first_filler, rows_of_data
from slowbook_diagnose.profile.inside.lab import Lab
from slowbook_diagnose.profile.inside.probes.probe import Probe
from slowbook_diagnose.scripts.inside import hooks

# A batch that is padded only to its longest row is about a third padding, which is usual.
LEAST_FILLER = 0.55
MOST_INPUTS = 24


class Padding(Probe):
    def watch(self, lab: Lab) -> None:
        """Start watching Hugging Face's tokenizers for padding."""
        self._seen: list[Filler] = []
        self._inputs = 0
        self._rows: list[tuple[Any, bool]] = []
        self._tokenized_at: Location | None = None
        patching.wrap(hooks.TOKENIZED, self._tokenizing)

    def on_model_input(self, given: Any) -> None:
        """Measure the padding in one input."""
        self._inputs += 1
        if self._inputs <= MOST_INPUTS:
            self._seen += filter(None, [first_filler(given)])
            self._rows += rows_of_data(given)

    def look(self, lab: Lab) -> Routine:
        """Return the mean padding and the line that adds it, if there is much."""
        if not self._inputs:  # a compiled model's input cannot be followed, but its batch can
            lab.recorder.events.after_fetch.append(lambda _, batch: self.on_model_input(batch))
            yield from lab.steps(3)
        if not self._seen:
            return None
        width, mean_length, longest = map(statistics.fmean, list(zip(*self._seen))[:3])
        kinds = {kind for kind, is_padded in self._rows if is_padded}
        alike = [is_padded for kind, is_padded in self._rows if kind in kinds]
        filler = Filler(width, mean_length, longest, part=statistics.fmean(alike or [1]))
        if not _matters(filler):
            return None
        line = self._tokenized_at or (yield from _traced(lab, [each.width for each in self._seen]))
        return filler._replace(padded_at=line or _named_in_source(lab))

    def _tokenizing(self, tokenize: Any, *arguments: Any, **options: Any) -> Any:
        """Tokenize, and note the first line that asks for padding."""
        if options.get("padding") and self._tokenized_at is None:
            self._tokenized_at = stacks.caller()
        return tokenize(*arguments, **options)


def _matters(filler: Filler) -> bool:
    """Say whether there is enough padding to report."""
    trimmable = 1 - filler.longest / filler.width
    return 1 - filler.mean_length / filler.width >= LEAST_FILLER or trimmable >= LEAST_TRIMMABLE


def _traced(lab: Lab, widths: list[float]) -> Routine:
    """Trace the making of a batch, and return the first line that makes something this wide."""
    found: list[Location] = []
    held: dict[Any, tuple[int, set[int]]] = {}  # by frame: its last line, and its wide values

    def wide(value: Any) -> bool:
        """Say whether a value has one of the padded widths."""
        if isinstance(value, (list, tuple)) and value:
            return len(value) in widths or any(map(wide, value[:2]))
        shape = getattr(value, "shape", ())
        return isinstance(shape, tuple) and any(size in widths for size in shape)

    def tracing(frame: Any, event: str, result: Any) -> Any:
        """Check whether the last line made a value of the padded width."""
        if found or not stacks.is_users(frame.f_code) or frame.f_code.co_name.startswith("<"):
            return None
        now = {id(value) for value in [*frame.f_locals.values(), result] if wide(value)}
        line, before = held.get(frame, (0, now))
        statement = statements.at(frame.f_code.co_filename, line)
        # A line that only picks a row out did not pad it.
        if now - before and statement and _may_pad(statement):
            found.append(_choosing_the_width(statement, widths).location)
        held[frame] = frame.f_lineno, now
        return tracing

    loader, earlier = lab.job.data_loader(), sys.gettrace()
    sys.settrace(tracing)
    if lab.recorder.loader is None or loader is None:
        yield from lab.steps(1)
    else:
        with contextlib.suppress(Exception):  # it may work only in a worker
            next(iter(changed_copy(loader, num_workers=0, pin_memory=False)))
    sys.settrace(earlier)
    return found[0] if found else None


def _choosing_the_width(padding: statements.Statement, widths: list[float]) -> statements.Statement:
    """Return the statement that sets the padded width, such as `width = 512`, or this one."""
    for each in statements.feeding([padding]):
        if isinstance(each.node, ast.Assign) and getattr(each.node.value, "value", None) in widths:
            return each
    return padding


def _may_pad(statement: statements.Statement) -> bool:
    """Say whether a statement looks as if it pads, by the functions that it calls."""
    names = [getattr(call.func, "attr", getattr(call.func, "id", "")) for call in statement.calls]
    repeats = any(
        isinstance(part, ast.BinOp) and isinstance(part.left, ast.List) for part in statement.parts
    )
    return repeats or any(
        re.search(r"pad|zeros|full|empty|ones|^cat|concat", name) for name in names
    )


def _named_in_source(lab: Lab) -> Location | None:
    """Find the padding line from the source alone, for rows that were padded before training."""
    paths = {line.rpartition(":")[0] for line in lab.timeline.sources}
    everything = [each for path in sorted(paths) for each in statements.of_file(path)]
    own = [each for each in everything if _may_pad(each)]
    by_name = [each for each in own if "pad" in " ".join(map(ast.dump, each.parts)).lower()]
    tokenizing = list(filter(_tokenizes_with_padding, everything))  # if the rows came from a cache
    return next((each.location for each in tokenizing or by_name or own), None)


def _tokenizes_with_padding(statement: statements.Statement) -> bool:
    """Say whether a statement looks like a tokenizer call that pads."""
    given = [{word.arg for word in call.keywords} for call in statement.calls]
    return any("padding" in names and names & {"max_length", "truncation"} for names in given)
