"""Compare the memory that a job uses with a fix and without it."""

from slowbook_diagnose.training.inside.records import TrainingRun

# A fix stays out of the patch if it adds more than the larger of these to the peak,
MOST_ADDED_BYTES, MOST_ADDED_SHARE = 256 << 20, 0.1
# or if memory rises by this much more from the middle third of the run to the last.
MOST_RISE_BYTES = 32 << 20


def in_words(original: TrainingRun, changed: TrainingRun, changes: str) -> str:
    """Describe how the peak memory changed with a fix."""
    ours, theirs = original.outputs, changed.outputs
    if not (ours.peak_bytes and theirs.peak_bytes):
        return ""
    text = f"With {changes.replace('; ', ' and ')}, peak memory went from "
    text += f"{_mib(ours.peak_bytes)} to {_mib(theirs.peak_bytes)}"
    if theirs.gpu_peak_bytes:
        text += (
            f", and on the GPU from {_mib(ours.gpu_peak_bytes)} to {_mib(theirs.gpu_peak_bytes)}"
        )
    is_rising = _rise(changed, "memory_bytes", changed.steps) > MOST_RISE_BYTES
    return f"{text}, and was still rising." if is_rising else f"{text}."


def risk(original: TrainingRun, changed: TrainingRun, is_only_fix: bool) -> str:
    """Return a warning if a fix adds too much peak memory or makes memory keep rising, else ""."""
    subject = "It" if is_only_fix else "Together with the other fixes, it"
    for peak, field in (("peak_bytes", "memory_bytes"), ("gpu_peak_bytes", "gpu_bytes")):
        before, after = (getattr(run.outputs, peak) for run in (original, changed))
        if after - before > max(MOST_ADDED_BYTES, MOST_ADDED_SHARE * before):
            return f"{subject} adds {_mib(after - before)} to the job's peak memory."
        steps = min(original.steps, changed.steps)
        rise = _rise(changed, field, steps) - max(0, _rise(original, field, steps))
        if rise > MOST_RISE_BYTES:
            return f"{subject} makes memory rise, by {_mib(rise)} in {steps // 3:,} steps."
    return ""


def _rise(run: TrainingRun, field: str, steps: int) -> int:
    """Return how much the lowest memory use rose from the run's middle third to its last."""
    middle, last = (
        [
            getattr(s, field)
            for s in run.outputs.snapshots
            if n * steps < 3 * s.step <= (n + 1) * steps
        ]
        for n in (1, 2)
    )
    return min(last) - min(middle) if middle and last else 0


def _mib(count: int) -> str:
    """Format a number of bytes in MiB."""
    return f"{count / 2**20:,.0f} MiB"
