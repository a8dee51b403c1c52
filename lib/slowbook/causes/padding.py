"""Much of each batch is filler, which the model computes on like the rest."""

from __future__ import annotations

import ast
import contextlib
import re
import statistics
import sys
from typing import Any, Iterator, NamedTuple

from ..diagnose.cause import Candidate, Cause, Found
from ..diagnose.job import statements
from ..diagnose.job.lab import Lab
from ..diagnose.job.replay import converted
from ..diagnose.observation import Observation
from ..records.location import Location
from ..worker import patching, stacks
from ..worker.batches import tensors
from ..worker.overrides import changed_copy
from ..worker.recorder import Routine

# A batch that is padded only to its longest row has about a third of filler, which is usual.
LEAST_FILLER, LEAST_TRIMMABLE = 0.55, 0.3
MOST_INPUTS = 24


class Filler(NamedTuple):
    width: float
    mean_length: float
    longest: float  # in a batch, on average
    padded_at: Location | None = None
    axis: int = 1
    is_on_the_left: bool = False
    part: float = 1.0  # of the inputs of that shape, which are padded at all


class Trimmed(NamedTuple):
    """The job's real batches, cut to their longest row. Nothing but filler is ever cut."""

    @contextlib.contextmanager
    def on(self, lab: Lab) -> Iterator[None]:
        earlier = lab.recorder.feed
        with patching.replaced(
            lab.recorder, "feed", lambda fetch: _trimmed(earlier(fetch) if earlier else fetch())
        ):
            yield


class Padding(Cause):
    kind = "padding"
    see_also = ("wasted_padding",)
    explains = ("small_operators",)

    def watch(self, lab: Lab) -> None:
        self._seen: list[Filler] = []
        self._inputs = 0
        self._rows: list[tuple[Any, bool]] = []
        self._tokenized_at: Location | None = None
        lab.dataflow.on_model_input.append(self._on_input)
        tokenizer = "transformers.tokenization_utils_base:PreTrainedTokenizerBase"
        patching.wrap(f"{tokenizer}.__call__", self._tokenizing)

    def look(self, lab: Lab) -> Routine:
        if not self._inputs:  # a compiled model's input cannot be followed, but its batch can
            lab.recorder.on_fetch.append(lambda _, batch: self._on_input(batch))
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

    def weigh(self, seen: Observation, evidence: Filler | None) -> Found | None:
        if not evidence:
            return None
        width, mean_length, longest, where = evidence[:4]
        remedy = "pad each batch only to its own longest row"
        if 1 - longest / width < LEAST_TRIMMABLE:
            remedy = "put rows of like length in one batch, or pack several into one row"
        return Found(
            self.kind,
            (1 - mean_length / width) * evidence.part * seen.account.share("forward", "backward"),
            where or seen.made_at,
            "computing on padding",
            f"Rows are {mean_length:.0f} long on average, and a batch's longest is {longest:.0f}, "
            f"but they are padded to {width:.0f}. The share takes the model's time to grow in "
            "step with that width.",
            remedy,
            pattern="nn.utils.rnn.pad_sequence(rows, batch_first=True), as each batch is made",
        )

    def fixes(
        self, seen: Observation, evidence: Filler | None, found: Found | None
    ) -> list[Candidate]:
        if not (found and evidence and seen.loader):
            return []
        trimmable = 1 - evidence.longest / evidence.width
        predicted = 1 - trimmable * evidence.part * seen.account.share("forward", "backward")
        change = "trimming the filler from real batches"
        trimming = Candidate(change, predicted, "", switch=Trimmed(), is_for_author=True)
        return [trimming] if trimmable >= LEAST_TRIMMABLE else []

    def _tokenizing(self, tokenize: Any, *arguments: Any, **options: Any) -> Any:
        if options.get("padding") and self._tokenized_at is None:
            self._tokenized_at = stacks.caller()
        return tokenize(*arguments, **options)

    def _on_input(self, given: Any) -> None:
        self._inputs += 1
        if self._inputs <= MOST_INPUTS:
            self._seen += filter(None, [_first_filler(given)])
            self._rows += _rows_of_data(given)


def _first_filler(given: Any) -> Filler | None:
    """Of the first tensor with rows of several lengths. Labels are often masked too."""
    shaped = [t for t in tensors(given) if hasattr(t, "grad_fn") and 2 <= t.dim() <= 4]
    found = (_filler(tensor, axis) for tensor in shaped[:2] for axis in _axes(tensor))
    return next(filter(None, found), None)


def _trimmed(batch: Any) -> Any:
    if not (filler := _first_filler(batch)):
        return batch

    is_cut = True

    def cut(tensor: Any) -> Any:
        nonlocal is_cut
        axis = min(filler.axis, tensor.dim() - 1)
        if tensor.dim() < 2 or tensor.shape[axis] != filler.width:
            return tensor
        kept, dropped = int(filler.longest), int(filler.width - filler.longest)
        starts = (dropped, 0) if filler.is_on_the_left else (0, kept)
        # One that is all of one value, as a mask may be, goes with the tensor before it.
        if not _is_all_one(tensor):
            is_cut = _is_all_one(tensor.narrow(axis, starts[1], dropped))
        return tensor.narrow(axis, starts[0], kept).contiguous() if is_cut else tensor

    return converted(batch, cut)


