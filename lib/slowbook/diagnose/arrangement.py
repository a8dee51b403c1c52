"""Loader settings and thread counts, which are chosen together, by one model of a step's time."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..worker.overrides import LOADER_SETTINGS
from .cause import Candidate, Unwritable
from .job.feeding import Rearranged
from .observation import Observation

if TYPE_CHECKING:
    from .patch import Patch

GROUP = "loader"
LOADER_CALL = r"\w*Loader"
LONG_EPOCH_SECONDS = 2.0
MOST_CANDIDATES = 3
CLOSE_SECOND = 1.5  # times the best prediction
DEEP_BUFFER = 8
SIMULATED_BATCHES = 600
RISKS = {
    "num_workers": "if the dataset keeps an open file, a count, a cache or other state, of which "
    "each worker has its own copy; or if that line makes other loaders too",
    "persistent_workers": "if the job changes its dataset or transforms between epochs, which "
    "persistent workers would not see",
    "prefetch_factor": "if memory is short for the batches that wait",
    "in_order": "if anything relies on the order of the batches",
}


class Arrangement(NamedTuple):
    threads: int
    num_workers: int = 0
    persistent_workers: bool = False
    prefetch_factor: int = 2


def best(seen: Observation) -> list[Candidate]:
    loader, now = seen.loader, Arrangement(seen.job.threads)
    if loader:
        now = Arrangement(
            now.threads, seen.workers, loader.persistent_workers, loader.prefetch_factor
        )
    scored = []
    for other in _arrangements(seen, now):
        if changes := {n: v for n, v in other._asdict().items() if v != getattr(now, n)}:
            ratio = (_step_seconds(seen, other) + seen.compiling) / seen.total
            # Each change, and each worker, has to earn its place.
            score = ratio * (1 + 0.025 * len(changes) + 0.01 * other.num_workers)
            scored.append((score, other, candidate(seen, changes, ratio)))
    scored.sort(key=lambda item: item[0])
    leading: dict[tuple[int, int], Candidate] = {}
    for score, other, each in scored:
        # One other count of workers allows for an error in the model; more would add nothing.
        if score < CLOSE_SECOND * scored[0][0] and sum(t == other.threads for _, t in leading) < 2:
            leading.setdefault((other.num_workers, other.threads), each)
    chosen = list(leading.values())[:MOST_CANDIDATES]
    if loader and loader.iterable and not seen.workers:
        # A stream that is not sharded is repeated by every worker after the first.
        safe = [each for _, other, each in scored if other.num_workers == 1]
        chosen += [each for each in safe[:1] if each not in chosen]
    return chosen


def candidate(seen: Observation, outside: dict[str, Any], predicted: float) -> Candidate:
    """Put a change of loader settings or threads into words."""
    options = [f"{name}={outside[name]}" for name in LOADER_SETTINGS if name in outside]
    changes, advice = [], []
    if options and seen.loader:
        changes.append(", ".join(options))
        passed, receiver = changes[0], "DataLoader"
        if seen.loader.by_trainer:
            passed = ", ".join(f"dataloader_{option}" for option in options)
            receiver = "TrainingArguments of the Trainer that runs"
        spare = ", and drop its other worker options" if options == ["num_workers=0"] else ""
        advice.append(f"Pass {passed} to the {receiver} at {seen.made_at}{spare}.")
    if "threads" in outside:
        changes.append(f"torch.set_num_threads({outside['threads']})")
        set_at = seen.job.threads_set_at
        advice.append(
            f"Put {changes[-1]} {f'in place of {set_at}' if set_at else 'after the imports'}."
        )
    # A block of switched steps would miss the start of a long epoch.
    is_long = (seen.job.epoch_steps or 0) * seen.total > LONG_EPOCH_SECONDS
    is_missed = is_long and seen.restart > 0.05 * seen.total
    return Candidate(
        "; ".join(changes),
        predicted,
        "\n".join(advice),
        outside,
        None if is_missed or seen.restarts_every_step else Rearranged(outside),
        functools.partial(write, seen, outside),
        "sample order" if "in_order" in outside else "nothing",
        GROUP,
        risk="; or ".join(risk for name, risk in RISKS.items() if name in outside),
    )


def write(seen: Observation, outside: dict[str, Any], patch: Patch) -> None:
    settings = {name: outside[name] for name in LOADER_SETTINGS if name in outside}
    if settings and seen.loader:
        _write_settings(seen.loader._asdict(), settings, patch)
    if "threads" in outside and seen.job.threads_set_at:
        call = patch.call(seen.job.threads_set_at, "set_num_threads")
        call.set("threads", seen.job.threads, outside["threads"], position=0)
    elif "threads" in outside:
        patch.source().add_after_imports(f"torch.set_num_threads({outside['threads']})")


def _write_settings(now: dict[str, Any], settings: dict[str, Any], patch: Patch) -> None:
    if now["by_trainer"]:
        for name, value in settings.items():
            if name == "in_order":
                raise Unwritable("the Trainer has no such setting")
            before = None if name == "prefetch_factor" else now[name]
            patch.set_for_trainer("TrainingArguments", f"dataloader_{name}", before, value)
        return
    if not patch.calls(now["made_at"], LOADER_CALL):
        for name, value in settings.items():
            if not patch.pass_flag(name.replace("num_", "(num_|n_)?"), now[name], value):
                raise Unwritable("the DataLoader is made by other code than yours")
        return
    call, by_flag, flags = patch.call(now["made_at"], LOADER_CALL), None, len(patch.flags)
    if "num_workers" in settings:
        call.set("num_workers", now["num_workers"], settings["num_workers"], position=5)
    if len(patch.flags) > flags or "num_workers" not in settings:
        by_flag = call.code("num_workers", position=5)
    for name, without in (("persistent_workers", "False"), ("prefetch_factor", "None")):
        if settings.get("num_workers") == 0 and call.code(name) and not by_flag:
            call.write(name, without)
        elif name in settings and by_flag and not by_flag.isdigit() and not call.code(name):
            # Without workers torch refuses it, and the flag may not be passed next time.
            only_with = f"{settings[name]} if {by_flag} else None"
            call.write(name, f"{by_flag} > 0" if settings[name] is True else only_with)
        elif name in settings:
            call.set(name, now[name], settings[name])
    for name in settings.keys() & {"pin_memory", "in_order"}:
        call.set(name, now[name], settings[name])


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


def _arrangements(seen: Observation, now: Arrangement) -> list[Arrangement]:
    job = seen.job
    choices: list[list[Any]] = [[now.threads, *seen.thread_ratios]]
    if seen.loader:
        powers = [2**n for n in range(7) if 2**n <= max(8, 2 * job.cores)]
        counts = sorted({0, seen.workers, job.cores - 1, *powers})
        may_persist = not job.dataset_is_changed  # or the workers would miss the change
        choices += [
            [count for count in counts if (job.in_a_worker if count else job.in_process)],
            [now.persistent_workers, *[True] * may_persist],
            [now.prefetch_factor, max(DEEP_BUFFER, now.prefetch_factor)],
        ]
    return [Arrangement(*values) for values in dict.fromkeys(itertools.product(*choices))]


def _step_seconds(seen: Observation, arranged: Arrangement) -> float:
    job, workers = seen.job, arranged.num_workers
    compute = seen.quiet_step * seen.thread_ratios.get(arranged.threads, 1.0)
    each, own, worker = job.batches_a_step, job.in_process, job.in_a_worker
    if not (timed := own or worker):
        return seen.wait + compute
    alone = statistics.fmean(timed.seconds)
    # The job's own wait, where it is the loading, was timed beside the step and at the same speed.
    loading = alone if seen.workers else seen.wait / each
    if not (workers and worker):
        return each * loading + compute

    passing = worker.cpu_seconds  # ours to receive a batch; sending it costs about as much
    handing = min(max(statistics.fmean(worker.seconds) - alone, passing), 3 * passing)
    loads = [(seconds / alone if alone else 1) * loading + handing for seconds in timed.seconds]
    epoch = each * job.epoch_steps if job.epoch_steps else math.inf
    simulated = int(min(epoch, SIMULATED_BATCHES))
    start = 0.0 if arranged.persistent_workers else max(0.0, worker.start_seconds - alone)
    depth, per_batch = arranged.prefetch_factor, compute / each + passing
    queued = each * pipeline_seconds(
        loads, per_batch, workers, depth, simulated, start * simulated / epoch
    )

    busy = each * (
        loading * min(1.0, own.cpu_seconds / alone if own and alone else 1.0) + 2 * passing
    )
    cores, team = job.cores, 1 if job.on_gpu else min(arranged.threads, job.cores)
    shared = (compute * team + busy) / cores
    if team > 1 and team + min(workers, busy / compute) > cores:
        # A team of threads stands still while any one of them has lost its core.
        shared = max(shared, compute + busy / max(1, min(workers, cores, busy / compute)))
    return max(queued, shared + each * start / epoch)
