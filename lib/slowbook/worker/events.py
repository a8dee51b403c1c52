"""The events in a measured process. To listen to one, add a function to its list."""

from typing import Any, Callable, List, Optional


class Events:
    def __init__(self) -> None:
        self.job_starts: List[Callable[[], object]] = []  # where a script's own time begins
        self.before_fetch: List[Callable[[], object]] = []
        # Called with the `LoaderPass` and the batch, which is None when iteration begins or ends.
        self.after_fetch: List[Callable[[Any, Any], object]] = []
        # These four come from torch, and only once an add-on has connected them.
        self.before_backward: List[Callable[[Any], object]] = []  # with the loss
        self.after_backward: List[Callable[[], object]] = []
        self.before_update: List[Callable[[Any], object]] = []  # with the optimizer
        self.after_update: List[Callable[[Any], object]] = []
        # These two come only in steps for which an add-on traces every torch call.
        self.before_model: List[Callable[[Any], object]] = []  # with the model's input
        self.after_torch_call: List[Callable[..., object]] = []  # with its function and arguments
        self.step_returns: List[Callable[[Any], object]] = []  # with what a `build`'s step returned
        self.after_step: List[Callable[[int], object]] = []  # with the number of steps so far
        self.job_ends: List[Callable[[Optional[BaseException]], object]] = []  # with its error


def announce(listeners: List[Any], *details: Any) -> None:
    """Call each of an event's callback functions with the arguments in `details`."""
    for listener in listeners:
        listener(*details)
