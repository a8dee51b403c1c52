"""Interventions: run the job's own step on stocked batches, with one thing changed at a time."""

import contextlib
import copy
import os
import random
import sys
import time
from typing import Any, Callable, Dict, Iterator, List

from . import facts, places
from .outside import Outside
from .steps import Routine, Steps
from .workload import tensors

BLOCK_STEPS = 3  # the first of each is dropped, as a framework may hold one batch ahead
MOST_BLOCKS, MOST_BYTES = 20, 512 << 20
ROUNDS = 5


class Replay:
    def __init__(self, steps: Steps, outside: Outside, seconds: float) -> None:
        self.steps, self.outside, self.seconds = steps, outside, seconds
        self.stock: List[Any] = []
        self.blocked: Dict[str, Dict[str, float]] = {"sync": {}, "transfer": {}}
        self._given = 0

    def take_stock(self, step_seconds: float) -> Routine:
        """Fetch the job's next batches, and let its loader fill up and fall idle."""
        block = BLOCK_STEPS * self.steps.batches_a_step
        blocks = min(MOST_BLOCKS, max(1, int(self.seconds / BLOCK_STEPS / step_seconds)))

        def stocking(fetch: Callable[[], Any]) -> Any:
            size = 0
            while not self.stock or (len(self.stock) < blocks * block and size < MOST_BYTES):
                self.stock += [_copied(fetch(), _clone) for _ in range(block)]
                size += sum(getattr(t, "nbytes", 0) for t in tensors(self.stock[-block:]))
                self.steps.beat()
            _wait_for_quiet(self.seconds)
            self._feed(self.stock[-1:])
            return fetch()

        self.steps.feed = stocking
        while not self.stock:
            yield

    def sights(self) -> Routine:
        """Return the times of steps on new batches, each with that of the very same step again."""
        block, pairs = BLOCK_STEPS * self.steps.batches_a_step, []
        for first in range(0, len(self.stock), block):
            times, state = [], _random_state()
            for _ in range(2):
                _set_random_state(state)  # a step may draw its own sizes
                self._feed(self.stock[first : first + block])
                yield from self.steps.rows(1)
                rows = yield from self.steps.rows(BLOCK_STEPS - 1)
                times.append(sum(row["step"] for row in rows) / len(rows))
            pairs.append(times)
        return pairs

    def variants(self, thread_counts: List[int]) -> Routine:
        """Return the time of a step on one batch: as it is, and under each change, in turns."""
        import torch

        on_gpu = self.steps.device.type == "cuda"
        sizes = sorted(self.stock, key=lambda batch: [tuple(t.shape) for t in tensors(batch)])
        usual = sizes[len(sizes) // 2]
        threads = torch.get_num_threads()
        cases: Dict[str, Any] = {"as it is": (usual, threads)}
        cases.update({"threads={}".format(count): (usual, count) for count in thread_counts})
        if on_gpu:
            device = "cuda:{}".format(getattr(self.steps.device, "index", 0))
            cases["on the device"] = _copied(usual, lambda t: t.to(device)), threads
            cases["pinned"] = _copied(usual, lambda t: t if t.is_cuda else t.pin_memory()), threads
            # On the device too, since a blocking copy would synchronize in their place.
            cases["without syncs"] = cases["on the device"]
        times: Dict[str, List[float]] = {name: [] for name in cases}
        began = self.steps.clock()
        for number in range(ROUNDS if len(cases) > 1 else 0):
            if number and self.steps.clock() - began > 2 * self.seconds:
                break
            for name, (batch, count) in cases.items():
                self.outside.set_threads(count)
                if count < threads and threads > facts.usable_cores():
                    _wait_for_quiet(0.5)  # the threads that are left over spin for a while
                self._feed([batch])
                with self._calls_watched(name) if on_gpu else contextlib.ExitStack():
                    yield from self.steps.rows(1, self.seconds / 25)
                    rows = yield from self.steps.rows(4 if on_gpu else 1, self.seconds / 40)
                times[name].append(sum(row["step"] for row in rows) / len(rows))
        self.outside.set_threads(threads)
        self._feed([usual])
        return {name: sorted(each)[len(each) // 2] for name, each in times.items() if each}

    def _feed(self, batches: List[Any]) -> None:
        # A step may change its batch in place. On a GPU it works on a copy already.
        fresh = _clone if self.steps.device.type == "cpu" else lambda tensor: tensor
        self._given = 0

        def feed(fetch: Callable[[], Any]) -> Any:
            self._given += 1
            return _copied(batches[(self._given - 1) % len(batches)], fresh)

        self.steps.feed = feed

    @contextlib.contextmanager
    def _calls_watched(self, case: str) -> Iterator[None]:
        """Note the lines at which the host waits. Without syncs, each repeats its first answer."""
        import torch

        answers: Dict[Any, Any] = {}

        def watched(kind: str, original: Any) -> Any:
            def call(tensor: Any, *arguments: Any, **options: Any) -> Any:
                if tensor.is_cuda != (kind == "sync"):
                    return original(tensor, *arguments, **options)
                frame = sys._getframe(1)
                key = frame.f_code, frame.f_lasti, tuple(tensor.shape)
                if case != "without syncs" or kind != "sync" or key not in answers:
                    began = self.steps.clock()
                    answers[key] = original(tensor, *arguments, **options)
                    lines, line = self.blocked[kind], places.caller() or places.named(frame)
                    lines[line] = lines.get(line, 0.0) + self.steps.clock() - began
                return answers[key]

            return call

        kinds = dict.fromkeys(("item", "tolist", "cpu", "__float__"), "sync")
        kinds.update(to="transfer", cuda="transfer")
        originals = {name: getattr(torch.Tensor, name) for name in kinds}
        for name, original in originals.items():
            setattr(torch.Tensor, name, watched(kinds[name], original))
        yield
        for name, original in originals.items():
            setattr(torch.Tensor, name, original)


def _clone(tensor: Any) -> Any:
    return tensor.clone()


def _copied(batch: Any, convert: Callable[[Any], Any]) -> Any:
    """Return the batch in new containers, with each tensor converted."""
    converted = {id(t): convert(t) for t in tensors(batch) if hasattr(t, "clone")}
    try:
        return copy.deepcopy(batch, converted)
    except Exception:
        return batch


def _wait_for_quiet(longest_seconds: float) -> None:
    deadline, before = time.monotonic() + longest_seconds, -1.0
    while time.monotonic() < deadline:
        used = time.process_time() + facts.children_seconds(os.getpid())
        if used - before < 0.015:
            return
        before = used
        time.sleep(0.1)


def _random_state() -> List[Any]:
    numpy = sys.modules.get("numpy")
    return [
        random.getstate(),
        sys.modules["torch"].get_rng_state(),
        numpy and numpy.random.get_state(),
    ]


def _set_random_state(state: List[Any]) -> None:
    random.setstate(state[0])
    sys.modules["torch"].set_rng_state(state[1])
    if state[2]:
        sys.modules["numpy"].random.set_state(state[2])
