"""All that a diagnosis rests on, from one process: a timed stretch, then untimed passes."""

from typing import Any, Dict

from . import facts, loaders, operators, places
from .outside import Outside
from .replay import Replay
from .steps import Routine, Row, Steps

WARMUP_STEPS, TIMED_STEPS, PROFILED_STEPS = 3, 30, 3


def data_loader(steps: Steps, outside: Outside) -> Any:
    from torch.utils.data import DataLoader

    return steps.loader if isinstance(steps.loader, DataLoader) else outside.latest_loader


def examine(
    steps: Steps, outside: Outside, sampler: places.Sampler, first: Row, seconds: float
) -> Routine:
    """`first` is the job's first step, and `seconds` the length of the timed stretch."""
    import torch

    warmup = yield from steps.rows(WARMUP_STEPS, seconds / 10)
    rows = yield from steps.rows(TIMED_STEPS, seconds, limit_seconds=2 * seconds)
    # A compilation can fill the whole stretch, and leave no ordinary step to go by.
    while len(rows) < 4 or (len(rows) < 60 and rows[-4]["compiles"] != rows[-1]["compiles"]):
        rows += yield from steps.rows(4)
    step_seconds = sum(row["wait"] + row["step"] for row in rows[-20:]) / len(rows[-20:])
    epoch_steps = steps.epoch_steps()
    # One more restart, if it is near, so that its cost is seen and its lines are sampled.
    short_epoch = epoch_steps if epoch_steps and epoch_steps * step_seconds < seconds else 0
    with sampler.sampling() as lines:
        yield from steps.rows(2 + short_epoch, seconds / 3)

    threads, cores = torch.get_num_threads(), max(1, int(facts.usable_cores()))
    loader = data_loader(steps, outside)
    spare = cores - min(cores - 1, getattr(loader, "num_workers", 0) or 1)
    fewer = sorted({count for count in (1, cores // 2, spare, cores) if 1 <= count < threads})
    replay = Replay(steps, outside, seconds / 3)
    yield from replay.take_stock(step_seconds)
    sights = yield from replay.sights()
    variants = yield from replay.variants(fewer)
    with operators.profiled(steps.device, PROFILED_STEPS) as reply:
        yield from steps.rows(PROFILED_STEPS)

    seen: Dict[str, Any] = {
        "first": first,
        "warmup": warmup,
        "rows": rows,
        "epoch_steps": epoch_steps,
        "batches_a_step": steps.batches_a_step,
        "background": steps.background,
        "dataset_is_changed": steps.dataset_is_changed,
        "threads": threads,
        "threads_set_at": outside.threads_set_at,
        "cores": cores,
        "on_gpu": steps.device.type == "cuda",
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
        "lines": dict(lines, **replay.blocked),
        "sights": sights,
        "variants": variants,
        "loader": None if loader is None else loaders.describe(loader),
    }
    outside.set_threads(min(threads, cores))
    for name, workers in (("in_process", 0), ("in_a_worker", 1)) if loader is not None else ():
        seen[name] = loaders.time_alone(outside, loader, workers, seconds / 3)
        steps.beat()
    # A worker that is spawned, not forked, has no sampler. So its work is sampled here.
    if seen.get("in_process") and loader.num_workers and "worker" not in lines:
        with sampler.sampling(alone=True) as alone:
            loaders.time_alone(outside, loader, 0, seconds / 10)
        seen["lines"]["worker"] = alone.get("worker")
    outside.set_threads(threads)
    return dict(reply, examined=seen)
