"""Look for work that is done again on the same inputs: calls, a sequence's start, and samples."""

import contextlib
import functools
import inspect
import itertools
import random
import sys
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from slowbook.records.location import Location
from slowbook.worker import models, stacks
from slowbook.worker.batches import leaves, length, tensors
from slowbook.worker.overrides import changed_copy
from slowbook.worker.process import identity
from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside import remembering
from slowbook_diagnose.profile.inside.evidence import Prefix, RepeatedCall, SteadySamples
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.probes.probe import Probe
from slowbook_diagnose.profile.inside.remembering import value_key
from slowbook_diagnose.profile.inside.sampler import Code, real_code
from slowbook_diagnose.training.inside.randomness import state_digest

LEAST_SHARE = 0.05  # of the time, in a function that is worth watching
MOST_FUNCTIONS, WATCHED_STEPS, MOST_CALLS = 12, 3, 300
NEW_IN_A_ROW = 40  # calls with new inputs, after which a function is no longer watched
MOSTLY = 0.8  # of the calls after the first step, that must be repeats
SAMPLES_TRIED = 48
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class CallHistory:
    """The calls of one function or module, from one line."""

    def __init__(self, name: str, defined_at: Location | None) -> None:
        self.name, self.defined_at, self.is_pure = name, defined_at, True
        self.results: dict[Hashable, Hashable] = {}  # by the inputs
        self.count = self.later = self.repeats = self.new_in_a_row = 0
        self.seconds = 0.0  # the total of the calls after the first step

    @property
    def is_watched(self) -> bool:
        """Whether this function's inputs are still worth fingerprinting."""
        return self.is_pure and self.new_in_a_row < NEW_IN_A_ROW and self.count < MOST_CALLS

    def note(self, inputs: Hashable, result: Any, step: int) -> None:
        """Record one call, and whether equal inputs have always given an equal result."""
        held = list(tensors(result))
        # A result that the backward pass goes through cannot be kept.
        is_a_value = bool(held) or type(result) in (int, float, str)
        self.is_pure &= is_a_value and not any(getattr(t, "requires_grad", False) for t in held)
        if not self.is_pure:
            return
        is_new, marked = inputs not in self.results, value_key(result)
        self.is_pure = self.results.setdefault(inputs, marked) == marked
        self.count += 1
        self.new_in_a_row = self.new_in_a_row + 1 if is_new else 0
        if step:
            self.later += 1
            if not is_new:
                self.repeats += 1


