"""The reported ratio against that of each arm run alone at length, outside slowbook."""

import json
import math
import random
import subprocess
import sys
import time
from typing import Any

import numpy as np
from scipy import stats

import harness
from slowbook import Arm

BUDGET_SECONDS = 30
REFERENCE_PAIRS, REFERENCE_STEPS = 5, 300
# Settings of both arms, then of the baseline and of the candidate. The model does 50 products.
CASES: dict[str, tuple[harness.Row, harness.Row, harness.Row]] = {
    "CPU-bound loader": ({"products": 75}, {}, {"workers": 1}),
    "I/O-bound loader": ({"latency": 0.015}, {}, {"workers": 1}),
    "loader nearly as fast as the model": ({"products": 46}, {}, {"workers": 1}),
    "deep buffer": ({"latency": 0.012, "workers": 1}, {}, {"depth": 64}),
    "expensive epoch start": (
        {"length": 10, "start_products": 300, "workers": 1},
        {},
        {"persistent": True},
    ),
    "loader much faster than the model": ({"products": 5}, {}, {"workers": 1}),
}


def run_alone(settings: dict[str, Any]) -> float:
    """Time a plain training loop, leaving out its first step."""
    from cases.workloads import loaded

    batches, step = loaded("cpu", **settings)
    ends: list[float] = []
    while True:
        for batch in batches:
            step(batch)
            ends.append(time.perf_counter())
            if len(ends) > REFERENCE_STEPS:
                return ends[-1] - ends[0]


def measure(case: str) -> harness.Row:
    both, *sides = CASES[case]
    arms = [
        Arm(harness.target("loaded"), f"arm {n}", **both | side) for n, side in enumerate(sides)
    ]
    reported = harness.compare(*arms, budget=BUDGET_SECONDS)
    logs = []
    for _ in range(REFERENCE_PAIRS):
        seconds = {
            n: float(
                subprocess.check_output([sys.executable, __file__, json.dumps(both | sides[n])])
            )
            for n in random.sample([0, 1], 2)
        }
        logs.append(math.log(seconds[1] / seconds[0]))
    low, high = np.exp(stats.ttest_1samp(logs, 0).confidence_interval())
    return reported | {"alone": math.exp(np.mean(logs)), "alone_low": low, "alone_high": high}


def measure_rare_cost() -> harness.Row:
    plain = Arm(harness.target("rare_cost"), "plain")
    return harness.compare(plain, plain.but("stalling", extra=250), budget=60)


if __name__ == "__main__" and sys.argv[1:]:
    print(run_alone(json.loads(sys.argv[1])))
elif __name__ == "__main__":
    rows = harness.record("loaders", [{"case": case} for case in CASES], measure)
    rows["error"] = rows.time_ratio / rows.alone - 1
    rows["met"] = (rows.error.abs() <= 0.03) | rows.time_ratio.between(
        rows.alone_low, rows.alone_high
    )
    print(rows.drop(columns=["code", "baseline_seconds", "verdict"]).round(3).to_string())
    print("A cost on every 50th step, 1.10 by count:")
    print(harness.record("rare_cost", [{}], measure_rare_cost).round(3).to_string())
