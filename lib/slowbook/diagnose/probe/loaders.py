"""The job's DataLoader: its settings, and what is done to it."""

from __future__ import annotations

from typing import Any

from ...worker.batches import PLAIN_TYPES, length, tensors
from ...worker.overrides import Overrides
from ...worker.recorder import Pass, Recorder
from ..recording import HeldOut, Loader

MOST_LOADERS = 20


class BatchWatch:
    """Notes the batches' shapes, and whether the job changes its dataset between epochs."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._state_at_end = recorder, None
        self.shapes: set[Any] = set()
        self.dataset_is_changed = False
        self._waits: dict[int, list[Any]] = {}  # of other loaders: each, all its wait, its starts'
        self._waited = 0.0  # in the pass that was last fetched from
        recorder.on_fetch.append(self._fetched)

    def held_out(self, overrides: Overrides) -> HeldOut | None:
        others = [each for each in self._waits.values() if each[0] is not self._recorder.loader]
        others = [each for each in others if hasattr(each[0], "num_workers") and each[1]]
        if not others:
            return None
        loader, waited, starting = max(others, key=lambda each: each[1])
        return HeldOut(describe(loader, overrides), min(1.0, starting / waited))

    def _fetched(self, source: Pass, batch: Any) -> None:
        if source.loader is not self._recorder.loader:
            if not source.training and len(self._waits) < MOST_LOADERS:
                self._note_wait(source, is_start=batch is None or source.count == 1)
            return
        if batch is not None:
            self.shapes.add(tuple(tuple(tensor.shape) for tensor in tensors(batch)))
        if source.ended or source.count == length(source.loader):
            self._state_at_end = _plain_state(source.loader)
        elif not source.count and self._state_at_end is not None:
            self.dataset_is_changed |= self._state_at_end != _plain_state(source.loader)

    def _note_wait(self, source: Pass, is_start: bool) -> None:
        waits = self._waits.setdefault(id(source.loader), [source.loader, 0.0, 0.0])
        seconds = max(0.0, source.waited - (self._waited if source.count else 0.0))
        self._waited, waits[1:] = source.waited, [waits[1] + seconds, waits[2] + seconds * is_start]


def describe(loader: Any, overrides: Overrides) -> Loader:
    from torch.utils.data import BatchSampler, IterableDataset, RandomSampler

    return Loader(
        loader.num_workers,
        loader.persistent_workers,
        loader.prefetch_factor or 2,
        loader.pin_memory,
        isinstance(loader.dataset, IterableDataset),
        *overrides.origin(loader),
        length(loader),
        isinstance(loader.sampler, RandomSampler),
        loader.batch_sampler.batch_size if type(loader.batch_sampler) is BatchSampler else None,
        getattr(loader, "in_order", None),
    )


def _plain_state(loader: Any) -> Any:
    """What a job may set on its dataset between epochs, and a persistent worker would miss."""
    dataset = getattr(loader, "dataset", None)
    states: list[Any] = []
    while hasattr(dataset, "__dict__") and len(states) < 5:  # through Subset and the like
        states.append({n: v if type(v) in PLAIN_TYPES else id(v) for n, v in vars(dataset).items()})
        dataset = vars(dataset).get("dataset")
    return states
