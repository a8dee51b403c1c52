"""Find what could make a result misleading, and say what to do about it."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slowbook.explain import wording
from slowbook.explain.results import seconds_per
from slowbook.measure.planning import ROUND_STEPS
from slowbook.measure.trials import Experiment, Trial
from slowbook.records.findings import Caveat, ComparisonRow
from slowbook.records.machine import Hardware
from slowbook.records.steps import PAUSES, Window

ATTEMPTS_SHOWN = 3
BUSY_SHARE = 0.15  # of our cores, taken by other processes
EXPLAINED_SHARE = 0.5  # of a difference, spent in the operating system
TOTALS_MARGIN = 0.15  # a reader who divides the table's times would notice a gap this large
LEAST_FAULT_SHIFT = 0.05  # the least change in a time ratio, from page faults, worth a caveat
DEAREST_FAULT_SECONDS = 10e-6
TREND_P_VALUE = 0.005
MACHINE_DRIFT = 0.2  # in the baseline's own time, from the first pairs to the last
STILL_WARMING = 1.1  # the time of a trial's first steps, divided by that of its last


def of_experiment(experiment: Experiment, checked: Sequence[Trial] = ()) -> list[Caveat]:
    """Return the caveats about a whole experiment, such as a busy machine or a throttled GPU."""
    texts = {}
    if experiment.others_share > BUSY_SHARE:
        texts["busy_machine"] = (
            f"Other processes took more than {BUSY_SHARE:.0%} of the cores. "
            "Repeat on an idle machine."
        )
    trials = *experiment.trials, *checked
    if attempts := list(dict.fromkeys(a for trial in trials for a in trial.unsent)):
        goes_on = any(not attempt.stops for attempt in attempts) and not experiment.most_steps
        texts["unsent"] = (
            f"{'. '.join(dict.fromkeys(map(str, attempts[:ATTEMPTS_SHOWN])))}. Nothing was sent, "
            + ("and the time that it would take " if goes_on else "and the job from there on ")
            + "was not measured. --allow-network lets every trial send what it likes."
        )
    if experiment.partial_epoch:
        texts["partial_epoch"] = (
            "Trials covered part of an epoch, so a cost at its start may be missed or "
            "overweighted. Raise the budget, or shorten the epoch."
        )
    if len({trial.on_gpu for trial in experiment.trials}) > 1:
        texts["different_devices"] = (
            "One variant ran on the GPU and another on the CPU, as their scripts chose. "
            "Unless that is the question, give them the same device."
        )
    if any(trial.on_gpu and trial.ranks > 1 for trial in experiment.trials):
        texts["ranks_on_gpus"] = (
            "Measuring ranks on GPUs, with NCCL, has never been tested on real ones. Check a "
            "figure that matters against the job's own timer."
        )
    if lacking := sorted({t.arm for t in experiment.trials if _lacks_kernels(t.facts.device)}):
        texts["compiles_kernels"] = (
            f"The torch of “{lacking[0]}” has no kernels for this card, so the driver compiles "
            "them as it runs, which may be timed too. Install a build for a newer CUDA."
        )
    if reasons := throttle_reasons(experiment.trials):
        texts["throttled"] = (
            f"The GPU lowered its clocks ({', '.join(reasons)}). "
            "Let it cool, or lock its clocks, and repeat."
        )
    return _as_caveats(texts)


def of_pair(
    row: ComparisonRow, baseline: Sequence[Trial], candidate: Sequence[Trial], precision: float
) -> list[Caveat]:
    """Return the caveats about one variant against the baseline, such as drift or page faults."""
    texts = {}
    totals = row["candidate_seconds"] / row["baseline_seconds"]
    low, high = row["low"], row["high"]
    is_far = abs(math.log(totals / row["time_ratio"])) > TOTALS_MARGIN
    if low and high and (is_far or not low * (1 - precision) <= totals <= high * (1 + precision)):
        shown = [
            wording.ratio(1 / r if row["role"] == "fix" else r) for r in (totals, row["time_ratio"])
        ]
        texts["totals_disagree"] = (
            f"The mean times give {shown[0]}× for “{row['candidate']}”, and a typical pair of runs "
            f"{shown[1]}×, as some runs were far slower than others. See the result's trials."
        )
    is_allocator_tuned = "MALLOC_TRIM_THRESHOLD_" in candidate[0].facts.variables
    before, after = _page_faults(baseline), _page_faults(candidate)
    # Page faults that a fix saves are a real part of its gain, so they need no caveat.
    if before and after and row["role"] != "fix" and not is_allocator_tuned:
        # Page faults in either variant can create a difference, or hide one.
        shift = abs(math.log((1 - after.most_share) / (1 - before.most_share)))
        if shift > max(EXPLAINED_SHARE * abs(math.log(totals)), LEAST_FAULT_SHIFT):
            texts["page_faults"] = (
                f"A step of “{row['baseline']}” has {before.per_step:,.0f} page faults, and one of "
                f"“{row['candidate']}” has {after.per_step:,.0f}, which changes their ratio. Raise "
                "MALLOC_TRIM_THRESHOLD_ and MALLOC_MMAP_THRESHOLD_ to see it without them."
            )
    times = [np.array([t.seconds_per(row["unit"]) for t in arm]) for arm in (baseline, candidate)]
    if _drifts(times[1] / times[0], 2 * precision) or _drifts(times[0], MACHINE_DRIFT):
        texts["drift"] = (
            "Times or their ratio moved steadily from pair to pair. Let the machine and any "
            "file cache settle, and repeat."
        )
    if warming := [arm[0].arm for arm in (baseline, candidate) if _still_warming(arm)]:
        steps = wording.count(baseline[0].warmup_steps, "step")
        texts["warm_up"] = (
            f"“{warming[0]}” was still getting faster after {steps} of warm-up, so its "
            "early cost is counted. For the steady state, raise warmup."
        )
    if (
        row["role"] == "user"
        and not row["subject"]
        and min(baseline[0].steps, candidate[0].steps) < ROUND_STEPS
    ):
        texts["short_trials"] = (
            f"A trial timed under {ROUND_STEPS} steps, so a cost that comes rarely may be "
            "missed. If there is one, raise steps and the budget."
        )
    if row["unit"] == "sample":
        per_step = seconds_per(candidate, "step") / seconds_per(baseline, "step")
        both = [wording.seconds(s) for s in (row["candidate_seconds"], row["baseline_seconds"])]
        texts["batch_sizes"] = (
            f"Batch sizes differ, so the ratio is per sample: {both[0]} against {both[1]}. Per "
            f"step it is {wording.ratio(per_step)}×. Check that training converges as well."
        )
    threads = [trials[0].facts.build.threads for trials in (baseline, candidate)]
    if threads[0] != threads[1] and row["role"] != "fix":
        texts["thread_counts"] = (
            f"The variants ran on {threads[0]} and {threads[1]} threads. "
            "Unless that is the question, give them the same number."
        )
    return _as_caveats(texts)


def throttle_reasons(trials: Sequence[Trial]) -> list[str]:
    """Return the reasons for which the GPU lowered its clocks during these trials."""
    readings = (window.sensors for trial in trials for window in trial.windows)
    return sorted({reason for reading in readings for reason in reading.throttled or ()})


def _drifts(values: np.ndarray, tolerance: float) -> bool:
    """Say whether the values trend up or down by more than `tolerance`, by Kendall's tau."""
    from scipy.stats import kendalltau

    third = len(values) // 3
    if third < 2 or abs(np.log(values[-third:].mean() / values[:third].mean())) < tolerance:
        return False
    return kendalltau(range(len(values)), values).pvalue < TREND_P_VALUE


