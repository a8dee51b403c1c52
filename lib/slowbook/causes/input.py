"""The step waits for its batches, or makes them itself."""

from __future__ import annotations

import contextlib
import dis
import functools
import multiprocessing
import os
import re
import statistics
from typing import TYPE_CHECKING, Any, NamedTuple

from ..diagnose import arrangement
from ..diagnose.cause import Candidate, Cause, Found, Unwritable
from ..diagnose.job.feeding import Rearranged, loading_with
from ..diagnose.job.lab import Lab
from ..diagnose.observation import Observation, busiest
from ..quantities import count, seconds
from ..records.location import Location
from ..worker import stacks
from ..worker.batches import tensors
from ..worker.recorder import Routine

if TYPE_CHECKING:
    from ..diagnose.patch import Patch

MANY_TENSORS = 24  # in one batch; each is sent from a worker through a file of its own
RARE_SLOWNESS = 5  # times the usual batch


class Loading(NamedTuple):
    tensors_a_batch: int
    worker_cores: int | None  # that all the workers may use between them
    collated_at: Location | None
    whole_ratio: float | None = None  # fetching a batch in one indexing, over row by row


class WholeBatches(NamedTuple):
    @property
    def counterpart(self) -> Rearranged:
        return Rearranged({})

    def on(self, lab: Lab) -> Any:
        from torch.utils.data import default_convert

        rows = lab.job.data_loader().batch_sampler
        plain = {"batch_sampler": None, "batch_size": None, "collate_fn": default_convert}
        return loading_with(lab, sampler=rows, **plain)


class FreeWorkers(NamedTuple):
    @property
    def counterpart(self) -> Rearranged:
        return Rearranged({})

    def on(self, lab: Lab) -> Any:
        own = lab.job.data_loader().worker_init_fn
        return loading_with(lab, worker_init_fn=functools.partial(_freeing, own))


class Input(Cause):
    kind = "input"
    see_also = ("missing_prefetch", "queue_starvation")
    replays = True

    def look(self, lab: Lab) -> Routine:
        yield from ()
        workers, cores = multiprocessing.active_children(), set()
        for worker in workers if hasattr(os, "sched_getaffinity") else ():
            with contextlib.suppress(OSError):
                cores |= os.sched_getaffinity(worker.pid or 0)
        collate = getattr(getattr(lab.job.data_loader(), "collate_fn", None), "__code__", None)
        collated_at = None
        if collate and stacks.is_users(collate):
            lines = [line for _, line in dis.findlinestarts(collate) if line]
            collated_at = stacks.location(collate, max(lines))
        in_a_batch = len(list(tensors(lab.replay.usual_batch)))
        return Loading(in_a_batch, len(cores) or None, collated_at, _whole_ratio(lab))

    def weigh(self, seen: Observation, evidence: Loading | None) -> Found:
        lost = seen.wait_that_costs - min(seen.restart, seen.wait_that_costs)
        lost += 0.0 if seen.has_too_many_threads else seen.crowding
        waiting = seen.share(lost)
        making = seen.account.share_of(lambda place: place.phase == "data" and not place.is_fetch)
        if seen.restarts_every_step:  # the line that makes the iterator also ends it
            making = 0.0
        if making > waiting:
            return self._made_in_the_loop(seen, making + waiting)
        where, told, remedy = _mechanism(seen, evidence or Loading(0, None, None))
        told = f"{seen.replay_in_words}.{told}"
        return Found(
            self.kind, waiting + making, where or seen.made_at, "waiting for data", told, remedy
        )

    def fixes(self, seen: Observation, evidence: Any, found: Found | None) -> list[Candidate]:
        if not found or seen.restarts_every_step:
            return []
        own = _aimed_fixes(seen, evidence or Loading(0, None, None))
        return [fix._replace(group=arrangement.GROUP) for fix in own] + arrangement.best(seen)

    def _made_in_the_loop(self, seen: Observation, share: float) -> Found:
        lines = seen.account.shares_by(lambda place: not place.is_fetch and place.location, "data")
        where = next(iter(lines), None) or None
        return Found(
            self.kind,
            share,
            where,
            "making batches in the training loop",
            "The model's input comes from that line, and nothing else runs meanwhile."
            f"{seen.account.within(where, 'data')}",
            "make the whole batch with one indexing of an array, prepare the data once before the "
            "loop, or move that work into a DataLoader's workers",
        )


def _mechanism(seen: Observation, loading: Loading) -> tuple[Location | None, str, str]:
    """Return the line, a sentence of evidence and the remedy."""
    own, cores = seen.job.in_process, loading.worker_cores or 0
    if _are_pinned(seen, loading):
        return (
            busiest(seen.lines("pinning")),
            f" The workers are all pinned to {count(cores, 'core')} of {seen.job.cores}.",
            "stop pinning them, or give each worker all the cores again with os.sched_setaffinity "
            "in worker_init_fn",
        )
    if seen.workers and own and statistics.fmean(own.seconds) <= seen.ordinary_wait / 2:
        told = f" A batch takes only {seconds(statistics.fmean(own.seconds))} to make, so the wait "
        told += "is for passing it between processes"
        if loading.tensors_a_batch < MANY_TENSORS:
            return None, f"{told}.", "use no workers, or larger batches"
        return (
            loading.collated_at,
            f"{told}, as {loading.tensors_a_batch} separate tensors.",
            "join them into a few large tensors in collate_fn, with torch.stack or torch.cat",
        )
    lines = seen.lines("worker") if seen.workers else seen.lines("thread") or seen.lines("data")
    where = busiest(lines)
    inside = [line for line in lines if line.location == where]
    within = max(inside, key=lambda line: line.seconds).within if inside else ""
    told = f" Most of that line's time is spent in {within}." if within else ""
    remedy = "make that line cheaper, or do its work once and keep the result"
    times = sorted(own.seconds if own else ())
    if _has_rare_slow_batches(seen):
        told += f" Most batches take {seconds(statistics.median(times))}, but a few take "
        told += f"up to {seconds(times[-1])}, and the step waits for them in order."
        remedy = "find the few slow samples, and cache or shrink them; a deeper prefetch hides some"
    elif re.search(r"\((pandas|pyarrow|datasets|h5py)\)|TensorDataset|collate", within):
        remedy = (
            "fetch whole batches, not row by row: keep the columns as arrays, and index them once "
            "for each batch, as in __getitems__"
        )
    # Time that is wholly within a library is put at the line that made the DataLoader.
    return None if where and where.in_library else where, told, remedy


