"""Keep the sampled stacks themselves, without the frames that only pass a call on."""

import re
from collections import defaultdict

from slowbook.worker import stacks
from slowbook_diagnose.profile.inside.phases import from_its_package, role
from slowbook_diagnose.profile.inside.sampler import Code, Sample
from slowbook_diagnose.profile.inside.timeline import Frame

MOST_STACKS = 1500
_PASSING_ON = re.compile(
    r"^<|(module|_ops|_contextlib|contextlib|_jit_internal|runpy|overrides)\.py$|/IPython/"
)


def sampled_stacks(samples: list[Sample]) -> tuple[list[Frame], list[tuple[list[int], float]]]:
    """Return the samples' distinct frames, and each call stack with its share of the time.

    A stack is a list of indices into the frames, outermost first.
    """
    seconds: dict[tuple[Frame, ...], float] = defaultdict(float)
    known: dict[int, tuple[Frame, ...]] = {}  # the sampler holds each stack once
    for sample in samples:
        if id(sample.stack) not in known:
            frames = (_frame(code, line) for code, line in reversed(sample.stack))
            is_ours = any(role(code) == "recording" for code, _ in sample.stack)
            known[id(sample.stack)] = () if is_ours else tuple(filter(None, frames))
        if known[id(sample.stack)]:
            seconds[known[id(sample.stack)]] += sample.seconds
    places: dict[Frame, int] = {}
    largest, total = sorted(seconds, key=lambda key: -seconds[key]), sum(seconds.values())
    sampled = [
        ([places.setdefault(frame, len(places)) for frame in stack], seconds[stack] / total)
        for stack in largest[:MOST_STACKS]
    ]
    return list(places), sampled


def _frame(code: Code, line: int) -> Frame | None:
    """Convert a frame for the call tree, or return None for one that only passes a call on."""
    path = code.co_filename
    if stacks.is_users(code):
        return Frame(code.co_qualname, path, line)
    if path.startswith(stacks.OURS) or _PASSING_ON.search(path):
        return None
    return Frame(code.co_qualname, from_its_package(path), 0)
