"""What a trial records once: torch's build, the machine, and the resources the process used."""

import contextlib
import os
import platform
import re
import shutil
import sys
from typing import Any, Callable, List, Optional

from slowbook.records.machine import Build, Facts
from slowbook.worker.machine.devices import Device, processor_name

# Windows lacks `resource`, but only reads stored runs. Import it now, because a later import could
# find the job's own resource.py.
with contextlib.suppress(ImportError):
    import resource

# The only environment variables that are ever stored or published.
PERFORMANCE_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "ATEN_CPU_CAPABILITY",
    "ONEDNN_MAX_CPU_ISA",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY",
    "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT",
    "NVIDIA_TF32_OVERRIDE",
    "PYTORCH_CUDA_ALLOC_CONF",
    "CUDA_LAUNCH_BLOCKING",
    "MALLOC_TRIM_THRESHOLD_",
    "MALLOC_MMAP_THRESHOLD_",
)


def describe(device: Device) -> Facts:
    """Return a description of the device, the machine, and torch's version and settings."""
    return Facts(
        device=device.describe(),
        processor=processor_name(),
        system="{} {}".format(platform.system(), platform.machine()),
        usable_cores=usable_cores(),
        shared_memory_bytes=_free_shared_memory(),
        load=os.getloadavg()[0],
        build=_torch_build(device)._replace(python=platform.python_version()),
        variables={n: os.environ[n] for n in PERFORMANCE_VARIABLES if n in os.environ},
    )


def children_seconds(pid: int) -> float:
    """Return the CPU time of a process's living children, or 0 if Linux's /proc lacks it."""
    ticks = 0
    with contextlib.suppress(OSError):
        for child in _read("/proc/{0}/task/{0}/children".format(pid)).split():
            fields = _read("/proc/{}/stat".format(child)).rpartition(")")[2].split()
            ticks += int(fields[11]) + int(fields[12])
    return ticks / os.sysconf("SC_CLK_TCK")


def peak_bytes() -> int:
    """Return this process's peak resident memory."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def usable_cores() -> float:
    """Count the cores that affinity and any cgroup quota allow; `os.cpu_count` sees neither."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits: List[float] = [allowed or 1]
    for folder in cgroup_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = " ".join(_read(os.path.join(folder, n)) for n in names).split()
                if int(quota) > 0:
                    limits.append(int(quota) / int(period))
    return min(limits)


def cgroup_folders(controller: str) -> List[str]:
    """Return the folders of this process's cgroup and its ancestors, for cgroup v1 and v2.

    Any of them may set a limit for `controller`, such as "cpu" or "memory".
    """
    folders = []
    with contextlib.suppress(OSError):
        for line in _read("/proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                parts = [part for part in path.split("/") if part]
                for depth in range(len(parts) + 1):
                    folders.append(os.path.join("/sys/fs/cgroup", controllers, *parts[:depth]))
    return folders


def _free_shared_memory() -> Optional[int]:
    """Return the free bytes in /dev/shm. Loader workers stall when it runs out."""
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None


def _read(path: str) -> str:
    """Return a file's text."""
    with open(path) as file:
        return file.read()


def _torch_build(device: Device) -> Build:
    """Return the versions and settings of the imported torch."""
    torch: Any = sys.modules.get("torch")
    if torch is None:
        return Build()
    config = torch.__config__.show()

    def stated(pattern: str) -> Optional[str]:
        """Return the value that a pattern finds in torch's build configuration."""
        match = re.search(pattern, config)
        return match.group(1) if match else None

    def tf32(new: Callable[[], str], old: Callable[[], bool]) -> Optional[bool]:
        """Say whether TF32 is allowed, by torch's `allow_tf32` or else its `fp32_precision`."""
        # From 2.9 there are two ways to set TF32, and the old one raises after the new is used.
        allowed = _optional(old)
        return _optional(lambda: new() == "tf32") if allowed is None else allowed

    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    return Build(
        torch=str(torch.__version__),
        numpy=getattr(sys.modules.get("numpy"), "__version__", None),
        cuda=torch.version.cuda,
        # Asking for the version may initialize CUDA, which a run on the CPU must leave alone.
        cudnn=_optional(cudnn.version) if device.type == "cuda" else None,
        onednn=stated(r"(?:MKL-DNN|oneDNN) v([\d.]+)"),
        blas=stated(r"BLAS_INFO=(\w+)"),
        mkl=stated(r"Math Kernel Library Version ([\d.]+)"),
        simd=stated(r"CPU capability usage: (.+)"),
        threads=torch.get_num_threads(),
        cudnn_benchmark=cudnn.benchmark,
        tf32_convolution=tf32(lambda: cudnn.conv.fp32_precision, lambda: cudnn.allow_tf32),
        tf32_matmul=tf32(lambda: matmul.fp32_precision, lambda: matmul.allow_tf32),
    )


def _optional(read: Callable[[], Any]) -> Any:
    """Call a function, and return None if this release of torch does not support it."""
    try:
        return read()
    except (AttributeError, AssertionError, RuntimeError):
        return None
