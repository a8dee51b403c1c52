"""A DataLoader with no step behind it: how fast it is, and which samples it gives."""

import hashlib
import itertools
import time
from typing import Any, Callable, Dict, List, Optional

from .outside import Outside, changed_copy
from .workload import seed_all

MOST_INDICES, MOST_SAMPLES = 2000000, 200000
BATCHES_FOR_CONTENT = 8


def describe(loader: Any) -> Dict[str, Any]:
    from torch.utils.data import IterableDataset

    return {
        "num_workers": loader.num_workers,
        "persistent_workers": loader.persistent_workers,
        "prefetch_factor": loader.prefetch_factor or 2,
        "pin_memory": loader.pin_memory,
        "iterable": isinstance(loader.dataset, IterableDataset),
        **getattr(loader, "slowbook_origin", {"made_at": None, "by_trainer": False}),
    }


def time_alone(
    outside: Outside, loader: Any, workers: int, seconds: float
) -> Optional[Dict[str, Any]]:
    """Return each batch's time, our own processor time for one, and the cost of a restart."""
    alone = changed_copy(loader, num_workers=workers, persistent_workers=False, pin_memory=False)
    times: List[float] = []
    starts: List[float] = []
    used, deadline = 0.0, time.perf_counter() + seconds
    try:
        while not starts or (time.perf_counter() < deadline and len(starts) < 3):
            asked = time.perf_counter()
            batches = outside.iterate(alone)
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
        return {"seconds": starts, "cpu_seconds": min(starts), "start_seconds": min(starts)}
    return {"seconds": times, "cpu_seconds": used / len(times), "start_seconds": min(starts)}


def samples(
    outside: Outside, loader: Any, seconds: float, beat: Callable[[], None]
) -> Optional[Dict[str, Any]]:
    """Fingerprint an epoch's indices, and the content of as many samples as time allows."""
    if loader is None:
        return None
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    probe, iterable = changed_copy(loader, pin_memory=False), describe(loader)["iterable"]
    batched = loader.batch_sampler is not None
    vars(probe)["collate_fn"] = lambda given: [_digest(s) for s in (given if batched else [given])]
    probe.multiprocessing_context = "fork" if probe.num_workers else None
    seed_all(0)
    for owner in (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if hasattr(getattr(owner, "generator", None), "manual_seed"):
            owner.generator.manual_seed(0)  # type: ignore[union-attr]

    drawn: List[str] = []
    draw = _BaseDataLoaderIter._next_index

    def drawing(iterator: Any) -> Any:
        index = draw(iterator)
        drawn.extend(map(repr, index if batched else [index]))
        return index

    _BaseDataLoaderIter._next_index = drawing
    content: List[str] = []
    batches, deadline, complete = outside.iterate(probe), time.monotonic() + seconds, True
    for number, digests in enumerate(batches, start=1):
        content += digests
        beat()
        enough = time.monotonic() > deadline or len(content) > MOST_SAMPLES or not iterable
        if enough and number >= BATCHES_FOR_CONTENT:
            complete = False
            break
    epochs = []
    for epoch in range(0 if iterable else 2):  # persistence changes the order from the second
        batches = outside.iterate(probe) if epoch else batches
        for _ in iter(lambda own=batches: _next_or_none(own), None):  # type: ignore[misc]
            if len(drawn) >= MOST_INDICES:
                break
        epochs.append(
            {"ordered": _digest("".join(drawn)), "any_order": _digest("".join(sorted(drawn)))}
        )
        del drawn[:]
    _BaseDataLoaderIter._next_index = draw
    return {"epochs": epochs, "content": content, "complete": complete}


def _next_or_none(iterator: Any) -> Any:
    try:
        return iterator._next_index()
    except StopIteration:
        return None


def _digest(sample: Any) -> str:
    if hasattr(sample, "detach"):
        sample = sample.detach().cpu().double().numpy()
    if hasattr(sample, "tobytes"):
        data = sample.tobytes()
    elif hasattr(sample, "keys") or isinstance(sample, (tuple, list)):
        items = sample.values() if hasattr(sample, "keys") else sample
        data = "".join(map(_digest, items)).encode()
    else:
        data = repr(getattr(sample, "__dict__", sample)).encode()
    return hashlib.sha256(data).hexdigest()[:16]
