"""A loader gives its batches in a pinned order, through its real workers, and can skip ahead."""

import collections
import contextlib
import functools
import itertools
import re
import sys
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional

from ....records.passes import Samples
from ....records.rehearsal import OURS, WORKERS, LoaderUse
from ....worker import hooks, patching, stacks
from ....worker.batches import length, tensors
from ....worker.passes.samples import digest, seed_generators
from ....worker.process import identity
from ....worker.process.job import Job
from . import randomness, state
from .ledger import Ledger
from .loops import FED, Loop, Loops

MOST_LISTED = 1500000  # samples. A longer sampler is never run out, so it has no last batch here
MOST_DIGESTED = 20000  # samples of a stream
WATCHED_FETCHES = 3
_INSPECTED = ("sampler", "batch_sampler", "batch_size")


class Seeded(NamedTuple):
    """What a worker is sent, so that a fetch draws the same numbers in any process."""

    indices: Any
    seed: int


class Use:
    """All that is known of one dataset's loading. It outlasts a pass over it."""

    def __init__(self, loader: Any, made_at: Any) -> None:
        from torch.utils.data import IterableDataset, RandomSampler

        self.dataset, self.is_a_stream = loader.dataset, isinstance(loader.dataset, IterableDataset)
        samplers = (loader.sampler, getattr(loader.sampler, "sampler", None))
        shuffles = any(
            isinstance(s, RandomSampler) or getattr(s, "shuffle", False) is True for s in samplers
        )
        self.facts = LoaderUse(made_at, shuffles, 0, None, None, "", "", [], None)
        self.position = self.began_at = self.passes = self.fetches = self.steps_at_opening = 0
        self.batches: Optional[int] = None  # in an epoch, unless it is a stream
        self.order: List[Any] = []
        self.rest: Iterator[Any] = iter(())  # of an order that is too long to list
        self.latest: Any = None  # batch, which is given again for each one that is skipped
        self.marks: Dict[str, str] = {}  # its state, after the first fetch of its latest pass

    def move(self, batches: int) -> None:
        if self.batches:
            self.position = max(self.position, min(self.position + batches, self.batches - 1))


class Loaders:
    def __init__(self, job: Job, ledger: Ledger, loops: Loops, asked: Any) -> None:
        self.ledger, self.loops, self.asked, self._overrides = ledger, loops, asked, job.overrides
        self.uses: Dict[int, Use] = {}
        self.digests: List[str] = []  # of the batches since the last step
        self.shuffles = 0  # since the last step
        self.starting: Optional[Pass] = None
        # Where no loop of the user's can be cut, this is asked before each fetch. It may move the
        # loader on, or end it.
        self.shorten: Callable[[Pass], None] = lambda _: None
        self._inspected: Dict[int, Any] = {}
        job.overrides.stand_in = functools.partial(Pass, self)
        patching.wrap(hooks.INDEX_DRAWN, self._drawing)
        patching.wrap(hooks.LOADER_READ, self._reading)
        seed_fetches()

    def use_of(self, loader: Any) -> Use:
        if id(loader.dataset) not in self.uses:
            self.uses[id(loader.dataset)] = Use(loader, self._overrides.origin(loader).made_at)
        return self.uses[id(loader.dataset)]

    def facts(self) -> List[LoaderUse]:
        return [u.facts._replace(inspected_at=self._inspected.get(k)) for k, u in self.uses.items()]

    def _drawing(self, draw: Any, iterator: Any) -> Any:
        # Workers are sent their first indices while the iterator is being made.
        if self.starting is not None:
            iterator.slowbook_pass = self.starting.order
        order = vars(iterator).get("slowbook_pass")
        return order.next_index(lambda: draw(iterator)) if order else draw(iterator)

    def _reading(self, read: Any, loader: Any, name: str) -> Any:
        if name in _INSPECTED and stacks.is_users(sys._getframe(2).f_code):
            self._inspected.setdefault(id(vars(loader).get("dataset")), stacks.caller())
        return read(loader, name)


class Order:
    """The indices of one pass. Workers are sent some ahead, which a skip then makes useless."""

    def __init__(self, use: Use) -> None:
        self._use, self._next = use, use.position
        self.sent: Any = collections.deque()  # their positions

    def next_index(self, draw: Callable[[], Any]) -> Seeded:
        use = self._use
        position = self._next if use.is_a_stream else max(self._next, use.position)
        if use.is_a_stream:
            indices = draw()
        else:
            indices = use.order[position] if position < len(use.order) else next(use.rest)
        self._next = position + 1
        self.sent.append(position)
        return Seeded(indices, (1000003 * use.began_at + position) % 2**32)


