"""End an epoch early, to see what the job does between two of them."""

from __future__ import annotations

import sys
from typing import Any

from ....worker.batches import length
from ....worker.recorder import Pass, Routine
from ....worker.stacks import frames
from ...timeline import Timeline
from ..lab import Lab
from ..phases import role
from ..placing import sources
from ..sampler import Sampler
from .probe import Probe


class EpochEnd(Probe):
    """It takes the job where it would not yet be, so it needs the guard on connections."""

    def look(self, lab: Lab) -> Routine:
        job, placer = lab.job, lab.placer
        # A rank that is in a collective cannot be stopped, as a long validation would need.
        may_end = job.runner.starts_with_a_step and job.recorder.team.size == 1
        if not (may_end and job.guard.holds_everything and lab.sampler.has_signals):
            return None
        if not (lab.is_within_one_epoch and placer and placer.trains):
            return None
        ending = Timeline(placer.moments((yield from sampled(lab, lab.sampler))), [], [])
        return ending._replace(sources=sources(ending))


def sampled(lab: Lab, sampler: Sampler) -> Routine:
    """Return the samples. It comes last, as the job may fail or end, and is then of no more use.

    A validation that outlasts the time allowed is scaled up by its loader's length.
    """
    recorder, script, feed = lab.recorder, lab.job.runner, lab.recorder.feed
    deadline, has_ended = recorder.clock() + lab.seconds * 0.6, False
    began: dict[Pass, float] = {}

    def ending(fetch: Any) -> Any:
        nonlocal has_ended
        recorder.feed, has_ended = feed, True
        raise StopIteration

    def stop_if_late() -> None:
        is_ours = any(role(frame.f_code) == "recording" for frame in frames(sys._getframe()))
        if recorder.clock() > deadline and not is_ours:
            sampler.on_tick = None  # another signal may come while this one is handled
            script.resume(None)

    def on_fetch(source: Pass, batch: Any) -> None:
        began.setdefault(source, recorder.clock())

    recorder.feed = ending
    script.take_detour()
    recorder.on_fetch.append(on_fetch)
    with sampler.sampling() as samples:
        sampler.on_tick = stop_if_late
        step = yield
        while step is not None and not has_ended:
            step = yield
        sampler.on_tick = None
    if step is None:
        recorder.end_step()  # which notes the validation so far
    source = next(reversed(began), None)
    if step is not None or not source or source.training or source.ended or not source.count:
        return samples
    scale = max(1.0, (length(source.loader) or 0) / source.count)
    for index, each in enumerate(samples):
        if each.start > began[source]:  # it keeps its middle, by which it is placed
            start = each.start - each.seconds * (scale - 1) / 2
            samples[index] = each._replace(start=start, seconds=each.seconds * scale)
    return samples
