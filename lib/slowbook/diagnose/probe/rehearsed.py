"""Sample a rehearsal's stack, for the lines of its start-up, validation and saving."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from ...worker import stacks
from ...worker.process.job import Job
from ..timeline import IMPORTING, Moment, Place
from .phases import innermost, role
from .sampler import Sampler, Stack


class Sampling(NamedTuple):
    def begin(self, job: Job) -> Callable[[Any], list[Moment]]:
        """What it returns takes the functions that have a training loop, with their files."""
        sampling = Sampler(job.recorder).sampling()
        samples = sampling.__enter__()

        def moments(trainers: Any, _kept: Any = sampling) -> list[Moment]:
            taken = list(samples)
            places = {stack: _place(stack, trainers) for stack in {each.stack for each in taken}}
            return [Moment(each.start, each.seconds, 0, places[each.stack]) for each in taken]

        return moments


def _place(stack: Stack, trainers: Any) -> Place:
    line, within = innermost(stack)
    depth = next((n for n, (code, _) in enumerate(stack) if role(code) == "user"), len(stack))
    is_importing = any(code.co_name == "_find_and_load" for code, _ in stack[:depth])
    loops = [point for point in stack if (point[0].co_filename, point[0].co_name) in trainers]
    loop_line = stacks.location(*loops[0]) if loops else line
    is_fetch = any(role(code) == "fetch" for code, _ in stack)
    return Place(IMPORTING if is_importing else "", line, within, loop_line, is_fetch)
