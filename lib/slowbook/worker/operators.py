"""Time by operator, from a profiled pass that is never the timed one."""

import contextlib
import re
from typing import Any, Dict, Iterator

from .devices import Device

# Calls in which the host waits for kernels whose time is already counted.
_WAITING = re.compile(r"cuda(\w+Synchronize|Memcpy)")


@contextlib.contextmanager
def profiled(device: Device, steps: int) -> Iterator[Dict[str, Any]]:
    """Yield a reply that is filled in once the steps within have run."""
    import torch

    activities = [torch.profiler.ProfilerActivity.CPU]
    if device.type == "cuda":
        activities.append(torch.profiler.ProfilerActivity.CUDA)
    reply: Dict[str, Any] = {}
    with torch.profiler.profile(activities=activities) as profiler:
        yield reply
    reply.update(_summary(profiler, steps))


def _summary(profiler: Any, steps: int) -> Dict[str, Any]:
    import torch

    on_host = torch.autograd.DeviceType.CPU
    hosted = [event for event in profiler.events() if event.device_type == on_host]
    longest_last = sorted(hosted, key=lambda event: event.self_cpu_time_total)
    within = {event.name: _outermost(event) for event in longest_last}
    # A kernel is listed twice: alone, and within the operator that launched it.
    operators = [
        {
            "name": entry.key,
            "within": within.get(entry.key, entry.key),
            "calls": entry.count / steps,
            "host_seconds": entry.self_cpu_time_total / 1e6 / steps,
            "device_seconds": _device_microseconds(entry) / 1e6 / steps,
        }
        for entry in profiler.key_averages()
        if entry.device_type == on_host and not _WAITING.match(entry.key)
    ]
    kernels = sorted(
        (event.time_range.start, event.time_range.end)
        for event in profiler.events()
        # An annotation is repeated on the device's timeline, where it spans idle gaps too.
        if event.name not in within
    )
    busy, covered_until = 0.0, float("-inf")
    for start, end in kernels:  # streams overlap, so count each moment once
        busy += max(0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return {"operators": operators, "gpu_busy_seconds": busy / 1e6 / steps if kernels else None}


def _outermost(event: Any) -> str:
    """Return the operator as the user called it, which a shared kernel's name does not tell."""
    while event.cpu_parent and event.cpu_parent.name.startswith("aten::"):
        event = event.cpu_parent
    return event.name


def _device_microseconds(entry: Any) -> float:
    if hasattr(entry, "self_device_time_total"):  # its name from torch 2.4
        return entry.self_device_time_total
    return entry.self_cuda_time_total
