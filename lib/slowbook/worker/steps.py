"""Steps that someone else's loop runs. We see each fetch, and are told when a step ends.

What wants steps is a generator, which waits for each with `row = yield`.
"""

import multiprocessing
import resource
import sys
import threading
import time
import weakref
from typing import Any, Callable, Dict, Generator, List, Optional

from .devices import Device
from .loop import HEARTBEAT_SECONDS
from .workload import leading_dimension, tensors

Row = Dict[str, Any]
Routine = Generator[None, Row, Any]


class Pass:
    """What is known of one pass over a loader. It may outlive the iterator."""

    def __init__(self, loader: Any, iterator: Any) -> None:
        self.loader, self._iterator = loader, weakref.ref(iterator)
        self.training = self.ended = self.without_gradients = False
        self.count, self.waited = 0, 0.0

    def could_be_training(self) -> bool:
        return not (self.ended or self.without_gradients or self._iterator() is None)


class Followed:
    """Stands in for a loader's iterator."""

    def __init__(self, steps: "Steps", loader: Any, begin: Callable[[], Any]) -> None:
        self._steps, self._begin, self._real = steps, begin, None
        self.known = Pass(loader, self)
        if not self._fed():  # or its workers would disturb the replay
            self._real = steps._fetch(self.known, begin, is_batch=False)

    def __iter__(self) -> "Followed":
        return self

    def __len__(self) -> int:
        return len(self.known.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __next__(self) -> Any:
        return self._steps._fetch(self.known, self._from_feed if self._fed() else self._next)

    def _fed(self) -> bool:
        return self._steps.feed is not None and self.known.loader is self._steps.loader

    def _next(self) -> Any:
        self._real = self._begin() if self._real is None else self._real
        return next(self._real)

    def _from_feed(self) -> Any:
        if self.known.count == length(self.known.loader):  # schedules count on the epoch's length
            raise StopIteration
        return self._steps.feed(self._next_of_any_epoch)  # type: ignore[misc]

    def _next_of_any_epoch(self) -> Any:
        try:
            return self._next()
        except StopIteration:
            self._real = None
            return self._next()


class Steps:
    def __init__(self, device: Device, heartbeat: Callable[[], None]) -> None:
        self.device, self._heartbeat, self.clock = device, heartbeat, time.perf_counter
        self.size: Callable[[Any], float] = leading_dimension
        self.feed: Optional[Callable[[Callable[[], Any]], Any]] = None  # gives batches instead
        self.loader: Any = None  # of the training loaders, the one that is waited for most
        self.waiting = self.background = self.dataset_is_changed = False
        self.batches_a_step, self.epoch = 1, -1
        self.saves: List[Any] = []  # each one's start and end
        self._fetches: List[Row] = []
        self._epoch_starts: List[int] = []
        self._count, self._dataset_state = 0, None
        self._began = self._last_heartbeat = self.clock()

    def follow(self, loader: Any, begin: Callable[[], Any]) -> Any:
        if self.waiting or threading.current_thread() is not threading.main_thread():
            return begin()  # it feeds another loader
        if loader is self.loader and self._dataset_state is not None:
            self.dataset_is_changed |= self._dataset_state != _plain_state(loader)
        return Followed(self, loader, begin)

    def trained(self) -> bool:
        """Note a backward pass. Return whether a training batch has come since the last step."""
        passes = [fetch["pass"] for fetch in self._fetches if fetch["is_batch"]]
        for each in [each for each in passes if each.could_be_training()] or passes[-1:]:
            each.training = True
        return bool(passes)

    def end_step(self) -> Row:
        now = self.clock()
        training = [fetch for fetch in self._fetches if self._is_training(fetch)]
        batches = [fetch for fetch in training if fetch["is_batch"]]
        # Validation runs from one of its fetches to whatever is fetched next.
        ends = [fetch["asked"] for fetch in self._fetches[1:]] + [now]
        validation = sum(
            end - fetch["asked"] - self._saving(fetch["asked"], end)
            for fetch, end in zip(self._fetches, ends)
            if not self._is_training(fetch) and end != now
        )
        wait = sum(fetch["seconds"] for fetch in training)
        checkpoint = self._saving(self._began, now)
        if batches:
            self.loader = max((fetch["pass"] for fetch in batches), key=lambda p: p.waited).loader
        own = [fetch for fetch in batches if fetch["pass"].loader is self.loader]
        self.batches_a_step = max(self.batches_a_step, len(own)) if self._count > 1 else len(own)
        new_epoch = any(fetch["restart"] for fetch in own)
        self.epoch += new_epoch
        self._epoch_starts = (self._epoch_starts + [self._count] * new_epoch)[-2:]
        row = {
            "start": self._began,
            "wait": wait,
            "restart": sum(fetch["seconds"] for fetch in training if fetch["restart"]),
            "step": max(0.0, now - self._began - wait - validation - checkpoint),
            "validation": validation,
            "checkpoint": checkpoint,
            "size": sum(fetch["size"] for fetch in own),
            "shapes": hash(tuple(fetch["shapes"] for fetch in batches)),
            "epoch": self.epoch,
            "new_epoch": new_epoch,
            "compiles": _compiles(),
        }
        self._count += 1
        self._fetches, self.saves, self._began = [], [], now
        self.beat()
        return row

    def epoch_steps(self) -> Optional[int]:
        if len(self._epoch_starts) == 2 and not length(self.loader):
            return self._epoch_starts[1] - self._epoch_starts[0]
        if self.epoch >= self._count - 1 > 2:  # a new iterator for every step
            return 1
        return -(-(length(self.loader) or 0) // max(self.batches_a_step, 1)) or None

    def rows(
        self, steps: int, seconds: float = 0.0, limit_seconds: float = float("inf")
    ) -> Routine:
        """Wait for at least `steps` steps and `seconds`, with the device idle at both ends."""
        rows: List[Row] = []
        spent = 0.0
        self.device.synchronize()
        self._began = self.clock()
        while (len(rows) < steps or spent < seconds) and spent < limit_seconds:
            rows.append((yield))
            spent += rows[-1]["wait"] + rows[-1]["step"]
        self.device.synchronize()
        rows[-1]["step"] += self.clock() - self._began
        self.background |= threading.active_count() > 1 or bool(multiprocessing.active_children())
        return rows

    def window(self, watch: bool = False, **amounts: Any) -> Routine:
        """Return what `Loop.window` does. Validation and checkpoints are left out of it."""
        before = resource.getrusage(resource.RUSAGE_SELF)
        rows = yield from self.rows(**amounts)
        after = resource.getrusage(resource.RUSAGE_SELF)
        apart = ("validation", "checkpoint")
        return {
            "seconds": sum(row["wait"] + row["step"] for row in rows),
            **{name: [row[name] for row in rows] for name in ("start", "size", "epoch")},
            **{name + "_seconds": [row[name] for row in rows] for name in ("wait", "step")},
            "device_seconds": [None] * len(rows),
            "signals": [{name + "_seconds": row[name] for name in apart} for row in rows],
            "page_faults": after.ru_minflt + after.ru_majflt - before.ru_minflt - before.ru_majflt,
            "system_seconds": after.ru_stime - before.ru_stime,
            "sensors": self.device.sensors(),
        }

    def beat(self) -> None:
        if self.clock() - self._last_heartbeat > HEARTBEAT_SECONDS:
            self._heartbeat()
            self._last_heartbeat = self.clock()

    def _fetch(self, known: Pass, produce: Callable[[], Any], is_batch: bool = True) -> Any:
        fetch: Row = {"pass": known, "asked": self.clock(), "is_batch": False, "restart": True}
        self.waiting = True
        try:
            try:
                batch = produce()
            finally:
                fetch["seconds"] = self.clock() - fetch["asked"]
            if is_batch:
                shapes = tuple(tuple(tensor.shape) for tensor in tensors(batch))
                fetch.update(is_batch=True, restart=not known.count, shapes=shapes)
                fetch["size"] = float(self.size(batch))
                known.count += 1
                known.without_gradients |= not sys.modules["torch"].is_grad_enabled()
            return batch
        except StopIteration:
            known.ended = True
            raise
        finally:
            if known.loader is self.loader and (known.ended or known.count == length(known.loader)):
                self._dataset_state = _plain_state(known.loader)
            self.waiting = False
            known.waited += fetch["seconds"]
            self._fetches.append(fetch)
            self.beat()

    def _is_training(self, fetch: Row) -> bool:
        known = fetch["pass"]
        return known.training or (not known.count and known.loader is self.loader)

    def _saving(self, start: float, end: float) -> float:
        return sum(max(0.0, min(end, last) - max(start, first)) for first, last in self.saves)


def length(loader: Any) -> Optional[int]:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _plain_state(loader: Any) -> Any:
    """What a job may set on its dataset between epochs, and a persistent worker would miss."""
    dataset = getattr(loader, "dataset", None)
    states: List[Row] = []
    while hasattr(dataset, "__dict__") and len(states) < 5:  # through Subset and the like
        plain = (bool, int, float, str)
        states.append({n: v if type(v) in plain else id(v) for n, v in vars(dataset).items()})
        dataset = vars(dataset).get("dataset")
    return states


def _compiles() -> int:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return counters["stats"].get("unique_graphs", 0) if "stats" in counters else 0
