"""What recording adds to each step: the time of a step that does nothing."""

import itertools

import harness
from slowbook.worker.devices import Device
from slowbook.worker.loop import Loop
from slowbook.worker.workload import leading_dimension

STEPS = 20_000


def measure(number: int) -> harness.Row:
    import torch

    batches = itertools.repeat([torch.zeros(8, 3), torch.zeros(8)])
    loop = Loop(batches, lambda batch: None, leading_dimension, Device(), lambda: None)
    return {"microseconds": round(1e6 * loop.window(STEPS)["seconds"] / STEPS, 3)}


if __name__ == "__main__":
    rows = harness.record("recording_cost", [{"number": number} for number in range(9)], measure)
    print(f"Recording a step: {rows.microseconds.median():.1f} µs")