def _still_warming(trials: Sequence[Trial]) -> bool:
    """Say whether most trials were clearly slower in their first steps than in their last."""
    if len(trials) < 3 or trials[0].steps < 8:
        return False
    # Medians, so that a recurring stall which happens to come early does not count.
    quarters = (np.array_split(trial.step_times, 4) for trial in trials)
    slower = [np.median(parts[0]) > STILL_WARMING * np.median(parts[3]) for parts in quarters]
    return sum(slower) >= 0.8 * len(trials)


class _PageFaults(NamedTuple):
    per_step: float
    most_share: float  # the largest share of a step's time that page faults can have taken


def _page_faults(trials: Sequence[Trial]) -> _PageFaults | None:
    """Return the page faults per step, and the largest share of time that they can have taken.

    Return None if they cannot be told apart from the faults of validation or checkpoints.
    """
    windows = [w for trial in trials for w in trial.windows if _holds_only_steps(w)]
    if not windows:
        return None
    seconds, system, faults, steps = np.sum(
        [(w.seconds, w.system_seconds, w.page_faults, len(w.start)) for w in windows], axis=0
    )
    # System time has other causes too, so there must be faults enough to account for it.
    most_seconds = min(system, faults * DEAREST_FAULT_SECONDS, 0.99 * seconds)
    return _PageFaults(faults / steps, most_seconds / seconds)


def _holds_only_steps(window: Window) -> bool:
    """Say whether a group of timed steps has no validation or checkpoint, which also page-fault."""
    return not any(signals.get(name) for signals in window.signals if signals for name in PAUSES)


def _lacks_kernels(device: Hardware) -> bool:
    """Say whether the build of torch lacks compiled CUDA kernels for the GPU.

    A CUDA kernel runs on GPUs whose compute capability has the same major version, and the same or
    a later minor version.
    """
    if not (device.capability and device.architectures):
        return False
    major, minor = device.capability
    built = re.findall(r"sm_(\d+)(\d)", " ".join(device.architectures))
    return bool(built) and not any(int(a) == major and int(b) <= minor for a, b in built)


def _as_caveats(texts: dict[str, str]) -> list[Caveat]:
    """Convert a dict that maps each caveat's identifier to its text into a list of caveats."""
    return [{"code": code, "text": text} for code, text in texts.items()]
