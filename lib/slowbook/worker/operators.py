"""Time by operator, from a profiled pass that is never the timed one."""

from typing import Any, Dict

from .loop import Loop


def profile(loop: Loop, steps: int) -> Dict[str, Any]:
    import torch

    activities = [torch.profiler.ProfilerActivity.CPU]
    if loop.device.type == "cuda":
        activities.append(torch.profiler.ProfilerActivity.CUDA)
    with torch.profiler.profile(activities=activities) as profiler:
        loop.window(steps)

    on_host = torch.autograd.DeviceType.CPU
    # A kernel is listed twice: alone, and within the operator that launched it.
    operators = [
        {
            "name": entry.key,
            "calls": entry.count / steps,
            "host_seconds": entry.self_cpu_time_total / 1e6 / steps,
            "device_seconds": _device_microseconds(entry) / 1e6 / steps,
        }
        for entry in profiler.key_averages()
        if entry.device_type == on_host
    ]
    kernels = sorted(
        (event.time_range.start, event.time_range.end)
        for event in profiler.events()
        # An annotation is drawn on the device's timeline, but spans its idle gaps too.
        if event.device_type != on_host and not getattr(event, "is_user_annotation", False)
    )
    busy, covered_until = 0.0, float("-inf")
    for start, end in kernels:  # streams overlap, so count each moment once
        busy += max(0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return {"operators": operators, "gpu_busy_seconds": busy / 1e6 / steps if kernels else None}


def _device_microseconds(entry: Any) -> float:
    if hasattr(entry, "self_device_time_total"):  # its name from torch 2.4
        return entry.self_device_time_total
    return entry.self_cuda_time_total
