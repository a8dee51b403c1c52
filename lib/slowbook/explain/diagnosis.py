"""From what the worker saw of a job to its causes. docs/diagnose.md gives the rules."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from slowbook.store import Json
from slowbook.worker.places import LIBRARY

SMALLEST_SHARE = 0.08  # of a step; a fix for less could hardly be confirmed at 5%
# Replay runs some seconds after the timed stretch, and a shared processor's speed drifts.
DRIFT = {False: 0.15, True: 0.03}  # by whether it is a GPU
SURE = 2.5  # standard errors


@dataclass
class Seen:
    """Seconds are for one step, unless a name says otherwise."""

    data: Json

    @cached_property
    def rows(self) -> list[Json]:
        """The timed steps in which nothing was compiled."""
        earlier = [self.data["warmup"][-1], *self.data["rows"]]
        pairs = zip(earlier, self.data["rows"], strict=False)
        plain = [row for before, row in pairs if row["compiles"] == before["compiles"]]
        return plain or self.data["rows"]

    @property
    def loader(self) -> Json:
        return self.data["loader"] or {}

    @property
    def workers(self) -> int:
        return self.loader.get("num_workers", 0)

    @cached_property
    def step(self) -> float:
        return statistics.fmean(row["step"] for row in self.rows)

    @cached_property
    def ordinary_wait(self) -> float:
        waits = [row["wait"] for row in self.rows if not row["restart"]]
        return statistics.fmean(waits) if waits else 0.0

    @cached_property
    def epoch_start(self) -> float:
        """What an epoch's end and start add to the wait, spread over its steps."""
        rows = [row for row in self.data["warmup"] + self.rows if row["restart"]]
        if self.loader.get("persistent_workers") and not rows:
            return 0.0  # the first epoch's start is the only one that starts workers
        rows = rows or [self.data["first"]]
        extra = sum(row["wait"] - self.ordinary_wait for row in rows)
        epochs = max(1, sum(row["new_epoch"] for row in rows))
        return max(0.0, extra / epochs / (self.data["epoch_steps"] or math.inf))

    @property
    def wait(self) -> float:
        return self.ordinary_wait + self.epoch_start

    @cached_property
    def restart(self) -> float:
        """The part of that which is gone when the loader is timed alone with no worker to start."""
        if not self.workers or self.loader["persistent_workers"]:
            return 0.0
        own, worker = self.data.get("in_process"), self.data.get("in_a_worker")
        if not (own and worker):
            return self.epoch_start
        loading = max(0.0, own["start_seconds"] - self.ordinary_wait)
        return max(0.0, self.epoch_start - loading / (self.data["epoch_steps"] or math.inf))

    @property
    def recompiles(self) -> int:
        return self.data["rows"][-1]["compiles"] - self.data["first"]["compiles"]

    @cached_property
    def compiling(self) -> float:
        rows = [self.data["first"], *self.data["warmup"], *self.data["rows"]]
        pairs = zip(rows, rows[1:], strict=False)
        extra = [b["step"] - self.step for a, b in pairs if b["compiles"] > a["compiles"]]
        # One recompilation is how torch.compile learns that a size varies, and is warm-up.
        return max(0.0, sum(extra)) / (len(rows) - 1) if len(extra) > 1 else 0.0

    @property
    def total(self) -> float:
        return self.wait + self.step + self.compiling

    @cached_property
    def replayed(self) -> float:
        return statistics.fmean(first for first, _ in self.data["sights"])

    @property
    def quiet_step(self) -> float:
        """The step with no loader at work beside it."""
        # A progress bar has a thread too, so a DataLoader with no workers needs more evidence.
        beside = self.workers or not self.loader or self.data["lines"].get("thread")
        if not (beside and self.data["background"]):
            return self.step
        return self.step - min(max(0.0, self.step - self.replayed), self.loading + self.restart)

    @property
    def loading(self) -> float:
        """The most that a loader could take from a step: twice the processor time that it uses."""
        own = self.data.get("in_process")
        return 2 * own["cpu_seconds"] * self.data["batches_a_step"] if own else math.inf

    @cached_property
    def planning(self) -> float:
        """What a step gains when the very same one has just run."""
        gains = [(first - again) / self.replayed for first, again in self.data["sights"]]
        error = statistics.stdev(gains) / math.sqrt(len(gains)) if len(gains) > 2 else 0.15
        gain = statistics.fmean(gains)
        # Where the batches are all of one shape, a small gain is more likely a warm cache.
        least = 0.0 if self.distinct_shapes > 2 else 0.2
        return gain * self.quiet_step if gain > max(SURE * error, least) else 0.0

    @property
    def distinct_shapes(self) -> int:
        return len({row["shapes"] for row in self.data["rows"]})

    def speed(self, variant: str) -> float:
        """Return a replayed step's time under a change, over its time without."""
        variants = self.data["variants"]
        if variant not in variants:
            return 1.0
        usual = variants["as it is"]
        if variant.startswith("threads="):  # changing the count may upset the next turn's threads
            usual = min(usual, (1 + DRIFT[False]) * self.replayed)
        return variants[variant] / usual

    @property
    def thread_counts(self) -> list[int]:
        return [int(name[8:]) for name in self.data["variants"] if name.startswith("threads=")]

    @cached_property
    def crowding(self) -> float:
        """What the step loses to a loader that runs beside it."""
        return self.beyond_drift(min(self.step - self.quiet_step, self.loading))

    def beyond_drift(self, lost: float) -> float:
        return lost if lost > DRIFT[self.data["on_gpu"]] * self.total else 0.0

    def apart(self, name: str) -> float:
        """Return the seconds of validation or of checkpoints over all the steps that were timed."""
        return sum(row[name] for row in self.data["warmup"] + self.data["rows"])


