"""Identical code in two files, 100 times, half of them beside a busy neighbour.

Half are `build` targets, and half are scripts.
"""

import shutil
from pathlib import Path

import harness
from slowbook import Arm

# A script's start-up would fill the shorter budget, and one pair can raise no alarm.
BUDGET_SECONDS, SCRIPT_BUDGET_SECONDS = 8, 18
SCRIPT = """
import torch
torch.set_num_threads(1)
model = torch.nn.Linear(192, 1024)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
for batch in torch.utils.data.DataLoader(range(10**6), 64):
    optimizer.zero_grad()
    model(torch.ones(len(batch), 192)).mean().backward()
    optimizer.step()
"""


def measure(number: int, busy: bool, script: bool) -> harness.Row:
    arms = []
    for name in ("one.py", "two.py"):
        if script:
            Path(name).write_text(SCRIPT)
        else:
            shutil.copy(harness.HERE / "cases/workloads.py", name)
        arms.append(Arm(name) if script else Arm(f"{name}:counted", name, repeats=10))
    with harness.neighbour(busy):
        budget = SCRIPT_BUDGET_SECONDS if script else BUDGET_SECONDS
        return harness.compare(*arms, budget=budget, seed=100 * number)


if __name__ == "__main__":
    cases = [{"number": n, "busy": n % 2 == 1, "script": n % 4 >= 2} for n in range(100)]
    rows = harness.record("false_alarms", cases, measure)
    print(rows.groupby(["script", "busy", "verdict"]).size(), rows.pairs.value_counts(), sep="\n")
    print(f"False alarms: {rows.verdict.isin(['slower', 'faster']).sum()} of {len(rows)}")
