"""Measure each operator's time with the PyTorch profiler, separately from the timed steps."""

import os
import re
import tempfile
from typing import Any

from slowbook.records.passes import Operator, PassResult
from slowbook.worker.machine.devices import Device
from slowbook.worker.process import scratch

# Calls in which the host waits for GPU kernels whose time is already counted.
_WAITING = re.compile(r"cuda(\w+Synchronize|Memcpy)")
# Kineto's names for CUPTI's overhead records, which look like operators.
_OVERHEAD = {
    "Activity Buffer Request",
    "Buffer Flush",
    "Command Buffer Full",
    "Driver Compiler",
    "Force Int",
    "Instrumentation",
    "Lazy Function Loading",
    "Resource",
    "Runtime Triggered Module Loading",
    "Unknown",
    "Unrecognized",
}


def profiler(device: Device, with_stack: bool = False) -> Any:
    """Return a PyTorch profiler for this device."""
    import torch

    activities = [torch.profiler.ProfilerActivity.CPU]
    if device.type == "cuda":
        activities.append(torch.profiler.ProfilerActivity.CUDA)
    return torch.profiler.profile(activities=activities, with_stack=with_stack)


def exported(profiler: Any) -> str:
    """Write a profiler's trace to a file that outlasts the job, and return its path."""
    descriptor, path = tempfile.mkstemp(".json", "trace-", scratch.command_folder())
    os.close(descriptor)
    profiler.export_chrome_trace(path)
    return path


def summary(profiler: Any, steps: int) -> PassResult:
    """Return each operator's number of calls and self CPU time per step, from a profiler."""
    import torch

    on_host = torch.autograd.DeviceType.CPU
    events = [event for event in profiler.events() if not _is_overhead(event)]
    hosted = [event for event in events if event.device_type == on_host]
    longest_last = sorted(hosted, key=lambda event: event.self_cpu_time_total)
    within = {event.name: _outermost(event) for event in longest_last}
    operators = [
        Operator(
            name=entry.key,
            within=within[entry.key],
            calls=entry.count / steps,
            host_seconds=entry.self_cpu_time_total / 1e6 / steps,
            device_seconds=0.0,  # which slowbook reads from the trace
        )
        for entry in profiler.key_averages()
        if entry.device_type == on_host and entry.key in within and not _WAITING.match(entry.key)
    ]
    return PassResult(operators)


def _is_overhead(event: Any) -> bool:
    """Say whether a profiler event records the profiler's own overhead."""
    if getattr(event, "activity_type", None) == "overhead":  # older releases give only the name
        return True
    return event.name in _OVERHEAD and not getattr(event, "is_user_annotation", False)


def _outermost(event: Any) -> str:
    """Return the name of the outermost `aten::` operator that contains a profiler event.

    That is the operator that the user called, which the name of a shared inner one does not tell.
    """
    name, parent = event.name, event.cpu_parent
    while parent and (parent.name.startswith("aten::") or _is_overhead(parent)):
        name = name if _is_overhead(parent) else parent.name
        parent = parent.cpu_parent
    return name
