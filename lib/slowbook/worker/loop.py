"""The timed loop: fetch a batch, run a step, and note the clock around each."""

import multiprocessing
import resource
import threading
import time
from typing import Any, Callable, Dict, List, Optional

from .devices import Device
from .workload import Misuse

HEARTBEAT_SECONDS = 1.0
_PLAIN = (bool, int, float, str)
_ENDED = object()


class Loop:
    def __init__(
        self,
        batches: Any,
        step: Callable[[Any], Any],
        size: Callable[[Any], float],
        device: Device,
        heartbeat: Callable[[], None],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.batches, self.step, self.size = batches, step, size
        self.device, self.heartbeat, self.clock = device, heartbeat, clock
        self.background = False
        self._iterator: Any = iter(())
        self._epoch = -1
        self._steps_in_epoch = 0
        self._observed_epoch_steps: Optional[int] = None

    def next_batch(self) -> Any:
        batch = next(self._iterator, _ENDED)
        if batch is _ENDED:
            self._observed_epoch_steps = self._steps_in_epoch or None
            self._epoch += 1
            self._steps_in_epoch = 0
            self._iterator = iter(self.batches)
            batch = next(self._iterator, _ENDED)
        if batch is _ENDED:
            raise Misuse(
                "The batches ran out and could not be iterated again. Return a list, a DataLoader"
                " or an object with __iter__, not a generator that ends."
                if self._epoch
                else "The batches are empty. Check the dataset's length against the batch size."
            )
        self._steps_in_epoch += 1
        return batch

    def epoch_steps(self) -> Optional[int]:
        try:
            return self._observed_epoch_steps or len(self.batches)
        except (TypeError, NotImplementedError):
            return None

    def window(
        self,
        steps: int,
        seconds: float = 0.0,
        watch: bool = False,
        limit_seconds: float = float("inf"),
    ) -> Dict[str, Any]:
        """Run at least `steps` steps and at least `seconds`, with the device idle at both ends.

        `watch` looks for background threads and workers after each step. `limit_seconds` cuts
        the window short, between steps.
        """
        clock, device = self.clock, self.device
        rows: List[Any] = []
        device.synchronize()
        before = resource.getrusage(resource.RUSAGE_SELF)
        opened = now = last_heartbeat = clock()
        while (len(rows) < steps or now - opened < seconds) and now - opened < limit_seconds:
            asked = now
            batch = self.next_batch()
            received = clock()
            first_mark = device.mark()
            returned = self.step(batch)
            marks = first_mark, device.mark()
            # Plain values only: reading a tensor would make the host wait for the device.
            signals = None
            if isinstance(returned, dict):
                signals = {str(k): v for k, v in returned.items() if type(v) in _PLAIN}
            size = self.size(batch)
            batch = returned = None  # free them within the step that they belong to
            now = clock()
            rows.append((asked, received, now, marks, size, self._epoch, signals))
            if watch and (threading.active_count() > 1 or multiprocessing.active_children()):
                self.background = True
            if now - last_heartbeat > HEARTBEAT_SECONDS:
                self.heartbeat()
                last_heartbeat = now
        device.synchronize()
        closed = clock()
        after = resource.getrusage(resource.RUSAGE_SELF)
        sensors = device.sensors()  # first, before an idle device lowers its clocks
        starts, receipts, ends, marked, sizes, epochs, signalled = zip(*rows)
        return {
            "seconds": closed - opened,
            "start": starts,
            "wait_seconds": [b - a for a, b in zip(starts, receipts)],
            "step_seconds": [b - a for a, b in zip(receipts, ends)],
            "device_seconds": [device.seconds_between(*pair) for pair in marked],
            "size": [float(size) for size in sizes],
            "epoch": epochs,
            "signals": signalled,
            "page_faults": after.ru_minflt + after.ru_majflt - before.ru_minflt - before.ru_majflt,
            "system_seconds": after.ru_stime - before.ru_stime,
            "sensors": sensors,
        }
