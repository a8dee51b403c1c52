"""How often the 95% interval holds a planted 0, 2, 5 or 20%, 20 times each."""

import harness
from slowbook import Arm

BUDGET_SECONDS = 8
REPEATS = 100


def measure(number: int, percent: int) -> harness.Row:
    baseline = Arm(harness.target("counted"), "baseline", repeats=REPEATS)
    candidate = baseline.but("candidate", repeats=REPEATS + percent)
    return harness.compare(baseline, candidate, budget=BUDGET_SECONDS, seed=100 * number)


def fixed_overhead() -> harness.Row:
    """Return the time of a step that multiplies nothing, which the planted work does not scale."""
    empty = Arm(harness.target("counted"), "empty", repeats=0)
    found = harness.compare(empty, empty.but("again"), budget=2, steps=1000)
    return {"seconds": found["baseline_seconds"]}


if __name__ == "__main__":
    overhead = harness.record("step_overhead", [{}], fixed_overhead).seconds[0]
    cases = [{"number": n, "percent": percent} for n in range(20) for percent in (0, 2, 5, 20)]
    rows = harness.record("coverage_of_truth", cases, measure)
    truth = 1 + rows.percent / 100 * (1 - overhead / rows.baseline_seconds)
    rows["covered"] = (rows.low <= truth) & (truth <= rows.high)
    rows["width"] = rows.high - rows.low
    print(
        rows.groupby("percent").agg({"covered": "sum", "time_ratio": "median", "width": "median"})
    )
    print(f"Covered: {rows.covered.sum()} of {len(rows)}; a step's overhead is {overhead:.2g} s")
