"""Size the trials to the budget, and choose between turns and whole runs, from a pilot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from slowbook.measure.records import Trial

# Long enough that cold caches, and on a GPU the drained queue, are a small part of a turn.
TURN_SECONDS = {"cpu": 0.025, "cuda": 0.1}
FEWEST_TURNS = 4
LONGEST_TRIAL_SECONDS = 2.0  # beyond this, more pairs help more than longer ones
FEWEST_STEPS = 5
BUFFER_DRAIN_STEPS = 8  # uses up what a loader stocked during the slow first step
BUDGET_MARGIN = 0.85
MEMORY_MARGIN = 0.8
GPU_CONTEXT_BYTES = 1 << 30  # a generous allowance for a process's context and kernels


@dataclass(frozen=True)
class Plan:
    warmup: int
    steps: tuple[int, ...]  # for each arm
    turns: int
    partial_epoch: bool = False


def why_whole(pilots: Sequence[Trial], available_bytes: int) -> str | None:
    """Return the reason that these arms cannot take turns, if there is one."""
    if any(pilot.background for pilot in pilots):
        return "an arm has background threads or workers"
    if sum(pilot.usage["peak_bytes"] for pilot in pilots) > MEMORY_MARGIN * available_bytes:
        return "the arms do not fit in memory together"
    device = pilots[0].facts["device"]
    if device.get("exclusive"):
        return "the GPU admits one process at a time"
    if device["type"] == "cuda":
        needed = sum(pilot.usage["gpu_reserved_bytes"] + GPU_CONTEXT_BYTES for pilot in pilots)
        if needed > device["memory_bytes"]:
            return "the arms do not fit in GPU memory together"
    return None


def for_comparison(
    pilots: Sequence[Trial],
    seconds_left: float,
    looks: Sequence[int],
    parent_seconds: float = 0.0,
    steps: int | None = None,
    warmup: int | None = None,
) -> Plan:
    """Plan for the last look if its trials would be worth starting, else for an earlier one."""
    warmup = _warmup(pilots) if warmup is None else warmup
    if steps is not None:
        return _plan(pilots, warmup, [steps] * len(pilots))
    step_cost = sum(pilot.seconds_per() for pilot in pilots)
    overhead = parent_seconds + warmup * step_cost + sum(p.startup_seconds for p in pilots)
    rooms = [BUDGET_MARGIN * seconds_left / pairs - overhead for pairs in looks]
    worthwhile = [room for room in rooms if room >= max(overhead, FEWEST_STEPS * step_cost)]
    # However tight the budget, a process is not worth starting for a moment's measuring.
    room = min(worthwhile or [max(rooms[0], overhead / 4)])
    longest = max(LONGEST_TRIAL_SECONDS * len(pilots), FEWEST_STEPS * step_cost)
    steps = max(1, int(min(room, longest) / step_cost))

    whole = [_whole_epochs(steps, pilot.epoch_steps) for pilot in pilots]
    if sum(n * pilot.seconds_per() for n, pilot in zip(whole, pilots, strict=True)) <= rooms[0]:
        return _plan(pilots, warmup, whole)
    partial = any(pilot.epoch_steps and steps % pilot.epoch_steps for pilot in pilots)
    return _plan(pilots, warmup, [steps] * len(pilots), partial)


def for_sweep(pilots: Sequence[Trial], warmup: int | None = None) -> Plan:
    """Repeat the pilot: each arm runs for as many steps as it did there."""
    return _plan(pilots, _warmup(pilots) if warmup is None else warmup, [p.steps for p in pilots])


def share(steps: int, turns: int, turn: int) -> int:
    """Return how many of an arm's steps fall in this turn."""
    return steps * (turn + 1) // turns - steps * turn // turns


def _warmup(pilots: Sequence[Trial]) -> int:
    taken = min(len(pilot.warmup["start"]) if pilot.warmup else 0 for pilot in pilots)
    return max(taken, BUFFER_DRAIN_STEPS if any(pilot.background for pilot in pilots) else 2)


def _whole_epochs(steps: int, epoch_steps: int | None) -> int:
    # Any run of a whole number of epochs holds each batch, and the restart, equally often.
    return max(1, steps // epoch_steps) * epoch_steps if epoch_steps else steps


def _plan(pilots: Sequence[Trial], warmup: int, steps: list[int], partial: bool = False) -> Plan:
    shortest = min(n * pilot.seconds_per() for n, pilot in zip(steps, pilots, strict=True))
    turns = math.floor(shortest / TURN_SECONDS[pilots[0].facts["device"]["type"]])
    return Plan(warmup, tuple(steps), min(max(turns, FEWEST_TURNS), *steps), partial)
