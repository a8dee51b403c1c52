"""The base class of probes."""

from typing import Any

from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.replay import Replay


class Probe:
    """Collects one field of `Evidence`.

    If it fails, it is left out and named, and the rest go on.
    """

    replays = False  # whether `look` needs batches that were loaded beforehand, and the loader idle
    least_steps = 0  # that `look` always takes

    def __init__(self, replay: Replay) -> None:
        self.replay = replay

    def watch(self, live: LiveJob) -> None:
        """Install any hooks that the probe needs, before the user's code runs."""

    def on_timed_step(self, live: LiveJob) -> None:
        """Called after each timed step."""

    def on_call(self, function: Any, arguments: Any, options: Any) -> None:
        """Called after each call of torch, in the few steps that are followed."""

    def on_model_input(self, given: Any) -> None:
        """Called before each call of a model, in those steps."""

    def look(self, live: LiveJob) -> Routine:
        """Run steps, with `yield from`, and return its field of `Evidence`, or None."""
        yield from ()
        return self.read(live)

    def read(self, live: LiveJob) -> Any:
        """Return the probe's evidence.

        A probe that needs no more steps has this in place of `look`.
        """
        raise NotImplementedError
