"""One job in a plain loop, for five seconds and 130 steps at least, as TraceML asks for it."""

import importlib
import sys
import time

import torch
import traceml_ai as traceml

sys.path.insert(0, sys.argv[1])
traceml.init(mode="auto")
batches, step = getattr(importlib.import_module(sys.argv[2]), sys.argv[3])("cpu")
model = next(
    c.cell_contents for c in step.__closure__ if isinstance(c.cell_contents, torch.nn.Module)
)
count, deadline = 0, time.monotonic() + 5
while count < 130 or time.monotonic() < deadline:
    for batch in batches:
        with traceml.trace_step(model):
            step(batch)
        count += 1
        if count >= 130 and time.monotonic() > deadline:
            break
