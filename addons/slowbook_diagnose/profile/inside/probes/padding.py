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
from slowbook_diagnose.profile.inside.evidence import LEAST_TRIMMABLE, PaddingStats
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.padding_values import first_padding, rows_of_data
from slowbook_diagnose.profile.inside.probes.probe import Probe
from slowbook_diagnose.scripts.inside import hooks

# A batch that is padded only to its longest row is about a third padding, which is usual.
LEAST_PADDING = 0.55
MOST_INPUTS = 24


class PaddingProbe(Probe):
    def watch(self, live: LiveJob) -> None:
        """Start watching Hugging Face's tokenizers for padding."""
        self._seen: list[PaddingStats] = []
        self._inputs = 0
        self._rows: list[tuple[Any, bool]] = []
        self._tokenized_at: Location | None = None
        patching.wrap(hooks.TOKENIZED, self._tokenizing)

    def on_model_input(self, given: Any) -> None:
        """Measure the padding in one input of the model."""
        self._inputs += 1
        if self._inputs <= MOST_INPUTS:
            self._seen += filter(None, [first_padding(given)])
            self._rows += rows_of_data(given)

    def look(self, live: LiveJob) -> Routine:
        """Return the mean padding in the model's inputs, if large, and the line that adds it."""
        if not self._inputs:  # a compiled model's input cannot be followed, but its batch can
            live.recorder.events.after_fetch.append(lambda _, batch: self.on_model_input(batch))
            yield from live.steps(3)
        if not self._seen:
            return None
        width, mean_length, longest = map(statistics.fmean, list(zip(*self._seen))[:3])
        kinds = {kind for kind, is_padded in self._rows if is_padded}
        alike = [is_padded for kind, is_padded in self._rows if kind in kinds]
        padding = PaddingStats(width, mean_length, longest, part=statistics.fmean(alike or [1]))
        if not _matters(padding):
            return None
        line = self._tokenized_at or (
            yield from _find_padding_line(live, [seen.width for seen in self._seen])
        )
        return padding._replace(padded_at=line or _named_in_source(live))

    def _tokenizing(self, tokenize: Any, *arguments: Any, **options: Any) -> Any:
        """Tokenize, and note the first line that asks for padding."""
        if options.get("padding") and self._tokenized_at is None:
            self._tokenized_at = stacks.caller()
        return tokenize(*arguments, **options)


def _matters(padding: PaddingStats) -> bool:
    """Say whether there is enough padding to report."""
    trimmable = 1 - padding.longest / padding.width
    return 1 - padding.mean_length / padding.width >= LEAST_PADDING or trimmable >= LEAST_TRIMMABLE


def _find_padding_line(live: LiveJob, widths: list[float]) -> Routine:
    """Trace the making of a batch, and return the first line that pads to one of `widths`."""
    places: list[Location] = []
    held: dict[Any, tuple[int, set[int]]] = {}  # by frame: its last line, and its wide values

    def wide(value: Any) -> bool:
        """Say whether a value has one of the padded widths."""
        if isinstance(value, (list, tuple)) and value:
            return len(value) in widths or any(map(wide, value[:2]))
        shape = getattr(value, "shape", ())
        return isinstance(shape, tuple) and any(size in widths for size in shape)

    def tracing(frame: Any, event: str, result: Any) -> Any:
        """Check whether the last line made a value of the padded width."""
        if places or not stacks.is_users(frame.f_code) or frame.f_code.co_name.startswith("<"):
            return None
        now = {id(value) for value in [*frame.f_locals.values(), result] if wide(value)}
        line, before = held.get(frame, (0, now))
        statement = statements.at(frame.f_code.co_filename, line)
        # A line that only picks a row out did not pad it.
        if now - before and statement and _may_pad(statement):
            places.append(_choosing_the_width(statement, widths).location)
        held[frame] = frame.f_lineno, now
        return tracing

    loader, earlier = live.job.data_loader(), sys.gettrace()
    sys.settrace(tracing)
    if live.recorder.loader is None or loader is None:
        yield from live.steps(1)
    else:
        with contextlib.suppress(Exception):  # it may work only in a worker
            next(iter(changed_copy(loader, num_workers=0, pin_memory=False)))
    sys.settrace(earlier)
    return places[0] if places else None


def _choosing_the_width(padding: statements.Statement, widths: list[float]) -> statements.Statement:
    """Return the statement that sets the padded width, such as `width = 512`, or else `padding`."""
    for statement in statements.feeding([padding]):
        if (
            isinstance(statement.node, ast.Assign)
            and getattr(statement.node.value, "value", None) in widths
        ):
            return statement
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


def _named_in_source(live: LiveJob) -> Location | None:
    """Find the padding line from the source alone, for rows that were padded before training."""
    paths = {line.rpartition(":")[0] for line in live.timeline.sources}
    everything = [statement for path in sorted(paths) for statement in statements.of_file(path)]
    may_pad = [statement for statement in everything if _may_pad(statement)]
    by_name = [
        statement
        for statement in may_pad
        if "pad" in " ".join(map(ast.dump, statement.parts)).lower()
    ]
    tokenizing = list(filter(_tokenizes_with_padding, everything))  # if the rows came from a cache
    return next((statement.location for statement in tokenizing or by_name or may_pad), None)


def _tokenizes_with_padding(statement: statements.Statement) -> bool:
    """Say whether a statement looks like a tokenizer call that pads."""
    given = [{word.arg for word in call.keywords} for call in statement.calls]
    return any("padding" in names and names & {"max_length", "truncation"} for names in given)
