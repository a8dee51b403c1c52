"""Sample the stack in a full or dry run, for the lines of its start-up, validation and saving."""

import bisect
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from slowbook.worker import stacks
from slowbook.worker.process.job import Job
from slowbook_diagnose.profile.inside.phases import innermost, role
from slowbook_diagnose.profile.inside.sampler import Sample, Sampler, Stack
from slowbook_diagnose.profile.inside.timeline import IMPORTING, Moment, Place
from slowbook_diagnose.training.inside.outline import CHECKPOINT, STARTUP, VALIDATION


class Sampling(NamedTuple):
    def begin(self, job: Job) -> Callable[[], list[Moment]]:
        """Start sampling the job's stack, and return a function that reports the totals so far.

        The totals cover start-up, validation and checkpoints, by phase and source line.
        """
        sampling, recorder = Sampler(job.recorder).sampling(), job.recorder
        samples = sampling.__enter__()
        validations: list[tuple[float, float]] = []
        recorder.validations = validations

        def so_far(_kept_open: Any = sampling) -> list[Moment]:
            """Return the sampled time by phase and source line, up to the last finished step."""
            edges = [edge for span in validations for edge in span]
            return _moments(
                [sample for sample in samples[:] if sample.step < recorder.count], edges
            )

        return so_far


def _moments(samples: list[Sample], validation_edges: list[float]) -> list[Moment]:
    """Total the stack samples of start-up, validation and checkpoints, by phase and source line."""
    seconds: dict[tuple[Stack, str], float] = defaultdict(float)
    for sample in samples:
        is_validating = bisect.bisect(validation_edges, sample.seen_at) % 2
        phase = VALIDATION if is_validating else ""
        seconds[sample.stack, phase if sample.step else STARTUP] += sample.seconds
    updating = (s for s, _ in seconds if any(role(code) == "backward" for code, _ in s))
    loops = {code for stack in updating for code, _ in stack if role(code) == "user"}
    places = ((_place(*key, loops), total) for key, total in seconds.items())
    return [Moment(0.0, total, 0, place) for place, total in places if place.phase]


def _place(stack: Stack, phase: str, loops: set[Any]) -> Place:
    """Return the phase, source line and library function of a sampled call stack.

    `loops` has the user's functions that drive the training.
    """
    (line, within), roles = innermost(stack), [role(code) for code, _ in stack]
    in_libraries = stack[: roles.index("user")] if "user" in roles else stack
    if phase == STARTUP and any(code.co_name == "_find_and_load" for code, _ in in_libraries):
        phase = IMPORTING
    elif phase != STARTUP and "checkpoint" in roles:
        phase = CHECKPOINT
    loop_line = next((stacks.location(*point) for point in stack if point[0] in loops), line)
    return Place(phase, line, within, loop_line, "fetch" in roles)
