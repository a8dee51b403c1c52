"""How long `%%diagnose` takes to show its causes, for a step of about 50 ms."""

import sys
import time

from jupyter_client.manager import start_new_kernel

import harness

MAKING = """%load_ext slowbook
import time, torch
from torch import nn
model = nn.Sequential(nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 1024))
optimizer = torch.optim.Adam(model.parameters())
rows = torch.randn(8192, 1024)
def step(batch):
    optimizer.zero_grad()
    (model(batch) - batch).square().mean().backward()
    optimizer.step()
step(rows[:64])
began = time.monotonic()
for batch in rows[:1280].split(64):
    step(batch)
print((time.monotonic() - began) / 20)"""
CELL = """%%diagnose
for epoch in range(20):
    for batch in rows.split(64):
        step(batch)"""


def measure(run: int) -> harness.Row:
    manager, client = start_new_kernel()
    row: harness.Row = {}

    def hear(message: harness.Row) -> None:
        content = message["content"]
        if "step_seconds" not in row and content.get("name") == "stdout":
            row["step_seconds"] = float(content["text"])
        if "seconds" not in row and "A step takes" in str(content.get("data")):
            row["seconds"] = round(time.monotonic() - began, 1)
            manager.interrupt_kernel()

    try:
        for cell in (MAKING, CELL):
            began = time.monotonic()
            client.execute_interactive(cell, output_hook=hear)
    finally:
        manager.shutdown_kernel()
    return row


if __name__ == "__main__":
    runs = [{"run": number} for number in range(int(sys.argv[1]) if sys.argv[1:] else 3)]
    print(harness.record("cell_latency", runs, measure))
