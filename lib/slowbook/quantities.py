"""Format times, sizes and counts. This module uses only the standard library."""

import math


def seconds(value: float) -> str:
    """Format a time in s, ms, µs or ns."""
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)):
        if abs(value) >= scale or unit == "ns":
            break
    return f"{significant(value / scale)} {unit}"


def size(nbytes: float) -> str:
    """Format a number of bytes in GiB, MiB, KiB or bytes."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10), ("bytes", 1)):
        if nbytes >= scale or unit == "bytes":
            break
    return f"{significant(nbytes / scale)} {unit}"


def significant(value: float) -> str:
    """Format a number to three significant digits."""
    if not math.isfinite(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def every(steps: float) -> str:
    """Return "every step", or a phrase such as "every 5 steps"."""
    return "every step" if round(steps) == 1 else f"every {count(round(steps), 'step')}"


def count(number: int, noun: str, plural: str = "") -> str:
    """Return a number with its noun, as in "1 step" or "3 steps"."""
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    """Format a time in whole seconds, minutes or hours."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.0f} h"


def rough(value: float) -> str:
    """Format a time, rounded to whole seconds, minutes or hours if it is over 10 seconds."""
    return duration(value) if value > 10 else seconds(value)
