"""Record the job's DataLoaders: their settings, their batches' shapes and the wait for them."""

from typing import Any

from slowbook.worker.batches import length, tensors
from slowbook.worker.overrides import Overrides
from slowbook.worker.recorder import LoaderPass, Recorder
from slowbook_diagnose.profile.inside.recording import HeldOut, Loader

MOST_LOADERS = 20


class BatchWatch:
    """Notes the shapes of the training batches, and the wait for other loaders."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.shapes: set[Any] = set()
        # For each other loader: the loader, its total wait and its start-up wait.
        self._waits: dict[int, list[Any]] = {}
        self._waited = 0.0  # in the pass that was last fetched from
        recorder.events.after_fetch.append(self._fetched)

    def held_out(self, overrides: Overrides) -> HeldOut | None:
        """Describe the loader, other than the training one, that the job waits for most."""
        others = [wait for wait in self._waits.values() if wait[0] is not self._recorder.loader]
        others = [other for other in others if hasattr(other[0], "num_workers") and other[1]]
        if not others:
            return None
        loader, waited, starting = max(others, key=lambda other: other[1])
        return HeldOut(describe(loader, overrides), min(1.0, starting / waited))

    def _fetched(self, source: LoaderPass, batch: Any) -> None:
        """Note a training batch's shapes, or the wait for another loader."""
        if source.loader is not self._recorder.loader:
            has_room = id(source.loader) in self._waits or len(self._waits) < MOST_LOADERS
            if not source.training and has_room:
                self._note_wait(source, is_start=batch is None or source.count == 1)
            return
        if batch is not None:
            self.shapes.add(tuple(tuple(tensor.shape) for tensor in tensors(batch)))

    def _note_wait(self, source: LoaderPass, is_start: bool) -> None:
        """Add one fetch's time to a loader's total wait, and to its start-up wait if `is_start`."""
        waits = self._waits.setdefault(id(source.loader), [source.loader, 0.0, 0.0])
        seconds = max(0.0, source.waited - (self._waited if source.count else 0.0))
        self._waited = source.waited
        waits[1] += seconds
        if is_start:
            waits[2] += seconds


def describe(loader: Any, overrides: Overrides) -> Loader:
    """Return a DataLoader's settings, and where it was made."""
    from torch.utils.data import BatchSampler, IterableDataset

    return Loader(
        loader.num_workers,
        loader.persistent_workers,
        loader.prefetch_factor or 2,
        loader.pin_memory,
        isinstance(loader.dataset, IterableDataset),
        *overrides.origin(loader),
        length(loader),
        loader.batch_sampler.batch_size if type(loader.batch_sampler) is BatchSampler else None,
        getattr(loader, "in_order", None),
    )
