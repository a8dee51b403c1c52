"""Watch what changes a dataset, to tell whether adding workers or caching samples is safe."""

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from slowbook.worker import patching, stacks
from slowbook.worker.process.job import Job
from slowbook_diagnose.scripts.inside import hooks
from slowbook_diagnose.training.inside import state
from slowbook_diagnose.training.inside.records import LoaderUse

WATCHED_FETCHES = 3  # the first is ignored: it may open a file, as each worker would for itself
_INSPECTED = ("sampler", "batch_sampler", "batch_size")
_EFFECTS = {
    state.FILE: "a fetch moves within the open file {}",
    state.GENERATOR: "a fetch draws from {}",
    "": "a fetch changes {}",
}


class WatchedDataset:
    """Tracks changes to one dataset's state, made by fetching batches or by the job's own code."""

    def __init__(self, loader: Any, made_at: Any) -> None:
        from torch.utils.data import RandomSampler

        samplers = (loader.sampler, getattr(loader.sampler, "sampler", None))
        shuffles = any(
            isinstance(s, RandomSampler) or getattr(s, "shuffle", False) is True for s in samplers
        )
        self.loader, self.passes, self.fetches = loader, 0, 0
        self.at_start = self.latest = state.describe(loader)
        generators = (p for p, mark in self.at_start.items() if mark.startswith(state.GENERATOR))
        self.use = LoaderUse(made_at, shuffles, generator=next(generators, ""))

    def note_fetch(self, before: dict[str, str]) -> None:
        """Note anything in the dataset that a fetch has changed."""
        for path, mark in state.changes(before, state.describe(self.loader)).items():
            kind = next(kind for kind in _EFFECTS if mark.startswith(kind))
            if kind != state.FILE or self.at_start.get(path, "").startswith(state.FILE):
                self.use = self.use._replace(fetch_changes=_EFFECTS[kind].format(path))
                return

    def note_first_fetch(self) -> None:
        """Record the dataset's state after its first batch is fetched, which may open files."""
        self.latest = state.describe(self.loader)
        self.use = self.use._replace(names=state.reachable_names(self.loader))

    def look_for_changes(self) -> None:
        """Note anything in the dataset that the job has changed since the last look."""
        before, self.latest = self.latest, state.describe(self.loader)
        for path, mark in state.changes(before, self.latest).items():
            if not (self.use.changed_by_the_job or mark.startswith((state.FILE, state.GENERATOR))):
                self.use = self.use._replace(changed_by_the_job=path)


class DatasetWatch:
    """Records how the job uses each DataLoader's dataset, and what changes that dataset."""

    def __init__(self, job: Job, own_work: Callable[[], Any]) -> None:
        self._overrides, self._own_work = job.overrides, own_work
        self._datasets: dict[int, WatchedDataset] = {}  # by the dataset's id
        self._inspected: dict[int, Any] = {}
        job.overrides.batch_filters.append(self._watched)
        patching.wrap(hooks.LOADER_READ, self._on_attribute)

    def uses(self) -> list[LoaderUse]:
        """Return how the job used each of its datasets."""
        datasets = dict(self._datasets)
        for dataset in datasets.values():
            dataset.look_for_changes()
        return [d.use._replace(inspected_at=self._inspected.get(k)) for k, d in datasets.items()]

    def _on_attribute(self, read: Any, loader: Any, name: str) -> Any:
        """Read a loader's attribute, and note where the user reads its sampler or batch size."""
        if name in _INSPECTED and stacks.is_users(sys._getframe(2).f_code):
            self._inspected.setdefault(id(vars(loader).get("dataset")), stacks.caller())
        return read(loader, name)

    def _watched(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        """Wrap a DataLoader's iterator for one epoch, to detect changes to its dataset's state."""
        with self._own_work():
            if id(loader.dataset) not in self._datasets:
                made_at = self._overrides.origin(loader).made_at
                self._datasets[id(loader.dataset)] = WatchedDataset(loader, made_at)
            dataset = self._datasets[id(loader.dataset)]
            dataset.passes += 1
            # Describing a dataset is slow, so it is done in passes 2, 4, 8 and so on.
            if dataset.passes > 1 and not dataset.passes & (dataset.passes - 1):
                dataset.look_for_changes()
        # Not a generator, which would end at an error that the job catches.
        return map(self._fetch, itertools.repeat(dataset), itertools.repeat(batches))

    def _fetch(self, dataset: WatchedDataset, batches: Iterator[Any]) -> Any:
        """Return the next batch. For the first few, check whether fetching changed the dataset."""
        if dataset.fetches >= WATCHED_FETCHES:
            return next(batches)
        with self._own_work():
            before = state.describe(dataset.loader) if dataset.fetches else {}
        batch = next(batches)
        dataset.fetches += 1
        with self._own_work():
            if dataset.fetches == 1:
                dataset.note_first_fetch()
            elif not dataset.loader.num_workers:
                dataset.note_fetch(before)
        return batch
