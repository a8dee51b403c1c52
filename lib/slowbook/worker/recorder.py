"""Record the time of each batch fetch and each step.

A script runs its own loop, so code that needs steps is written as a generator, which waits for each
with `step = yield`. The loop that runs a `build` function resumes the same generators.
"""

import multiprocessing
import resource
import sys
import threading
import time
import weakref
from collections import defaultdict
from typing import Any, Callable, Dict, Generator, List, Optional, Tuple

from slowbook.records.steps import Amount, Signals, Step, Window
from slowbook.worker.batches import leading_dimension, length
from slowbook.worker.events import Events, announce
from slowbook.worker.machine.devices import Device
from slowbook.worker.process import identity
from slowbook.worker.team import Team

HEARTBEAT_SECONDS = 1.0
Routine = Generator[None, Step, Any]


class LoaderPass:
    """The state of one iteration over a loader, such as an epoch. It may outlive the iterator."""

    def __init__(self, loader: Any, iterator: Any, training: bool) -> None:
        self.loader, self._iterator, self.training = loader, weakref.ref(iterator), training
        self.ended = self.without_gradients = False
        self.count, self.waited = 0, 0.0
        stated = getattr(loader, "batch_size", None)
        self.batch_size = stated if type(stated) is int else 0
        # An iterable dataset's loader changes what it does once it has been asked for its length.
        has_indices = getattr(loader, "_dataset_kind", None) == 0
        self.batches = length(loader) if self.batch_size and has_indices else None

    def could_be_training(self) -> bool:
        """Say whether the loader is still being iterated, and gave no batch under `no_grad`."""
        return not (self.ended or self.without_gradients or self._iterator() is None)


class Fetch:
    """The timing of one fetch from a loader. Slots make it quicker to create than a NamedTuple."""

    __slots__ = ("source", "asked", "seconds", "size", "is_first", "mark")

    def __init__(
        self, source: LoaderPass, asked: float, seconds: float, size: Optional[float], mark: Any
    ) -> None:
        self.source, self.asked, self.seconds, self.mark = source, asked, seconds, mark
        self.size = size  # 0 if it is unknown; None where an iterator was made or ran out
        self.is_first = source.count == 1