class RepeatedCalls(Probe):
    """Finds a slow function or module that is called again with the same inputs."""

    least_steps = WATCHED_STEPS

    def look(self, live: LiveJob) -> Routine:
        """Return the costliest call that is repeated with the same inputs and the same result.

        The slow functions and modules are watched for three steps.
        """
        if not live.timeline.operations:  # a compiled job would be compiled again
            return None
        self._live, self._first, self._ours = live, live.recorder.count, 0.0
        self._calls: dict[tuple[Any, Location], CallHistory] = {}
        self._is_noting = False  # what we call meanwhile may be one of the watched functions
        self._batches = 0  # that were made here, in place of the loader's workers

        def calling(method: Any, module: Any, arguments: Any, options: Any) -> Any:
            """Call a module, and record the call if the user's code made it."""
            if not _is_called_by_the_user():
                return method(*arguments, **options)
            return self._call(id(module), type(module).__name__, None, method, arguments, options)

        with contextlib.ExitStack() as watching:
            watching.enter_context(models.module_calls_through(calling))
            watching.callback(remembering.forget_keys)
            for code in _hot_functions(live):
                at = stacks.location(code, code.co_firstlineno)
                wrapper = functools.partial(self._call, at, code.co_name, at)
                watching.enter_context(remembering.standing_in(code, wrapper))
            yield from live.steps(1)
            self._ours = 0.0
            steps = yield from live.steps(WATCHED_STEPS - 1)
            whole = sum(s.wait + s.step + s.validation for s in steps) - self._ours
            repeated_calls = self._largest(whole)
            if not repeated_calls and _waits_for_workers(live):
                repeated_calls = self._in_the_loader(live)
        return repeated_calls

    def _in_the_loader(self, live: LiveJob) -> RepeatedCall | None:
        """Load batches in this process, and return the costliest call repeated on equal inputs.

        Its share is multiplied by the share of the time that the job waits for batches.
        """
        self._calls, self._first = {}, live.recorder.count
        with contextlib.suppress(Exception):  # it may work only in a worker
            batches = iter(changed_copy(live.loader, num_workers=0, pin_memory=False))
            next(batches)
            self._batches, self._ours, began = 1, 0.0, live.recorder.clock()
            list(itertools.islice(batches, WATCHED_STEPS - 1))
            repeated_calls = self._largest(live.recorder.clock() - began - self._ours)
            return repeated_calls and repeated_calls._replace(
                share=repeated_calls.share * _waiting(live)
            )
        return None

    def _call(
        self, key: Any, name: str, at: Any, function: Any, arguments: Any, options: Any
    ) -> Any:
        """Call a watched function, and record its time, inputs and result."""
        clock, line = self._live.recorder.clock, stacks.caller()
        if self._is_noting or not (line and identity.is_training_thread()):
            return function(*arguments, **options)
        calls = self._calls.setdefault((key, line), CallHistory(name, at))
        step = self._live.recorder.count - self._first + self._batches
        # It is watched again in each step, however many calls the last one had.
        is_watched = calls.is_watched or (calls.is_pure and step and calls.later < NEW_IN_A_ROW)
        self._is_noting, asked = True, clock()
        inputs = value_key([arguments, options]) if is_watched else None
        self._is_noting, began, ours = False, clock(), self._ours
        result = function(*arguments, **options)
        self._is_noting = True
        self._live.recorder.device.synchronize()
        ended = clock()
        if step:
            calls.seconds += ended - began - (self._ours - ours)
        if is_watched:
            calls.note(inputs, result, step)
        self._is_noting = False
        self._ours += began - asked + clock() - ended
        return result

    def _largest(self, whole: float) -> RepeatedCall | None:
        """Return the repeated call with the largest share of `whole` seconds."""
        repeated_calls = [
            RepeatedCall(
                calls.name,
                line,
                calls.defined_at,
                min(1.0, calls.seconds / whole * calls.repeats / calls.later),
                calls.count,
                len(calls.results),
            )
            for (_, line), calls in self._calls.items()
            # A call that the first step lacks is too rare for its share to be measured here.
            if calls.count > calls.later
            if whole > 0 and calls.is_pure and calls.repeats >= max(2, MOSTLY * calls.later)
        ]
        # A function of the user's is easier to change, so it is preferred
        # to a module that takes about as long.
        return max(
            repeated_calls,
            key=lambda repeated: repeated.share * (1.1 if repeated.defined_at else 1),
            default=None,
        )


def _waiting(live: LiveJob) -> float:
    """Return the share of the time that the job waits for batches."""
    waiting = sum(moment.seconds for moment in live.timeline.moments if moment.place.is_fetch)
    return waiting / (sum(moment.seconds for moment in live.timeline.moments) or 1)


def _waits_for_workers(live: LiveJob) -> bool:
    """Say whether the job spends noticeable time waiting for loader workers."""
    return bool(getattr(live.loader, "num_workers", 0)) and _waiting(live) >= LEAST_SHARE


def _is_called_by_the_user() -> bool:
    """Say whether the `nn.Module` that is being called was called directly by the user's code."""
    paths = (frame.f_code.co_filename for frame in stacks.frames(sys._getframe()))
    callers = (p for p in paths if not (p.startswith(stacks.OURS) or p.endswith("module.py")))
    return stacks.is_users_file(next(callers, "<none>"))


