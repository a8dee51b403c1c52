"""Use a calibration run to size the trials, and to choose interleaved or sequential runs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from slowbook.measure import cycles, statistics
from slowbook.measure.trials import Trial

# A slice is the steps that one variant runs while the others are paused. Short slices spread the
# machine's noise most evenly. But cold caches and a GPU's empty queue must stay a small part of it.
SLICE_SECONDS = {"cpu": 0.01, "cuda": 0.1}
# A background read can finish while its variant is paused, once in each slice. So such variants get
# fewer slices.
BACKGROUND_SLICE_SECONDS = 0.1
FEWEST_SLICES = 4
ROUND_STEPS = 50  # jobs log and save at round numbers, which the calibration may not reach
SLOW_STEP_SECONDS = 0.5
AGREEMENT = 0.015  # between a variant's interleaved run and its run alone
LITTLE_WAITING = 0.15
WIDEST_AGREEMENT = 0.04  # for a regression check, whose limit is far larger than this bias
LONGEST_TRIAL_SECONDS = 2.0  # in a sweep
USUAL_TRIAL_SECONDS = 1.0  # unless starting one takes longer, more pairs help more than longer ones
PLANNED_PAIRS = (4, 12, 28)  # enough for a large effect, a moderate one and a small one
FEWEST_STEPS = 5
BUFFER_DRAIN_STEPS = 8  # uses up what a loader prefetched during the slow first step
BUDGET_MARGIN = 0.85
MEMORY_MARGIN = 0.8
GPU_CONTEXT_BYTES = 1 << 30  # a generous allowance for a process's context and kernels


@dataclass(frozen=True)
class Plan:
    """The warm-up, steps and number of interleaved slices for each trial."""

    warmup: int
    steps: tuple[int, ...]  # for each variant
    slices: int
    partial_epoch: bool = False

    def doubled(self) -> "Plan":
        """Return a copy of this plan with twice as many timed steps and interleaved slices."""
        return replace(self, steps=tuple(2 * steps for steps in self.steps), slices=2 * self.slices)

    def within(self, most_steps: int | None) -> "Plan":
        """Shorten the trials to fit a script that ends after `most_steps` steps."""
        if most_steps is None:
            return self
        warmup = min(self.warmup, longest_warmup(most_steps))
        steps = tuple(min(step, most_steps - 1 - warmup) for step in self.steps)
        slices = max(1, self.slices * min(steps) // min(self.steps), min(FEWEST_SLICES, *steps))
        return replace(self, warmup=warmup, steps=steps, slices=min(slices, *steps))

    def seconds(self, calibrations: Sequence[Trial]) -> float:
        """Estimate the total seconds that one trial of each variant takes under this plan."""
        timed = sum(
            n * calibration.seconds_per()
            for n, calibration in zip(self.steps, calibrations, strict=True)
        )
        return _fixed_seconds(calibrations, self.warmup) + timed


def longest_warmup(most_steps: int) -> int:
    """Return the most warm-up steps to allow in a script that ends after `most_steps` steps.

    The limit is about a third of the script, which leaves most of its steps to be timed.
    """
    return (most_steps - 1) // 3


def reason_to_run_separately(calibrations: Sequence[Trial], available_bytes: int) -> str | None:
    """Return why the calibrated variants cannot be interleaved, or None if they can."""
    if (
        sum(calibration.usage.peak_bytes for calibration in calibrations)
        > MEMORY_MARGIN * available_bytes
    ):
        return "the variants do not fit in memory together"
    on_gpu = [
        calibration for calibration in calibrations if calibration.on_gpu
    ]  # a script chooses its own device
    if len(on_gpu) < 2:
        return None
    if on_gpu[0].facts.device.exclusive:
        return "the GPU admits one process at a time"
    # Free memory, not the card's size. Running out cannot be relied on to show it: under WSL2
    # the driver spills to system memory, and the variants only get slower.
    needed = sum(calibration.usage.gpu_reserved_bytes + GPU_CONTEXT_BYTES for calibration in on_gpu)
    if needed > min(calibration.usage.gpu_available_bytes for calibration in on_gpu):
        return "the variants do not fit in the GPU's free memory together"
    return None


def interleaving_agrees(alone: Trial, is_interleaved: Trial, limit: float = 0.0) -> bool:
    """Say whether a variant with a background loader had the same timing interleaved as alone.

    A pause can only help a loader, by shortening the wait for it. So we compare the share of time
    spent waiting for data, which is steady even when the machine's speed is not. A large share
    could agree by chance, so then the step time must agree too. `limit` is the slowdown that a
    regression check allows, as a fraction.
    """
    shares = [t.wait_seconds / t.seconds for t in (alone, is_interleaved)]
    same_time = abs(is_interleaved.seconds_per() / alone.seconds_per() - 1) <= AGREEMENT
    apart = abs(shares[0] - shares[1])
    if shares[0] <= LITTLE_WAITING:
        return apart <= max(AGREEMENT, min(0.8 * limit, WIDEST_AGREEMENT))
    return apart <= AGREEMENT and same_time


def with_short_slices(plan: Plan, calibrations: Sequence[Trial]) -> Plan:
    """Return a plan that switches between variants more often, if none waits much for data.

    Otherwise return `plan` itself, since pausing biases a variant that waits for data.
    """
    if any(
        calibration.wait_seconds > LITTLE_WAITING * calibration.seconds
        for calibration in calibrations
    ):
        return plan
    plain = [replace(calibration, background=False) for calibration in calibrations]
    return _plan(plain, plan.warmup, list(plan.steps), plan.partial_epoch)


def for_comparison(
    calibrations: Sequence[Trial],
    seconds_left: float,
    extra_seconds: float = 0.0,
    steps: int | None = None,
    warmup: int | None = None,
) -> Plan:
    """Choose the warm-up and number of steps for a comparison's trials, to fit the time left.

    Many pairs of trials are preferred, as long as each is long enough to be worth launching.
    `extra_seconds` is the time that a pair takes beyond what the calibration runs show.
    """
    warmup = _warmup(calibrations) if warmup is None else warmup
    if steps is not None:
        return _plan(calibrations, warmup, [steps] * len(calibrations))
    step_cost = sum(calibration.seconds_per() for calibration in calibrations)
    overhead = extra_seconds + _fixed_seconds(calibrations, warmup)

    def room_for(pairs: int) -> float:
        """Return the seconds that each pair of trials can spend on timed steps, given `pairs`."""
        return BUDGET_MARGIN * seconds_left / pairs - overhead

    rooms = [room_for(pairs) for pairs in PLANNED_PAIRS]
    worthwhile = [room for room in rooms if room >= max(overhead / 2, FEWEST_STEPS * step_cost)]
    # However tight the budget, a process is not worth starting for a moment's measuring.
    room = min(worthwhile or [max(rooms[0], overhead / 10)])
    longest = max(USUAL_TRIAL_SECONDS * len(calibrations), overhead / 2, FEWEST_STEPS * step_cost)
    steps = max(1, int(min(room, longest) / step_cost))

    counts = [steps] * len(calibrations)
    for choice in _whole_cycles(calibrations, steps):
        cost = sum(
            n * calibration.seconds_per()
            for n, calibration in zip(choice, calibrations, strict=True)
        )
        if cost <= max(room_for(statistics.ranked_pairs()), min(room, longest)):
            counts = choice
            break
    partial = any(
        n % (calibration.epoch_steps or 1)
        for n, calibration in zip(counts, calibrations, strict=True)
    )
    return _plan(calibrations, warmup, counts, partial)


def _whole_cycles(calibrations: Sequence[Trial], steps: int) -> Iterator[list[int]]:
    """Yield choices of step counts near `steps`, with one count for each variant, best first.

    The counts cover whole epochs or whole periods of a recurring stall, so that a trial includes
    those costs in their true proportion.
    """
    epochs = [calibration.epoch_steps or 1 for calibration in calibrations]
    stalls = [cycles.stall_period(calibration) for calibration in calibrations]
    combined = list(map(math.lcm, epochs, stalls))
    if (shared := math.lcm(*combined)) <= max(*combined, steps):
        combined = [shared] * len(calibrations)  # so that both variants see the same batches
    # Where even the calibration could not run a round number of steps, trials cannot afford to.
    quick_steps = min(calibration.steps for calibration in calibrations) >= ROUND_STEPS
    for lengths in (combined, epochs, [math.lcm(*stalls)] * len(calibrations)):
        if quick_steps:
            rounded = [ROUND_STEPS if length == 1 else length for length in lengths]
            yield [max(steps // n, math.ceil(ROUND_STEPS / n)) * n for n in rounded]
        yield [max(steps // n, 1) * n for n in lengths]


def for_sweep(calibrations: Sequence[Trial], warmup: int | None = None) -> Plan:
    """Plan a sweep's trials, with as many steps as each variant's calibration run had."""
    return _plan(
        calibrations,
        _warmup(calibrations) if warmup is None else warmup,
        [p.steps for p in calibrations],
    )


def steps_in_slice(steps: int, slices: int, slice_index: int) -> int:
    """Return the number of steps in one slice, when `steps` are split evenly into `slices`."""
    return steps * (slice_index + 1) // slices - steps * slice_index // slices


def _fixed_seconds(calibrations: Sequence[Trial], warmup: int) -> float:
    """Estimate the start-up and warm-up time of one trial of each variant."""
    return sum(
        calibration.fixed_seconds
        + max(0, warmup - calibration.warmup_steps) * calibration.seconds_per()
        for calibration in calibrations
    )


def _warmup(calibrations: Sequence[Trial]) -> int:
    """Choose the number of warm-up steps."""
    taken = min(calibration.warmup_steps for calibration in calibrations)
    if any(calibration.background for calibration in calibrations):
        return max(taken, BUFFER_DRAIN_STEPS)
    return max(taken, 1 if min(p.seconds_per() for p in calibrations) > SLOW_STEP_SECONDS else 2)


def _plan(
    calibrations: Sequence[Trial], warmup: int, steps: list[int], partial: bool = False
) -> Plan:
    """Return a plan for trials with these step counts, choosing how finely to interleave them."""
    shortest = min(
        n * calibration.seconds_per() for n, calibration in zip(steps, calibrations, strict=True)
    )
    background = any(calibration.background for calibration in calibrations)
    usual = SLICE_SECONDS[
        "cuda" if any(calibration.on_gpu for calibration in calibrations) else "cpu"
    ]
    slices = math.floor(shortest / (BACKGROUND_SLICE_SECONDS if background else usual))
    return Plan(warmup, tuple(steps), min(max(slices, FEWEST_SLICES), *steps), partial)
