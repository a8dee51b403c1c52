"""Wall time to a ±1% interval on identical arms, beside pyperf and torch.utils.benchmark.

Each tool runs for a short, fixed amount. Its time is scaled by the square of its interval's
half-width, and is never taken as less than what it needed for its first interval.
"""

import math
import subprocess
import sys
import time

import numpy as np
from scipy import stats

import harness
from slowbook import Arm

REPEATS, PYPERF_PROCESSES, COMPARISONS = 50, 5, 3
SETUP = f"import sys; sys.path.insert(0, {str(harness.HERE / 'cases')!r}); import workloads; "
SETUP += f"step = workloads.multiply('cpu', {REPEATS})"


def with_slowbook() -> tuple[float, bool]:
    one = Arm(harness.target("counted"), "one", repeats=REPEATS)
    row = harness.compare(one, one.but("two"), budget=60)
    return math.log(row["high"] / row["low"]) / 2, row["verdict"] in ("slower", "faster")


def with_pyperf() -> tuple[float, bool]:
    import pyperf

    sides = []
    for name in ("one.json", "two.json"):
        options = ["--quiet", f"--processes={PYPERF_PROCESSES}", "--setup", SETUP, "--output", name]
        line = [sys.executable, "-m", "pyperf", "timeit", *options, "step(None)"]
        subprocess.run(line, check=True, capture_output=True)
        runs = pyperf.Benchmark.load(name).get_runs()
        sides.append([np.mean(run.values) for run in runs if run.values])
    line = [sys.executable, "-m", "pyperf", "compare_to", "one.json", "two.json"]
    said = subprocess.check_output(line, text=True)
    return _half_width(*sides), "not significant" not in said.lower()


def with_torch() -> tuple[float, bool]:
    from torch.utils.benchmark import Timer

    sides = [Timer("step(None)", SETUP).blocked_autorange(min_run_time=2).times for _ in range(2)]
    # It gives no verdict, so this is the test that its samples invite.
    return _half_width(*sides), bool(stats.ttest_ind(*sides, equal_var=False).pvalue < 0.05)


def _half_width(first: list[float], second: list[float]) -> float:
    """Use the normal quantile, as a run long enough for ±1% could: this favours the peers."""
    return 1.96 * math.hypot(*(stats.sem(np.log(side)) for side in (first, second)))


TOOLS = {"slowbook": with_slowbook, "pyperf": with_pyperf, "torch.utils.benchmark": with_torch}


def measure(number: int, busy: bool, tool: str) -> harness.Row:
    with harness.neighbour(busy):
        began = time.monotonic()
        half_width, alarm = TOOLS[tool]()
    return {"seconds": round(time.monotonic() - began, 2), "half_width": half_width, "alarm": alarm}


if __name__ == "__main__":
    cases = [
        {"number": number, "busy": busy, "tool": tool}
        for number in range(COMPARISONS)
        for busy in (False, True)
        for tool in TOOLS
    ]
    rows = harness.record("peers", cases, measure)
    rows["to_one_percent"] = rows.seconds * np.maximum(1, (rows.half_width / 0.01) ** 2)
    columns = {
        "seconds": "median",
        "half_width": "median",
        "to_one_percent": "median",
        "alarm": "sum",
    }
    print(rows.groupby(["busy", "tool"]).agg(columns).round(3))