class TimedIterator:
    """Wraps a loader's iterator, and times each fetch."""

    def __init__(
        self, recorder: "Recorder", loader: Any, begin: Callable[[], Any], training: bool = False
    ) -> None:
        self._recorder, self._begin, self._real = recorder, begin, None
        self._pass = LoaderPass(loader, self, training)
        announce(recorder.events.before_fetch)
        if not self._is_replaced():  # or its workers would slow the steps on substitute batches
            self._real = recorder.fetch(self._pass, begin, is_batch=False)

    def __iter__(self) -> "TimedIterator":
        return self

    def __len__(self) -> int:
        return len(self._pass.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __next__(self) -> Any:
        if self._recorder.fetching:  # it feeds another loader
            return self._next()
        announce(self._recorder.events.before_fetch)
        return self._recorder.fetch(
            self._pass, self._from_feed if self._is_replaced() else self._next
        )

    def _is_replaced(self) -> bool:
        """Say whether this loader's batches are being replaced by the `Recorder.feed` function."""
        return self._recorder.feed is not None and self._pass.loader is self._recorder.loader

    def _next(self) -> Any:
        """Return the next batch from the loader's own iterator, creating the iterator if needed."""
        if self._real is None:
            self._real = self._begin()
        return next(self._real)

    def _from_feed(self) -> Any:
        """Return a substitute batch from `Recorder.feed`, ending the epoch at its usual length."""
        if self._pass.count == length(self._pass.loader):  # schedules count on the epoch's length
            self._recorder.fed_epoch_ended_at = self._recorder.count
            raise StopIteration
        return self._recorder.feed(self._next_of_any_epoch)

    def _next_of_any_epoch(self) -> Any:
        """Return the loader's real next batch, starting a new epoch if needed."""
        try:
            return self._next()
        except StopIteration:
            self._real = None
            return self._next()


class LazilyTimedIterator(TimedIterator):
    """Wraps a loader's iterator that was created outside the training thread.

    A fetch is timed only if the thread that makes it turns out to be the training thread.
    """

    def __init__(self, recorder: "Recorder", loader: Any, begin: Callable[[], Any]) -> None:
        self._recorder, self._begin, self._real = recorder, begin, begin()
        self._pass = LoaderPass(loader, self, False)

    def __next__(self) -> Any:
        if identity.is_training_thread():
            return super().__next__()
        self._pass.count += 1
        return self._next()


class Recorder:
    """Splits the job's time into steps, and each step into waiting, computing and pauses."""

    def __init__(self, device: Device, heartbeat: Callable[[], object]) -> None:
        self.device, self.heartbeat, self.clock = device, heartbeat, time.perf_counter
        self.team, self.events = Team(), Events()
        self.size: Callable[[Any], Optional[float]] = leading_dimension
        self.is_sized = True  # until a step's size is unknown, which is then recorded as 1
        self.input_size: Optional[float] = None  # the model's batch size, if there is no loader
        # `own_pace` is the job's normal step time. If it is set, a timed run takes no more steps
        # than the job normally would in that time. With `keeps_pace`, we also sleep, so that the
        # job never gets ahead of its normal schedule.
        self.own_pace, self.keeps_pace, self._first_step_at = 0.0, False, 0.0
        # If set, this function supplies the training batches. It is given a function that fetches a
        # real one.
        self.feed: Any = None
        self.fed_epoch_ended_at = -1  # the step count when an epoch from `feed` last ended
        self.times_pauses = False  # whether validation and saving count as part of their step
        self.fetching: Optional[LoaderPass] = None
        self.loader: Any = None  # of the training loaders, the one that is waited for most
        self.background = False
        self.count, self.epoch = 0, -1
        self.saves: List[Tuple[float, float]] = []  # each checkpoint's start and end times
        # Each validation's start and end times, if they are being recorded.
        self.validations: Optional[List[Tuple[float, float]]] = None
        self.began = self._last_heartbeat = self.clock()  # when this step began
        self._fetches: List[Fetch] = []
        self._epoch_starts: List[int] = []
        self._epoch_pass: Optional[LoaderPass] = (
            None  # the pass over a loader that began this epoch
        )
        self._steps_by_batches: Dict[int, int] = defaultdict(int)
        self._marks: Tuple[Any, Any] = (None, None)  # of the latest step

    def follow(self, loader: Any, begin: Callable[[], Any]) -> Any:
        """Call `begin` to create a loader's iterator, and wrap it so that each fetch is timed.

        An iterator that only feeds another loader is returned unwrapped.
        """
        if self.fetching or (self.count and not identity.is_training_thread()):
            return begin()  # it feeds another loader
        return (TimedIterator if identity.is_training_thread() else LazilyTimedIterator)(
            self, loader, begin
        )

    def fetch(self, source: LoaderPass, produce: Callable[[], Any], is_batch: bool = True) -> Any:
        """Call `produce` to fetch a batch or to create an iterator, and record its time."""
        batch = size = None
        self.fetching, asked = source, self.clock()
        try:
            try:
                produced = produce()
            finally:
                seconds = self.clock() - asked
            if is_batch:
                batch, size = produced, self._size_of(produced, source)
                source.count += 1
                if not (source.training or sys.modules["torch"].is_grad_enabled()):
                    source.without_gradients = True
            return produced
        except StopIteration:
            source.ended = True
            raise
        finally:
            self.fetching = None
            source.waited += seconds
            mark = self.device.mark()
            self._fetches.append(Fetch(source, asked, seconds, size, mark))
            announce(self.events.after_fetch, source, batch)
            self.beat()

    def note_training(self, infers: bool = False) -> bool:
        """Mark the loaders that fed the current step as training loaders. Say whether any did.

        Batches fetched under `no_grad` are ignored, unless `infers` says that the job only runs
        inference.
        """
        passes = [fetch.source for fetch in self._fetches if fetch.size is not None]
        if not infers:
            passes = [
                loader_pass
                for loader_pass in passes
                if loader_pass.training or not loader_pass.without_gradients
            ]
        for loader_pass in [
            loader_pass for loader_pass in passes if loader_pass.could_be_training()
        ] or passes[-1:]:
            loader_pass.training = True
        return bool(passes)

    def end_step(self, signals: Signals = None) -> Step:
        """End the current step, and return its time split into data wait, compute and pauses.

        The pauses are validation and saving checkpoints.
        """
        last_mark, now = self.device.mark(), self.clock()
        wait = restart = validation = size = 0.0
        batches: List[Fetch] = []
        validating_since, longest_wait = None, -1.0
        for fetch in self._fetches:
            # Validation runs from one of its fetches to whatever is fetched next.
            if validating_since is not None:
                saving = self._saving(validating_since, fetch.asked)
                validation += fetch.asked - validating_since - saving
                if self.validations is not None:
                    self.validations.append((validating_since, fetch.asked))
            source = fetch.source
            if not (source.training or (not source.count and source.loader is self.loader)):
                validating_since = fetch.asked
                continue
            validating_since, wait = None, wait + fetch.seconds
            if fetch.size is None or fetch.is_first:
                restart += fetch.seconds
            if fetch.size is not None:
                if source.waited > longest_wait:
                    self.loader, longest_wait = source.loader, source.waited
                batches.append(fetch)
        fetch_count, new_epoch = 0, False
        for fetch in batches:
            if fetch.source.loader is self.loader:
                fetch_count, size = fetch_count + 1, size + (fetch.size or 1)
                self.is_sized = self.is_sized and bool(fetch.size)
                if fetch.is_first and not self._interrupts_an_epoch(fetch.source, batches):
                    new_epoch, self._epoch_pass = True, fetch.source
        if not batches:
            size = self.input_size or float(self.loader is None)
            self.is_sized = self.is_sized and bool(self.input_size or self.loader is not None)
        if not self.count:  # step 1 is never timed, and a model's keyword arguments are not seen
            self.is_sized = self.is_sized or not batches
            self._first_step_at = time.monotonic()
        if new_epoch:
            self.epoch += 1
            self._epoch_starts = self._epoch_starts[-1:] + [self.count]
        self._steps_by_batches[fetch_count] += 1
        self._marks = (batches[0].mark if batches else self._marks[1]), last_mark
        start, checkpoint = self.began, self._saving(self.began, now) if self.saves else 0.0
        if self.times_pauses:
            validation = checkpoint = 0.0
        own_time = max(0.0, now - start - wait - validation - checkpoint)
        self.count += 1
        self._fetches, self.saves, self.began, self.input_size = [], [], now, None
        announce(self.events.after_step, self.count)
        epoch = self.epoch
        return Step(
            start, wait, restart, own_time, validation, checkpoint, size, epoch, new_epoch, signals
        )

    def _interrupts_an_epoch(self, source: LoaderPass, batches: List[Fetch]) -> bool:
        """Say whether the loader in `source` fed this step in the middle of another's epoch."""
        other = self._epoch_pass
        if other is None or other.loader is source.loader or not other.could_be_training():
            return False
        return all(fetch.source is not other for fetch in batches)

    @property
    def has_training_batches(self) -> bool:
        """Whether the current step has fetched from a training loader."""
        return any(fetch.source.training for fetch in self._fetches)

    @property
    def fetching_since(self) -> float:
        """The time at which the current step first fetched from a loader.

        Timing from there leaves out the job's start-up.
        """
        return self._fetches[0].asked

    @property
    def batches_a_step(self) -> int:
        """The usual number of batches in a step. A step that a GradScaler skips has more."""
        counts = self._steps_by_batches
        return max(counts, key=counts.__getitem__, default=1) or 1

    def epoch_steps(self) -> Optional[int]:
        """Return the number of steps in an epoch, or None if that is unknown."""
        if len(self._epoch_starts) == 2:
            return self._epoch_starts[1] - self._epoch_starts[0]
        return -(-(length(self.loader) or 0) // self.batches_a_step) or None

    def window(self, amount: Amount) -> Routine:
        """Time the job's next steps, synchronizing the device before and after them.

        This generator yields once for each step, until `amount` is reached. It returns the list of
        steps, and a `Window` of their measurements.
        """
        steps: List[Step] = []
        marks, spent, apart = [], 0.0, 0.0
        least_steps, least_seconds, limit_seconds, watch, most_steps = amount
        if self.own_pace:
            most_steps = min(most_steps, max(least_steps, least_seconds / self.own_pace))
        if self.own_pace and self.keeps_pace:
            self._wait_until(self._first_step_at + (self.count + most_steps - 1) * self.own_pace)
        self.device.synchronize()
        before = resource.getrusage(resource.RUSAGE_SELF)
        self._marks, self.began = (None, self.device.mark()), self.clock()
        while self.team.goes_on(
            (len(steps) < least_steps or spent < least_seconds)
            and spent + apart < limit_seconds
            and len(steps) < most_steps,
            most_steps - len(steps),
        ):
            step = yield
            steps.append(step)
            marks.append(self._marks)
            spent += step.wait + step.step
            apart += step.validation + step.checkpoint
            if watch:
                self._look_for_background()
            self.beat()
        self.device.synchronize()
        draining = self.clock() - self.began
        after = resource.getrusage(resource.RUSAGE_SELF)
        sensors = self.device.sensors()  # first, before an idle device lowers its clocks
        self._look_for_background()
        return steps, Window(
            seconds=spent + draining,
            start=[step.start for step in steps],
            wait_seconds=[step.wait for step in steps],
            step_seconds=[step.step for step in steps],
            device_seconds=[self.device.seconds_between(*pair) for pair in marks],
            size=[step.size for step in steps],
            epoch=[step.epoch for step in steps],
            signals=[step.signals for step in steps],
            page_faults=after.ru_minflt + after.ru_majflt - before.ru_minflt - before.ru_majflt,
            system_seconds=after.ru_stime - before.ru_stime,
            sensors=sensors,
        )

    def beat(self) -> None:
        """Tell slowbook that the job is alive, at most once a second."""
        if self.clock() - self._last_heartbeat > HEARTBEAT_SECONDS:
            self.heartbeat()
            self._last_heartbeat = self.clock()

    def _size_of(self, batch: Any, source: LoaderPass) -> float:
        """Return a batch's size.

        The DataLoader's `batch_size` is preferred to the batch's shape.
        """
        size = self.size(batch)
        if source.batch_size and self.size is leading_dimension:
            may_be_short = source.count + 1 >= (source.batches or 0)
            size = min(size, source.batch_size) if size and may_be_short else source.batch_size
        return float(size or 0)

    def _wait_until(self, moment: float) -> None:
        """Sleep until `time.monotonic()` reaches `moment`, while sending slowbook heartbeats."""
        while time.monotonic() < moment:
            time.sleep(max(0.0, min(moment - time.monotonic(), HEARTBEAT_SECONDS)))
            self.heartbeat()

    def _look_for_background(self) -> None:
        """Note whether the job has other threads or worker processes."""
        if threading.active_count() > 1 or multiprocessing.active_children():
            self.background = True

    def _saving(self, start: float, end: float) -> float:
        """Return the seconds between `start` and `end` that were spent saving checkpoints."""
        return sum(max(0.0, min(end, last) - max(start, first)) for first, last in self.saves)
