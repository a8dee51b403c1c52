"""Run a workload's `build` function: import its file, call it, and loop over its batches."""

import importlib.util
import os
import sys
from typing import Any, Callable

from slowbook.worker import patching
from slowbook.worker.batches import PLAIN_TYPES, leading_dimension, seed_all, seed_on_import
from slowbook.worker.events import announce
from slowbook.worker.machine import devices
from slowbook.worker.process import imports
from slowbook.worker.process.failures import BadSetting, Misuse
from slowbook.worker.process.job import Job, JobSpec, Runner
from slowbook.worker.recorder import Recorder, Routine, TimedIterator
from slowbook.worker.settings import bind

SHAPE = "build(device, **settings) must return (batches, step) or (batches, step, size)."
_ENDED = object()


class BuildRunner(Runner):
    """Runs the steps of a workload that is defined by a `build` function."""

    step: Callable[[Any], Any]

    def __init__(self, job: Job) -> None:
        self._job = job

    def run(self, routine: Routine) -> None:
        """Import the workload's file, call its `build` function, and run its steps.

        The generator `routine` is resumed after each step, and the steps stop when it returns.
        """
        recorder, start = self._job.recorder, self._job.start
        self._job.before_users_code([str(value) for value in start.settings.values()])
        seed_on_import(start.seed)
        module = self._load()
        patching.after_import("torch", self._connect)  # the file may have chosen the visible GPUs
        batches, self.step, recorder.size = _build(module, start)
        if start.device != "cpu" or self._job.needs_torch:
            import torch  # noqa: F401
        self._job.apply_overrides()
        loop(recorder, batches, self.step, routine)

    def _load(self) -> Any:
        """Import the file that defines the workload's `build` function, and return the module."""
        return _load_file(self._job.start.target.path)

    def _connect(self) -> None:
        """Select the device, once torch has been imported."""
        self._job.recorder.device = devices.connect(self._job.start.device, make_current=True)


def loop(recorder: Recorder, batches: Any, step: Callable[[Any], Any], routine: Routine) -> Any:
    """Call `step` on each batch until the generator `routine` returns, and return its result.

    Each step is timed, and its record is sent to `routine`. The batches restart when they run out.
    """
    iterator: Any = iter(())
    ended: Any = None
    while True:
        try:
            routine.send(ended)
        except StopIteration as stop:
            return stop.value
        batch = next(iterator, _ENDED)
        if batch is _ENDED:
            iterator = TimedIterator(recorder, batches, lambda: iter(batches), training=True)
            batch = _first_batch(iterator, recorder.count)
        returned, signals = step(batch), None
        # Plain values only: reading a tensor would make the host wait for the device.
        if isinstance(returned, dict):
            signals = {str(k): v for k, v in returned.items() if type(v) in PLAIN_TYPES}
        announce(recorder.events.step_returns, returned)
        batch = returned = None  # free them within the step that they belong to
        ended = recorder.end_step(signals)


def _first_batch(iterator: Any, steps_so_far: int) -> Any:
    """Return the first batch of an epoch, or raise if there is none."""
    for batch in iterator:
        return batch
    raise Misuse(
        "The batches ran out and could not be iterated again. Return a list, a DataLoader"
        " or an object with __iter__, not a generator that ends."
        if steps_so_far
        else "The batches are empty. Check the dataset's length against the batch size."
    )


def _build(module: Any, start: JobSpec) -> Any:
    """Call the workload's `build` function. Return its batches, step function and size function."""
    path, function = start.target.path, str(start.target.function)
    where = "{}() in {}".format(function, os.path.basename(path))
    builder = getattr(module, function, None)
    if not callable(builder):
        raise BadSetting("There is no {}. {}".format(where, SHAPE))
    settings = bind(builder, start.settings, where)
    seed_all(start.seed)  # again, since importing the file may have drawn random numbers
    built = builder(start.device, **settings)
    if not (isinstance(built, (tuple, list)) and len(built) in (2, 3)):
        raise Misuse("{} returned one {}. {}".format(where, type(built).__name__, SHAPE))
    iterable = hasattr(built[0], "__iter__") or hasattr(built[0], "__getitem__")
    if not (iterable and all(callable(item) for item in built[1:])):
        kinds = ", ".join(type(item).__name__ for item in built)
        raise Misuse("{} returned ({}). {}".format(where, kinds, SHAPE))
    return built[0], built[1], built[2] if len(built) == 3 else leading_dimension


def _load_file(path: str) -> Any:
    """Import a Python file as a module, from its source."""
    folder, filename = os.path.split(path)
    name = os.path.splitext(filename)[0]
    sys.path.insert(0, folder)
    imports.unload_shadowing_modules()
    sys.argv = [path]
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    # Under its own name, so that loader workers can unpickle its classes.
    sys.modules.setdefault(name, module)
    # Never from cached bytecode, which can miss an edit made within the same second.
    exec(compile(spec.loader.get_data(path), path, "exec"), module.__dict__)
    return module