class Pass:
    """Stands in for a loader's iterator."""

    def __init__(self, loaders: Loaders, loader: Any, iterate: Callable[[Any], Any]) -> None:
        self._loaders, self._ledger, self._iterate = loaders, loaders.ledger, iterate
        self.loader, self.use = loader, loaders.use_of(loader)
        self._real: Any = None
        self.given, self._content = 0, []  # type: int, List[str]
        # Skipping on through whole epochs, as of an endless cycle, loads nothing.
        self._is_skipped = self._ledger.is_skipping and self.use.latest is not None
        self._was_run_out = self.use.position >= (self.use.batches or 0)
        self._is_resumed = self._resumes()
        self.use.position = self.use.position if self._is_resumed else 0
        self.use.steps_at_opening = self._ledger.steps_run
        if not self._is_skipped:
            self._begin()

    def __iter__(self) -> "Pass":
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __next__(self) -> Any:
        use, ledger = self.use, self._ledger
        # An epoch's last batch is loaded, as the loop may turn out to end with it.
        left = (use.batches or 0) - use.position
        if ledger.is_skipping and left > (not self._is_skipped) and identity.is_the_loop():
            use.position += 1
            self._loaders.loops.left_in_a_loader = 0 if self._is_skipped else left - 1
            return use.latest
        self._loaders.shorten(self)
        if self._real is None:
            if use.batches and use.position >= use.batches:
                raise StopIteration
            self._begin()
        try:
            use.latest = self._fetch()
        except StopIteration:
            self._note_content(is_complete=True)
            raise
        use.position, self.given = use.position + 1, self.given + 1
        with ledger.ours():
            self._note(use.latest)
        return use.latest

    def _resumes(self) -> bool:
        """A new shuffle for every batch trains as one shuffle for each epoch does."""
        use = self.use
        gave_one_step = self._ledger.steps_run == use.steps_at_opening + 1 and not self._was_run_out
        return self._loaders.asked.is_still and gave_one_step and use.facts.shuffles

    def _begin(self) -> None:
        use, loaders, own = self.use, self._loaders, vars(self.loader)
        if not self._is_resumed:
            with self._ledger.ours():
                self._pin_order()
        if not isinstance(own["worker_init_fn"], Starting):
            own["worker_init_fn"] = Starting(own["worker_init_fn"])
        if "in_order" in own:
            own["in_order"] = True
        if use.is_a_stream and loaders.asked.is_still:  # shards take turns, in another order
            own.update(num_workers=0, persistent_workers=False, timeout=0)
        self.order, loaders.starting = Order(use), self
        self._before = self._marks() if not use.passes else {}
        use.passes += 1
        try:
            with self._randomness_apart():
                self._real = self._iterate(self.loader)
        finally:
            loaders.starting = None
        vars(self._real)["slowbook_pass"] = self.order

    def _pin_order(self) -> None:
        use, loader = self.use, self.loader
        use.began_at = self._ledger.number
        self._loaders.shuffles += use.facts.shuffles and not self._loaders.asked.is_still
        if use.is_a_stream:
            return
        # Each epoch has the same order, so that a dataset's cache is as warm as it would be.
        seed = 0 if self._was_run_out else use.began_at
        with self._randomness_apart(seed):
            seed_generators(loader, seed)
            use.batches, use.rest = length(loader), iter(loader._index_sampler)  # noqa: SLF001
            first = list(itertools.islice(use.rest, 1))
            size = length(first[0]) or 1 if first else 1
            is_listed = use.batches is not None and use.batches * size <= MOST_LISTED
            use.order = first + list(
                itertools.islice(use.rest, MOST_LISTED // size if is_listed else 1000)
            )
        if is_listed:
            use.batches = len(use.order)
        if is_listed and use.facts.samples is None:
            with contextlib.suppress(TypeError):  # an index can be anything
                drawn = [
                    n for each in use.order for n in (each if isinstance(each, list) else [each])
                ]
                use.facts = use.facts._replace(samples=[len(drawn), len(set(drawn))])

    def _randomness_apart(self, seed: int = 0) -> Any:
        # Another thread's seeds would land in the middle of a step.
        is_safe = identity.is_the_loop() or not self._ledger.steps_run
        return randomness.apart(seed) if is_safe else contextlib.ExitStack()

    def _fetch(self) -> Any:
        use = self.use
        if use.batches and use.position >= use.batches:
            return self._run_out()
        is_watched = not self.loader.num_workers and 0 < use.fetches < WATCHED_FETCHES
        before = self._marks() if is_watched else {}
        while True:
            is_stale = self.order.sent and not use.is_a_stream and self.order.sent[0] < use.position
            kind = OURS if is_stale else WORKERS if self.loader.num_workers else ""
            with (
                self._randomness_apart(),
                self._ledger.spent_on(kind) if kind else contextlib.ExitStack(),
            ):
                batch = next(self._real)
            if self.order.sent:
                self.order.sent.popleft()
            if not is_stale:
                break
        use.fetches += 1
        if is_watched:
            self._note_fetch(state.changes(before, self._marks()))
        return batch

    def _run_out(self) -> None:
        if len(self.use.order) >= (self.use.batches or 0):
            collections.deque(self._real, 0)  # which ends its workers
        raise StopIteration

    def _marks(self) -> Dict[str, str]:
        with self._ledger.ours():
            return state.fingerprint(self.loader)

    def _note_fetch(self, changed: Dict[str, str]) -> None:
        for path, mark in changed.items():
            said = "a fetch changes {}, of which each worker would have its own copy"
            if mark.startswith(state.FILE):
                said = "a fetch moves within the open file {}, whose offset all workers would share"
                if not self._before.get(path, "").startswith(state.FILE):
                    continue  # the first fetch opened it, as each worker would for itself
            elif mark.startswith(state.GENERATOR):
                said = "a fetch draws from {}, and every worker's copy would draw the same numbers"
            self.use.facts = self.use.facts._replace(fetch_changes=said.format(path))
            return

    def _note(self, batch: Any) -> None:
        use, ledger = self.use, self._ledger
        if use.is_a_stream and use.passes == 1 and len(self._content) < MOST_DIGESTED:
            self._content += _rows(batch)
            self._note_content(is_complete=False)
        if self.given == 1 and (self._was_run_out or use.passes < WATCHED_FETCHES):
            before, use.marks = use.marks, state.fingerprint(self.loader)
            changed = state.changes(before, use.marks).items()
            changed_by_the_job = [
                p for p, m in changed if not m.startswith((state.FILE, state.GENERATOR))
            ]
            names = {re.split(r"\W+", path.rstrip("]'"))[-1] for path in use.marks}
            use.facts = use.facts._replace(
                changed_between_epochs=use.facts.changed_between_epochs
                or "".join(changed_by_the_job[:1]),
                reads=sorted(name for name in names if name.isidentifier())[:500],
                batch_bytes=sum(getattr(each, "nbytes", 0) for each in tensors(batch)),
            )
        if identity.is_the_loop() and not ledger.is_skipping:
            self._loaders.digests.append(digest(batch))
            ledger.tally[FED] += 1
            # A loader that a loop does not iterate, but asks with next(), keeps up with that loop.
            callers = (each.f_code for each in stacks.frames(sys._getframe()))
            if Loop.items.__code__ not in callers:
                ledger.tally["loader", id(use)] += 1
                ledger.movers["loader", id(use)] = use.move

    def _note_content(self, is_complete: bool) -> None:
        if self._content:
            is_complete &= len(self._content) < MOST_DIGESTED
            self.use.facts = self.use.facts._replace(stream=Samples([], self._content, is_complete))


class Starting(NamedTuple):
    """Stands in for `worker_init_fn`, since a spawned worker has none of our hooks."""

    own: Any

    def __call__(self, worker: int) -> None:
        seed_fetches()
        if self.own:
            self.own(worker)
        randomness.seed_the_host(0)  # for a stream that shuffles as it opens


def seed_fetches() -> None:
    patching.wrap(hooks.FETCHED, _fetching)


def _fetching(fetch: Any, fetcher: Any, indices: Any) -> Any:
    if isinstance(indices, Seeded):
        if identity.is_the_loop() or sys.modules["torch"].utils.data.get_worker_info():
            randomness.seed_the_host(indices.seed)
        indices = indices.indices
    return fetch(fetcher, indices)


def _rows(batch: Any) -> List[str]:
    """Shards make other batches of the same samples."""
    fields = [each for each in tensors(batch) if len(each.shape)]
    if not fields or len({len(each) for each in fields}) > 1:
        return [digest(batch)]
    return list(map(digest, zip(*fields)))
