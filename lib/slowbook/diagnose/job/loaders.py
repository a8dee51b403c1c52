"""The job's DataLoader: its settings, what is done to it, and its speed with no step behind it."""

from __future__ import annotations

import itertools
import time
from typing import Any

from ...worker.batches import PLAIN_TYPES, length, tensors
from ...worker.overrides import Overrides, changed_copy
from ...worker.recorder import Pass, Recorder
from ...worker.stacks import location
from ..records import LineTime, Loader, LoaderAlone
from .phases import innermost
from .sampler import Sampler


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


def time_alone(loader: Any, workers: int, seconds: float) -> LoaderAlone | None:
    alone = changed_copy(loader, num_workers=workers, persistent_workers=False, pin_memory=False)
    times: list[float] = []
    starts: list[float] = []
    used, deadline = 0.0, time.perf_counter() + seconds
    try:
        while not starts or (time.perf_counter() < deadline and len(starts) < 3):
            asked = time.perf_counter()
            batches = iter(alone)
            next(batches)
            start, now, cpu = time.perf_counter() - asked, time.perf_counter(), time.process_time()
            for _ in itertools.islice(batches, 500):
                times.append(time.perf_counter() - now)
                now = time.perf_counter()
                if now > deadline and len(times) >= 4:
                    break
            used += time.process_time() - cpu
            del batches
            starts.append(start + time.perf_counter() - now)
    except Exception:  # a dataset may work only with workers, or only without
        return None
    if not times:  # an epoch of one batch
        return LoaderAlone(starts, min(starts), min(starts))
    return LoaderAlone(times, used / len(times), min(starts))


def lines_alone(loader: Any, sampler: Sampler, seconds: float) -> list[LineTime]:
    """Return where the loading goes when it is done in this process."""
    with sampler.sampling() as samples:
        time_alone(loader, 0, seconds)
    found = []
    for sample in samples:
        names = [code.co_name for code, _ in sample.stack]
        stack = sample.stack[: names.index("time_alone")] if "time_alone" in names else ()
        if stack:
            line, within = innermost(stack)
            found.append(LineTime("worker", line or location(*stack[0]), sample.seconds, within))
    return found


def _plain_state(loader: Any) -> Any:
    """What a job may set on its dataset between epochs, and a persistent worker would miss."""
    dataset = getattr(loader, "dataset", None)
    states: list[Any] = []
    while hasattr(dataset, "__dict__") and len(states) < 5:  # through Subset and the like
        states.append({n: v if type(v) in PLAIN_TYPES else id(v) for n, v in vars(dataset).items()})
        dataset = vars(dataset).get("dataset")
    return states
