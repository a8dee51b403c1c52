"""Changes that can be made from outside a job, each with the time ratio predicted for it."""

import itertools
import math
import statistics
from collections.abc import Sequence

from slowbook.explain.diagnosis import Seen
from slowbook.store import Json

MOST_CANDIDATES = 3
WORTH_TRYING = 0.96
CLOSE_SECOND = 1.5  # times the best prediction
DEEP_BUFFER = 8
SIMULATED_BATCHES = 600
_LOADER = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory")


def candidates(seen: Seen, causes: Sequence[Json]) -> list[Json]:
    """Return `change`, `outside` and `predicted_time_ratio` for each, best first."""
    kinds, data = {cause["kind"]: cause["share"] for cause in causes}, seen.data
    found: list[tuple[Json, float | None]] = []
    if {"input", "restart", "threads"} & set(kinds):
        found += _best_arrangements(seen)
    if "transfer" in kinds and seen.loader and not seen.loader["pin_memory"]:
        found.append(
            ({"pin_memory": True}, 1 - seen.quiet_step * (1 - seen.speed("pinned")) / seen.total)
        )
    if "shapes" in kinds and data["on_gpu"] and data["cudnn_benchmark"]:
        found.append(({"cudnn_benchmark": False}, 1 - seen.planning / seen.total))
    found = [(outside, ratio) for outside, ratio in found if ratio and ratio < WORTH_TRYING]
    convolves = any("conv" in entry["name"] for entry in data["operators"])
    if data["on_gpu"] and convolves and not data["cudnn_benchmark"] and seen.distinct_shapes <= 2:
        # Nothing predicts it: a plan that is cached cannot be chosen again in the same process.
        found.append(({"cudnn_benchmark": True}, None))
    return [
        {"change": in_words(outside), "outside": outside, "predicted_time_ratio": ratio}
        for outside, ratio in found
    ]


def in_words(outside: Json) -> str:
    parts = [", ".join(f"{name}={outside[name]}" for name in _LOADER if name in outside)]
    if "threads" in outside:
        parts.append(f"torch.set_num_threads({outside['threads']})")
    if "cudnn_benchmark" in outside:
        parts.append(f"torch.backends.cudnn.benchmark = {outside['cudnn_benchmark']}")
    return "; ".join(filter(None, parts))


def pipeline_seconds(
    loads: Sequence[float], compute: float, workers: int, depth: int, epoch: int, start: float
) -> float:
    """Return the mean time for a batch, when workers load in rotation as a DataLoader's do."""
    now, load, count = 0.0, itertools.cycle(loads), 0
    while count < SIMULATED_BATCHES:
        free, asked = [now + start] * workers, [now] * (workers * depth)
        for index in range(epoch):
            free[index % workers] = max(free[index % workers], asked[index]) + next(load)
            now = max(now, free[index % workers])
            asked.append(now)
            now += compute
        count += epoch
    return now / count


def _best_arrangements(seen: Seen) -> list[tuple[Json, float | None]]:
    now = {name: seen.loader[name] for name in _LOADER[:3] if seen.loader}
    now["threads"] = seen.data["threads"]
    choices: dict[str, list] = {"threads": [now["threads"], *seen.thread_counts]}
    if seen.loader:
        most = max(8, 2 * seen.data["cores"])
        counts = {
            0,
            seen.workers,
            seen.data["cores"] - 1,
            *(2**n for n in range(7) if 2**n <= most),
        }
        possible = [seen.data.get("in_process"), seen.data.get("in_a_worker")]
        persists = not seen.data["dataset_is_changed"]  # or the workers would miss the change
        choices |= {
            "num_workers": [n for n in sorted(counts) if possible[n > 0]],
            "persistent_workers": [now["persistent_workers"], *[True] * persists],
            "prefetch_factor": [now["prefetch_factor"], max(DEEP_BUFFER, now["prefetch_factor"])],
        }
    scored = []
    for values in dict.fromkeys(itertools.product(*choices.values())):
        setting = dict(zip(choices, values, strict=True))
        if outside := {name: value for name, value in setting.items() if value != now[name]}:
            ratio = (_step_seconds(seen, setting) + seen.compiling) / seen.total
            # Each change, and each worker, has to earn its place.
            score = ratio * (1 + 0.025 * len(outside) + 0.01 * setting.get("num_workers", 0))
            kind = setting.get("num_workers", 0), setting["threads"]
            scored.append((score, ratio, outside, kind))
    scored.sort(key=lambda item: item[0])
    best: dict[tuple[int, int], tuple[Json, float | None]] = {}
    for score, ratio, outside, (workers, threads) in scored:
        # One other count of workers allows for an error in the model; more would add nothing.
        if score < CLOSE_SECOND * scored[0][0] and sum(t == threads for _, t in best) < 2:
            best.setdefault((workers, threads), (outside, ratio))
    chosen = list(best.values())[:MOST_CANDIDATES]
    if seen.loader.get("iterable") and not seen.workers:
        # A stream that is not sharded is repeated by every worker after the first.
        safe = [(outside, ratio) for _, ratio, outside, (workers, _) in scored if workers == 1]
        chosen += [each for each in safe[:1] if each not in chosen]
    return chosen


def _step_seconds(seen: Seen, setting: Json) -> float:
    data, threads, workers = seen.data, setting["threads"], setting.get("num_workers", 0)
    compute = seen.quiet_step * seen.speed(f"threads={threads}")
    if not seen.loader:
        return seen.wait + compute
    each = data["batches_a_step"]
    own, worker = data["in_process"], data["in_a_worker"]
    alone = statistics.fmean((own or worker)["seconds"])
    # The job's own wait, where it is the loading, was timed beside the step and at the same speed.
    loading = alone if seen.workers else seen.wait / each
    if not workers:
        return each * loading + compute

    passing = worker["cpu_seconds"]  # ours to receive a batch; sending it costs about as much
    handing = min(max(statistics.fmean(worker["seconds"]) - alone, passing), 3 * passing)
    loads = [seconds * loading / alone + handing for seconds in (own or worker)["seconds"]]
    epoch = each * data["epoch_steps"] if data["epoch_steps"] else math.inf
    simulated = int(min(epoch, SIMULATED_BATCHES))
    start = 0.0 if setting["persistent_workers"] else max(0.0, worker["start_seconds"] - alone)
    depth, per_batch = setting["prefetch_factor"], compute / each + passing
    queued = each * pipeline_seconds(
        loads, per_batch, workers, depth, simulated, start * simulated / epoch
    )

    busy = each * (loading * min(1.0, own["cpu_seconds"] / alone if own else 1.0) + 2 * passing)
    cores, team = data["cores"], 1 if data["on_gpu"] else min(threads, data["cores"])
    shared = (compute * team + busy) / cores
    if team > 1 and team + min(workers, busy / compute) > cores:
        # A team of threads stands still while any one of them has lost its core.
        shared = max(shared, compute + busy / max(1, min(workers, cores, busy / compute)))
    return max(queued, shared + each * start / epoch)
