"""Probe how the job's DataLoader makes its batches, and how fast it is by itself."""

import contextlib
import dis
import itertools
import multiprocessing
import os
import statistics
import time
from typing import Any

from slowbook.worker import stacks
from slowbook.worker.batches import tensors
from slowbook.worker.overrides import changed_copy
from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside.evidence import LoaderAlone, LoaderTimes, Loading
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.phases import innermost
from slowbook_diagnose.profile.inside.probes.probe import Probe
from slowbook_diagnose.profile.inside.timeline import LineTime


class BatchesProbe(Probe):
    replays = True

    def read(self, live: LiveJob) -> Loading:
        """Return the tensors per batch, the workers' CPU cores and the line of `collate_fn`.

        The result also says whether one indexing of the dataset could give a whole batch.
        """
        workers, cores = multiprocessing.active_children(), set()
        for worker in workers if hasattr(os, "sched_getaffinity") else ():
            with contextlib.suppress(OSError):
                cores |= os.sched_getaffinity(worker.pid or 0)
        collate = getattr(getattr(live.loader, "collate_fn", None), "__code__", None)
        collated_at = None
        if collate and stacks.is_users(collate):
            lines = [line for _, line in dis.findlinestarts(collate) if line]
            collated_at = stacks.location(collate, max(lines))
        in_a_batch = len(list(tensors(self.replay.usual_batch)))
        return Loading(in_a_batch, len(cores) or None, collated_at, _can_index_batches(live.loader))


class LoaderAloneProbe(Probe):
    def look(self, live: LiveJob) -> Routine:
        """Time the loader by itself, in this process and with one worker."""
        import torch

        if (loader := live.loader) is None:
            return None
        threads, lines = torch.get_num_threads(), []
        live.overrides.set_threads(min(threads, live.cores))

        def measure(workers: int) -> Routine:
            """Time one pass over the loader with this many workers."""
            yield from ()  # it takes no step of the job's
            live.recorder.beat()
            return _time_alone(loader, workers, live.seconds / 5)

        passes = yield from live.interleave((0, 1), measure, live.seconds / 5, most_rounds=3)
        in_process, in_a_worker = map(_together, passes.values())
        # A worker that is spawned, not forked, has no sampler. So its work is sampled here.
        was_sampled = any(
            line_time.during == "worker" for line_time in live.evidence.get("workers") or ()
        )
        if in_process and loader.num_workers and not was_sampled:
            lines = _lines_alone(live, live.seconds / 10)
        live.overrides.set_threads(threads)
        return LoaderAlone(in_process, in_a_worker, lines)


def _can_index_batches(loader: Any) -> bool:
    """Say whether one indexing of the loader's dataset would give a whole batch."""
    import torch
    from torch.utils import data

    if type(getattr(loader, "dataset", None)) not in (data.TensorDataset, torch.Tensor):
        return False
    return bool(loader.batch_size) and loader.collate_fn is data.default_collate


def _time_alone(loader: Any, workers: int, seconds: float) -> LoaderTimes | None:
    """Time one pass over a copy of the loader. Return None if the copy fails."""
    alone = changed_copy(loader, num_workers=workers, persistent_workers=False, pin_memory=False)
    times, asked = [], time.perf_counter()
    try:
        batches = iter(alone)
        next(batches)
        start, now, cpu = time.perf_counter() - asked, time.perf_counter(), time.process_time()
        for _ in itertools.islice(batches, 500):
            times.append(time.perf_counter() - now)
            now = time.perf_counter()
            if now > asked + seconds and len(times) >= 4:
                break
        used = time.process_time() - cpu
        del batches
    except Exception:  # a dataset may work only with workers, or only without
        return None
    start += time.perf_counter() - now
    if not times:  # an epoch of one batch
        return LoaderTimes([start], start, start)
    return LoaderTimes(times, used / len(times), start)


def _together(passes: list[Any]) -> LoaderTimes | None:
    """Merge the times of several passes over a DataLoader, or return None if any pass failed."""
    if None in passes:
        return None
    times, cpu_seconds, starts = zip(*passes)
    return LoaderTimes(list(itertools.chain(*times)), statistics.fmean(cpu_seconds), min(starts))


def _lines_alone(live: LiveJob, seconds: float) -> list[LineTime]:
    """Sample the stack while the DataLoader runs in this process, and return each line's time."""
    with live.sampler.sampling() as samples:
        _time_alone(live.loader, 0, seconds)
    line_times, entry = [], _time_alone.__name__
    for sample in samples:
        names = [code.co_name for code, _ in sample.stack]
        stack = sample.stack[: names.index(entry)] if entry in names else ()
        if stack:
            line, within = innermost(stack)
            line_times.append(
                LineTime("worker", line or stacks.location(*stack[0]), sample.seconds, within)
            )
    return line_times