def _is_all_one(tensor: Any) -> bool:
    return not tensor.numel() or bool((tensor == tensor.flatten()[0]).all())


def _rows_of_data(given: Any) -> Iterator[tuple[Any, bool]]:
    """Yield each input's kind, and whether it is padded. Masks and positions are left out."""
    for tensor in tensors(given):
        if hasattr(tensor, "grad_fn") and 2 <= tensor.dim() <= 4 and not tensor.is_sparse:
            is_mask = bool(((tensor == 0) | (tensor == 1)).all())
            if not (is_mask or bool((tensor == tensor[:1]).all())):
                is_padded = any(_filler(tensor, axes) for axes in _axes(tensor))
                yield (tensor.shape, tensor.dtype), is_padded


def _matters(filler: Filler) -> bool:
    trimmable = 1 - filler.longest / filler.width
    return 1 - filler.mean_length / filler.width >= LEAST_FILLER or trimmable >= LEAST_TRIMMABLE


def _axes(tensor: Any) -> list[tuple[int, int]]:
    """Return the ways in which a batch may be laid out: its axis of rows, and of positions."""
    is_a_table = tensor.dim() == 2 and tensor.is_floating_point()  # whose columns are features
    return list(dict.fromkeys([(0, 1), (0, tensor.dim() - 1), *[(1, 0)] * (not is_a_table)]))


def _filler(tensor: Any, axes: tuple[int, int]) -> Filler | None:
    if tensor.is_sparse or tensor.shape[axes[0]] < 2 or tensor.shape[axes[1]] < 8:
        return None
    rows = tensor.detach().movedim(axes, (0, 1))
    rows = rows.reshape(*rows.shape[:2], -1)
    for ordered in (rows, rows.flip(1)):  # padded on the right, or on the left
        is_filler = (ordered == ordered[:, -1, 0].cpu().double().mode().values.item()).all(dim=2)
        lengths = rows.shape[1] - is_filler.flip(1).int().cumprod(dim=1).sum(dim=1)
        content = int(lengths.sum())
        within = content - int((~is_filler).sum())
        # A blank border is the same in every row, and a sparse row has as many gaps within it.
        most_are_padded = 2 * int((lengths < rows.shape[1]).sum()) > len(rows)
        vary = len(lengths.unique()) > 1 and int(lengths.min()) > 0
        if most_are_padded and vary and within <= 0.1 * content:
            sizes = rows.shape[1], content / len(rows), int(lengths.max())
            return Filler(*sizes, None, axes[1], ordered is not rows)
    return None


def _traced(lab: Lab, widths: list[float]) -> Routine:
    """Make a batch, and return the first of the user's lines that gives something that wide."""
    found: list[Location] = []
    held: dict[Any, tuple[int, set[int]]] = {}  # by frame: its last line, and its wide values

    def wide(value: Any) -> bool:
        if isinstance(value, (list, tuple)) and value:
            return len(value) in widths or any(map(wide, value[:2]))
        shape = getattr(value, "shape", ())
        return isinstance(shape, tuple) and any(size in widths for size in shape)

    def tracing(frame: Any, event: str, result: Any) -> Any:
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
    """Return the statement beside it that sets the width, as `width = 512` does, or else itself."""
    for each in statements.feeding([padding]):
        if isinstance(each.node, ast.Assign) and getattr(each.node.value, "value", None) in widths:
            return each
    return padding


def _may_pad(statement: statements.Statement) -> bool:
    names = [getattr(call.func, "attr", getattr(call.func, "id", "")) for call in statement.calls]
    repeats = any(
        isinstance(part, ast.BinOp) and isinstance(part.left, ast.List) for part in statement.parts
    )
    return repeats or any(
        re.search(r"pad|zeros|full|empty|ones|^cat|concat", name) for name in names
    )


def _named_in_source(lab: Lab) -> Location | None:
    """The rows were padded before training began, so only the source can say where."""
    paths = {at.path for at in lab.account.shares_by(lambda place: place.location) if at}
    everything = [each for path in sorted(paths) for each in statements.of_file(path)]
    own = [each for each in everything if _may_pad(each)]
    by_name = [each for each in own if "pad" in " ".join(map(ast.dump, each.parts)).lower()]
    tokenizing = list(filter(_tokenizes_with_padding, everything))  # if the rows came from a cache
    return next((each.location for each in tokenizing or by_name or own), None)


def _tokenizes_with_padding(statement: statements.Statement) -> bool:
    given = [{word.arg for word in call.keywords} for call in statement.calls]
    return any("padding" in names and names & {"max_length", "truncation"} for names in given)