def _are_pinned(seen: Observation, loading: Loading) -> bool:
    return 0 < (loading.worker_cores or 0) < min(seen.workers, seen.job.cores)


def _has_rare_slow_batches(seen: Observation) -> bool:
    times = seen.job.in_process.seconds if seen.job.in_process else []
    slowest = [each for each in times if each > RARE_SLOWNESS * statistics.median(times)]
    return sum(slowest) > sum(times) / 2


def _aimed_fixes(seen: Observation, loading: Loading) -> list[Candidate]:
    """Return the fixes for one mechanism. `arrangement` has those that suit any."""
    fixes, waiting = [], seen.wait / seen.total
    if loading.whole_ratio and not seen.workers:
        advice = f"At {seen.made_at}, pass a BatchSampler as the sampler, and batch_size=None."
        fixes.append(
            Candidate(
                "whole batches",
                1 - waiting * (1 - loading.whole_ratio),
                advice,
                switch=WholeBatches(),
                write=functools.partial(_write_whole_batches, seen.made_at),
                risk="if anything reads the loader's batch_size, or its sampler's length",
            )
        )
    if _are_pinned(seen, loading):
        usable, pinned_at = min(seen.workers, seen.job.cores), busiest(seen.lines("pinning"))
        loading_ratio = (loading.worker_cores or 1) / usable
        fixes.append(
            Candidate(
                "workers on all cores",
                min(1.0, loading_ratio + (1 - waiting) / seen.job.cores),
                "Let each worker use all the cores, with os.sched_setaffinity in worker_init_fn.",
                switch=FreeWorkers(),
                write=functools.partial(_write_free_workers, pinned_at, seen.made_at),
            )
        )
    own = seen.job.in_process
    if own and seen.workers > 1 and seen.loader and seen.loader.in_order:  # noqa: SIM102
        if _has_rare_slow_batches(seen):
            each = statistics.fmean(own.seconds) / min(seen.workers, seen.job.cores)
            predicted = max(each * seen.job.batches_a_step, seen.step) / seen.total
            fixes.append(arrangement.candidate(seen, {"in_order": False}, predicted))
    return fixes


def _whole_ratio(lab: Lab) -> float | None:
    import torch
    from torch.utils import data

    loader = lab.job.data_loader() if lab.recorder.loader is not None else None
    if type(getattr(loader, "dataset", None)) not in (data.TensorDataset, torch.Tensor):
        return None
    if not (loader and loader.batch_size and loader.collate_fn is data.default_collate):
        return None
    rows, dataset = list(range(min(loader.batch_size, len(loader.dataset)))), loader.dataset
    one_by_one = lab.least_seconds(lambda: data.default_collate([dataset[n] for n in rows]))
    return lab.least_seconds(lambda: dataset[rows]) / one_by_one


def _freeing(own: Any, worker: int) -> None:
    if own:
        own(worker)
    os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))


def _write_whole_batches(made_at: Location | None, patch: Patch) -> None:
    call = patch.call(made_at, "DataLoader")
    dataset, size = call.code("dataset", 0) or "", call.code("batch_size", 1)
    shuffle, drop_last = call.code("shuffle", 2) or "False", call.code("drop_last") or "False"
    is_plain = all(part.isidentifier() for part in dataset.split(".")) and not call.unpacks
    is_plain &= shuffle in ("True", "False") and not (
        call.code("sampler", 3) or call.code("generator")
    )
    if not (is_plain and size) or re.search(
        r"loader\w*\.batch_size", call.source.module.code, re.I
    ):
        raise Unwritable("that DataLoader is not made from just a named dataset and a batch size")
    call.source.need_import("torch")
    order = "RandomSampler" if shuffle == "True" else "SequentialSampler"
    rows = f"torch.utils.data.{order}({dataset})"
    call.write("batch_size", "None", 1)
    for name, position in (("shuffle", 2), ("drop_last", None)):
        if call.code(name, position):
            call.write(name, "False", position)
    call.write("sampler", f"torch.utils.data.BatchSampler({rows}, {size}, drop_last={drop_last})")


def _write_free_workers(pinned_at: Location | None, made_at: Location | None, patch: Patch) -> None:
    pinning = patch.calls(pinned_at, "sched_setaffinity")
    if pinning and pinning[0].is_a_statement:
        pinning[0].source.remove_calls([pinning[0].node])
        pinning[0].source.remove_import(
            "os", uses=pinning[0].source.text(pinning[0].node).count("os.")
        )
        return
    call = patch.call(made_at, arrangement.LOADER_CALL)
    if call.code("worker_init_fn"):
        raise Unwritable("it belongs at the end of your own worker_init_fn")
    call.source.need_import("os")
    freeing = "lambda _: os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))"
    call.write("worker_init_fn", freeing)
