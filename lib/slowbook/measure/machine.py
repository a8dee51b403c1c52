"""Read the machine's load and free memory."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from slowbook.worker.machine.facts import cgroup_folders


def allowed_cores() -> list[int]:
    """Return the numbers of the cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def busy_seconds() -> float:
    """Return the total busy time since boot of the CPU cores that this process may use.

    The work of every process counts, and so does time taken by a hypervisor.
    """
    cores = psutil.cpu_times(percpu=True)
    return sum(
        getattr(cores[index], kind, 0.0)
        for index in allowed_cores()
        if index < len(cores)
        for kind in ("user", "nice", "system", "steal")
    )


def available_bytes() -> int:
    """Return the free memory, within any cgroup limit."""
    limits = [psutil.virtual_memory().available]
    for folder in cgroup_folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int(Path(folder, name).read_text()))
    return min(limits)
