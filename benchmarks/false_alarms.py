"""Identical code in two files, 100 times, half of them beside a busy neighbour."""

import shutil

import harness
from slowbook import Arm

BUDGET_SECONDS = 8


def measure(number: int, busy: bool) -> harness.Row:
    copies = [shutil.copy(harness.HERE / "workloads.py", name) for name in ("one.py", "two.py")]
    arms = [Arm(f"{copy}:counted", copy, repeats=10) for copy in copies]
    with harness.neighbour(busy):
        return harness.compare(*arms, budget=BUDGET_SECONDS, seed=100 * number)


if __name__ == "__main__":
    cases = [{"number": number, "busy": number % 2 == 1} for number in range(100)]
    rows = harness.record("false_alarms", cases, measure)
    print(rows.groupby(["busy", "verdict"]).size(), rows.pairs.value_counts(), sep="\n")
    print(f"False alarms: {rows.verdict.isin(['slower', 'faster']).sum()} of {len(rows)}")
