"""End an epoch early, to see what the job does between two of them."""

from __future__ import annotations

import sys
from typing import Any

from ...worker.batches import length
from ...worker.recorder import Pass, Routine
from ...worker.stacks import frames
from .lab import Lab
from .phases import role
from .sampler import Sampler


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
