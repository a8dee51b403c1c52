"""The job's DataLoader: its settings, and what is done to it."""

from __future__ import annotations

from typing import Any

from ...worker.batches import PLAIN_TYPES, length, tensors
from ...worker.overrides import Overrides
from ...worker.recorder import Pass, Recorder
from ..recording import Loader


class BatchWatch:
    """Notes the batches' shapes, and whether the job changes its dataset between epochs."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._state_at_end = recorder, None
        self.shapes: set[Any] = set()
        self.dataset_is_changed = False
        recorder.on_fetch.append(self._fetched)

    def _fetched(self, source: Pass, batch: Any) -> None:
        if source.loader is not self._recorder.loader:
            return
        if batch is not None:
            self.shapes.add(tuple(tuple(tensor.shape) for tensor in tensors(batch)))
        if source.ended or source.count == length(source.loader):
            self._state_at_end = _plain_state(source.loader)
        elif not source.count and self._state_at_end is not None:
            self.dataset_is_changed |= self._state_at_end != _plain_state(source.loader)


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
