"""The base class of probes."""

from typing import Any

from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.replay import Replay


class Probe:
    """Takes one extra measurement of the running job, which fills one field of `Evidence`.

    A probe that fails is left out and named in the recording, and the other probes go on.
    """

    replays = False  # whether `look` needs batches that were loaded beforehand, and the loader idle
    least_steps = 0  # that `look` always takes

    def __init__(self, replay: Replay) -> None:
        self.replay = replay

    def watch(self, live: LiveJob) -> None:
        """Install any hooks that this measurement needs, before the user's code runs."""

    def on_timed_step(self, live: LiveJob) -> None:
        """Observe the job after each timed step. By default, do nothing."""

    def on_call(self, function: Any, arguments: Any, options: Any) -> None:
        """Observe a finished torch call, in the few steps whose calls are all recorded."""

    def on_model_input(self, given: Any) -> None:
        """Observe a model's input before the model runs, in the few steps that are recorded."""

    def look(self, live: LiveJob) -> Routine:
        """Take the measurement, and return its value for `Evidence`, or None.

        This is a generator, so that it can run the job's steps with `yield from`.
        """
        yield from ()
        return self.read(live)

    def read(self, live: LiveJob) -> Any:
        """Return the measurement from what has been observed, without running more steps.

        A subclass that needs no more steps overrides this in place of `look`.
        """
        raise NotImplementedError
