"""What could make a result mislead, each with what to do about it."""

from collections.abc import Sequence

from slowbook.explain import wording
from slowbook.explain.results import seconds_per
from slowbook.measure.records import Experiment, Trial
from slowbook.store import Json

BUSY_SHARE = 0.15  # of our cores, taken by other processes
EXPLAINED_SHARE = 0.5  # of a difference, spent in the operating system
DEAREST_FAULT_SECONDS = 10e-6


def of_experiment(experiment: Experiment) -> list[Json]:
    found = {}
    if experiment.others_share > BUSY_SHARE:
        found["busy_machine"] = (
            f"Other processes took more than {BUSY_SHARE:.0%} of the cores. "
            "Repeat on an idle machine."
        )
    if experiment.partial_epoch:
        found["partial_epoch"] = (
            "Trials covered part of an epoch, so a cost at its start may be missed or "
            "overweighted. Raise the budget, or shorten the epoch."
        )
    if reasons := throttle_reasons(experiment.trials):
        found["throttled"] = (
            f"The GPU lowered its clocks ({', '.join(reasons)}). "
            "Let it cool, or lock its clocks, and repeat."
        )
    return _listed(found)


def of_pair(
    row: Json, baseline: Sequence[Trial], candidate: Sequence[Trial], precision: float
) -> list[Json]:
    found = {}
    totals = row["candidate_seconds"] / row["baseline_seconds"]
    if row["low"] and not row["low"] * (1 - precision) <= totals <= row["high"] * (1 + precision):
        found["totals_disagree"] = (
            f"Total times give {wording.ratio(totals)}× for “{row['candidate']}”, outside the "
            "interval: a few trials stalled. Look for the stalls in the result's steps."
        )
    if row["verdict"] in ("slower", "faster") and _faults_explain(baseline, candidate, row["unit"]):
        found["page_faults"] = (
            f"Page faults account for most of the difference for “{row['candidate']}”. Raise "
            "MALLOC_TRIM_THRESHOLD_ and MALLOC_MMAP_THRESHOLD_ and see whether it remains."
        )
    threads = [trials[0].facts["build"].get("threads") for trials in (baseline, candidate)]
    if threads[0] != threads[1]:
        found["thread_counts"] = (
            f"The arms ran on {threads[0]} and {threads[1]} threads. "
            "Unless that is the question, give them the same number."
        )
    return _listed(found)


def throttle_reasons(trials: Sequence[Trial]) -> list[str]:
    readings = (window["sensors"] for trial in trials for window in trial.windows)
    return sorted({reason for reading in readings for reason in reading.get("throttled") or ()})


def _faults_explain(first: Sequence[Trial], second: Sequence[Trial], unit: str) -> bool:
    def per_unit(trials: Sequence[Trial], name: str) -> float:
        share = sum(t.total(name) for t in trials) / sum(t.total("seconds") for t in trials)
        return share * seconds_per(trials, unit)

    fast, slow = sorted((first, second), key=lambda trials: seconds_per(trials, unit))
    time, system, faults = (
        per_unit(slow, name) - per_unit(fast, name)
        for name in ("seconds", "system_seconds", "page_faults")
    )
    # System time has other causes too, so there must be faults enough to account for it.
    return min(system, faults * DEAREST_FAULT_SECONDS) > EXPLAINED_SHARE * time


def _listed(found: dict[str, str]) -> list[Json]:
    return [{"code": code, "text": text} for code, text in found.items()]