def _hot_functions(live: LiveJob) -> list[Any]:
    """Return the code objects of the user's slow functions, including those that load data."""
    seconds: dict[Code, float] = defaultdict(float)
    for sample in live.samples:
        for code in {code for code, _ in sample.stack if stacks.is_users(code)}:
            seconds[code] += sample.seconds
    least = LEAST_SHARE * sum(sample.seconds for sample in live.samples)
    hot = [real for code in seconds if seconds[code] >= least for real in real_code(code)]
    if _waits_for_workers(live):
        with contextlib.suppress(Exception), live.sampler.sampling() as samples:
            next(iter(changed_copy(live.loader, num_workers=0, pin_memory=False)))
        loading = {code for sample in samples for code, _ in sample.stack if stacks.is_users(code)}
        hot += [real for code in loading - seconds.keys() for real in real_code(code)]
    running = {frame.f_code for frame in stacks.frames(sys._getframe())}
    plain = [c for c in hot if c not in running and c.co_name[0] != "<"]
    return [code for code in plain if not code.co_flags & _SUSPENDS][:MOST_FUNCTIONS]


class Prefixes(Probe):
    """Finds a model that is given its last input again, with a little more at the end."""

    def watch(self, live: LiveJob) -> None:
        """Reset the remembered model inputs, before the job runs."""
        self._last: dict[Location | None, Any] = {}  # by line, as a job may call several models
        self._old: dict[Location | None, int] = defaultdict(int)
        self._all = 0

    def on_model_input(self, given: Any) -> None:
        """Count how much of a model's input repeats the previous input from the same line.

        Only an input that starts with the whole previous one counts, as in text generation.
        """
        import torch

        now = next((tensor for tensor in tensors(given) if isinstance(tensor, torch.Tensor)), None)
        line = stacks.caller()
        last, self._last[line] = self._last.get(line), now
        if now is None or last is None or now.dim() < 2 or now.is_sparse or torch.is_grad_enabled():
            return
        self._all += now.numel()
        for axis in (1, 0) if last.dim() == now.dim() else ():
            kept = last.shape[axis]
            if 1 < kept < now.shape[axis] and torch.equal(now.narrow(axis, 0, kept), last):
                self._old[line] += last.numel()

    def read(self, live: LiveJob) -> Prefix | None:
        """Return the line where a model is given the most input that it has just processed.

        Also return the share of the models' input that is repeated in this way.
        """
        self._last, old = {}, self._old
        return Prefix(max(old, key=old.__getitem__), sum(old.values()) / self._all) if old else None


class SteadySamplesProbe(Probe):
    """Checks whether a dataset's samples are the same each time, with no random draws."""

    def read(self, live: LiveJob) -> SteadySamples | None:
        """Fetch some dataset samples twice, and return their size and cost if they are the same.

        Return None if they differ, or if fetching them draws random numbers.
        """
        from torch.utils.data import IterableDataset

        dataset, clock = getattr(live.loader, "dataset", None), live.recorder.clock
        if isinstance(dataset, (IterableDataset, list)) or not (count := length(dataset)):
            return None
        assert dataset is not None
        indices = random.Random(0).sample(range(count), min(count, SAMPLES_TRIED))
        samples: list[Any] = []
        before, began = state_digest(), clock()
        try:
            while len(samples) < len(indices) and clock() - began < live.seconds / 10:
                samples.append(dataset[indices[len(samples)]])
            began, again = clock(), [dataset[index] for index in indices[: len(samples)]]
            making = (clock() - began) / len(samples)
            is_steady = value_key(samples) == value_key(again) and state_digest() == before
            began = clock()
            live.loader.collate_fn(again if live.loader.batch_sampler else again[0])
            collating = (clock() - began) / len(samples)
        except Exception:  # it may work only in a worker, or by other keys
            return None
        finally:
            remembering.forget_keys()
        if not (is_steady and making):
            return None
        size = sum(map(_bytes_of, leaves(samples))) / len(samples)
        return SteadySamples(count, size, making, making / (making + collating))


def _bytes_of(part: Any) -> int:
    """Return the memory that one part of a sample takes, with what Python and torch add to it."""
    if hasattr(part, "nbytes"):
        return part.nbytes + 500
    return sys.getsizeof(part) + len(getattr(part, "tobytes", bytes)())
