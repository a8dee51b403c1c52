"""What recording adds to each step: the time of a step that does nothing."""

import itertools

import harness
from slowbook.records.steps import Amount
from slowbook.worker.function import loop
from slowbook.worker.machine.devices import Device
from slowbook.worker.recorder import Recorder

STEPS = 20_000


def measure(number: int) -> harness.Row:
    import torch

    batches = itertools.repeat([torch.zeros(8, 3), torch.zeros(8)])
    recorder = Recorder(Device(), lambda: None)
    _, window = loop(recorder, batches, lambda batch: None, recorder.window(Amount(STEPS)))
    return {"microseconds": round(1e6 * window.seconds / STEPS, 3)}


if __name__ == "__main__":
    rows = harness.record("recording_cost", [{"number": number} for number in range(9)], measure)
    print(f"Recording a step: {rows.microseconds.median():.1f} µs")
