"""Memory and time of a diagnosis, with ten times the dataset or the layers."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

import harness

SCRIPT = """
import sys, torch
rows, epochs, layers = map(int, sys.argv[1:])
torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(layers)))
optimizer = torch.optim.SGD(model.parameters(), 0.001)
for epoch in range(epochs):
    for batch in torch.utils.data.DataLoader(range(rows), 64, shuffle=True):
        model(batch[:, None] * torch.ones(512) / rows).mean().backward()
        optimizer.step()
"""


def measure(rows: int, epochs: int, layers: int) -> harness.Row:
    Path("train.py").write_text(SCRIPT)
    line = [sys.executable, "-m", "slowbook", "diagnose", f"train.py {rows} {epochs} {layers}"]
    began, peak = time.monotonic(), 0
    with psutil.Popen(line, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(
                    peak, sum(p.memory_info().rss for p in [process, *process.children(True)])
                )
            time.sleep(0.25)
    seconds = round(time.monotonic() - began, 1)
    return {"seconds": seconds, "peak_mib": peak >> 20, "exit": process.returncode}


if __name__ == "__main__":
    usual = {"rows": 100_000, "epochs": 30, "layers": 4}
    cases = [usual, *(usual | {name: 10 * usual[name]} for name in ("rows", "layers"))]
    print(harness.record("scaling", cases, measure).drop(columns="code").to_string())
