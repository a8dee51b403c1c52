"""Find costs that recur every N steps, so that a trial can include them in true proportion."""

import math
from collections.abc import Sequence

import numpy as np

from slowbook.measure.trials import Trial

STALL = 1.5  # times the median step
SMALLEST_SHARE = 0.002  # of all the time; a smaller cost cannot move a verdict
LONGEST_PERIOD = 2000


def period(seconds: Sequence[float]) -> int:
    """Return N if every Nth step is unusually slow, or 1 if there is no such pattern.

    `seconds` has one time for each step. The stall must occur at least twice, and in every period.
    """
    times = np.asarray(seconds)
    usual, excess = np.median(times), {}
    for length in range(2, min(len(times) // 2, LONGEST_PERIOD) + 1):
        folded = np.append(times, np.full(-len(times) % length, np.inf)).reshape(-1, length)
        # Chance stalls line up twice far more easily than three times, so they must be larger.
        least = usual * (STALL if len(times) >= 3 * length else 2 * STALL)
        stall = folded.min(axis=0).max()
        if stall > least and stall - usual > SMALLEST_SHARE * usual * length:
            excess[length] = stall - usual
    # Every multiple of a period shows its stall too.
    best = max(excess, key=excess.__getitem__, default=1)
    return next((n for n in excess if best % n == 0 and excess[n] > excess[best] / 2), 1)


def stall_period(calibration: Trial) -> int:
    """Return the number of steps after which a calibration run's periodic stalls repeat, or 1.

    Both slow steps and long waits for data count as stalls.
    """
    window = calibration.windows[0]
    in_steps, in_waits = period(window.step_seconds), period(window.wait_seconds)
    # Waits are often next to nothing, and then any blip in them looks like a stall.
    matters = calibration.wait_seconds > 0.05 * calibration.seconds
    return math.lcm(in_steps, in_waits if matters else 1)