def causes(seen: Seen) -> list[Json]:
    """Return each cause with a share worth fixing, largest first; or else `compute`."""
    data = seen.data
    threads = 1 if data["on_gpu"] and data["threads"] <= data["cores"] else data["threads"]
    too_many = threads + seen.workers > data["cores"] and threads > 1
    # Many workers on few cores take turns with the step; that is still the input's cost.
    fastest = min([1.0, *(seen.speed(f"threads={n}") for n in seen.thread_counts)])
    spinning = seen.quiet_step * (1 - fastest) if threads > data["cores"] else 0.0
    saved = seen.wait + seen.step - seen.replayed + DRIFT[data["on_gpu"]] * seen.total
    waiting = min(seen.wait, max(saved, 0.0))
    restart = min(seen.restart, waiting)
    seconds = {
        "input": waiting - restart + (0.0 if too_many else seen.crowding),
        # Ending workers, and copying pages after a fork, fall within steps.
        "restart": restart + seen.beyond_drift(seen.step - seen.quiet_step - seen.loading),
        "shapes": seen.planning + seen.compiling,
        "threads": spinning + (seen.crowding if too_many else 0.0),
        "sync": seen.quiet_step * (seen.speed("on the device") - seen.speed("without syncs")),
        "transfer": seen.quiet_step * (1 - seen.speed("on the device")),
    }
    shares = {kind: min(1.0, lost / seen.total) for kind, lost in seconds.items()}
    shares = {kind: share for kind, share in shares.items() if share >= SMALLEST_SHARE}
    found = [_cause(seen, kind, share) for kind, share in shares.items()] or [compute(seen)]
    return sorted(found, key=lambda cause: -cause["share"])


def compute(seen: Seen) -> Json:
    return _cause(seen, "compute", (seen.quiet_step - seen.planning) / seen.total)


def _cause(seen: Seen, kind: str, share: float) -> Json:
    where, evidence = _where(seen, kind), _evidence(seen, kind)
    made_at = seen.loader.get("made_at")
    if kind == "input" and made_at and where and where.endswith(LIBRARY):
        evidence += f" The time is spent in {where.removesuffix(LIBRARY)}, for that DataLoader."
        where = made_at
    return {"kind": kind, "share": share, "where": where, "evidence": evidence}


def _where(seen: Seen, kind: str) -> str | None:
    lines, made_at = seen.data["lines"], seen.loader.get("made_at")
    if kind == "input":
        own = seen.data.get("in_process")
        if not seen.workers:
            return _busiest(lines.get("thread") or lines.get("wait")) or made_at
        # If the batches are cheap to make, the wait is for passing them between processes.
        costly = not own or sum(own["seconds"]) / len(own["seconds"]) > seen.ordinary_wait / 2
        return (costly and _busiest(lines.get("worker"))) or made_at
    if kind == "restart":
        users = {line: s for line, s in lines.get("restart", {}).items() if LIBRARY not in line}
        return _busiest(users) or made_at
    if kind == "threads" and (place := seen.data["threads_set_at"] or made_at):
        return place
    return _busiest(lines.get(kind) or lines.get("step"))


def _busiest(lines: dict[str, float] | None) -> str | None:
    """Return the busiest line of the busiest function."""
    if not lines:
        return None

    def function(line: str) -> tuple[str, str]:
        file, _, rest = line.rpartition(":")
        return file, rest.partition(" ")[2]

    functions: Counter[tuple[str, str]] = Counter()
    for line, seconds in lines.items():
        functions[function(line)] += seconds  # type: ignore[assignment]
    return max(lines, key=lambda line: (functions[function(line)], lines[line]))


def _evidence(seen: Seen, kind: str) -> str:
    data = seen.data
    replayed = (
        f"On replayed batches, a step took {seen.replayed / (seen.wait + seen.step):.2f}× the time"
    )
    if kind == "shapes":
        again = statistics.fmean(again for _, again in data["sights"]) / seen.replayed
        compiled = f", and {seen.recompiles} recompiles" if seen.recompiles else ""
        return (
            f"{seen.distinct_shapes} batch shapes in {len(data['rows'])} steps{compiled}. "
            f"A step run again on the same shapes took {again:.2f}× the time."
        )
    if kind == "threads":
        tried = "".join(
            f"; on {n} thread(s), {seen.speed(f'threads={n}'):.2f}× that"
            for n in seen.thread_counts
        )
        busy = f"{data['threads']} threads and {seen.workers} workers share {data['cores']} cores"
        return f"{busy}. {replayed}{tried}."
    if kind == "sync":
        ratio = seen.speed("without syncs") / seen.speed("on the device")
        return f"With no value read back, a replayed step took {ratio:.2f}× the time."
    if kind == "transfer":
        ratio = seen.speed("on the device")
        return f"With its batch on the device, a step took {ratio:.2f}× the time."
    if kind == "restart":
        each = seen.restart * data["epoch_steps"]
        return f"Workers start every {data['epoch_steps']} steps, for {each:.2g} s. {replayed}."
    return f"{replayed}."
