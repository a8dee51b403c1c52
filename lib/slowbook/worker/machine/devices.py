"""All that differs between a CPU and a CUDA device."""

import platform
import sys
from typing import Any, List, Optional

from slowbook.records.machine import DeviceChoice, Hardware, Sensors, Usage
from slowbook.worker.machine import nvml


class Device:
    """The interface for timing and describing a device. This base class is the CPU.

    On a CPU, work has finished by the time a call returns, so there is nothing to wait for.
    """

    type = "cpu"

    def synchronize(self) -> None:
        """Wait for all work that has been queued, on every stream."""

    def mark(self) -> Any:
        """Record and return a timing event on the device, without waiting. A CPU returns None."""

    def seconds_between(self, first: Any, second: Any) -> Optional[float]:
        """Return the device's seconds between two timing events from `mark`, or None on a CPU.

        Call `synchronize` first.
        """
        return None

    def sensors(self) -> Sensors:
        """Read the device's clocks and throttling. A CPU has no readings."""
        return Sensors()

    def usage(self, peak_bytes: int) -> Usage:
        """Return the memory that the process has used."""
        return Usage(peak_bytes)

    def describe(self) -> Hardware:
        """Return the device's name and properties."""
        return Hardware(self.type, processor_name())


class Cuda(Device):
    type = "cuda"

    def __init__(self, index: int, make_current: bool, has_run: bool) -> None:
        import torch

        self.cuda, self.index = torch.cuda, index
        self.card = nvml.Card(index, has_context=has_run and self.cuda.is_initialized())
        if make_current:
            self.cuda.set_device(index)

    def synchronize(self) -> None:
        """Wait for the work on every GPU in use."""
        for index in sorted({self.index, *gpus_in_use()}):
            self.cuda.synchronize(index)

    def mark(self) -> Any:
        """Record a CUDA event on the current stream."""
        event = self.cuda.Event(enable_timing=True)
        event.record(self.cuda.current_stream(self.index))
        return event

    def seconds_between(self, first: Any, second: Any) -> Optional[float]:
        """Return the time between two CUDA events."""
        return first.elapsed_time(second) / 1000

    def sensors(self) -> Sensors:
        """Read the GPU's clocks and throttling."""
        return self.card.sensors()

    def usage(self, peak_bytes: int) -> Usage:
        """Return the host and GPU memory that the process has used."""
        free = self.cuda.mem_get_info(self.index)[0]
        return Usage(
            peak_bytes,
            gpu_available_bytes=free + self.cuda.memory_reserved(self.index),
            gpu_peak_bytes=self.cuda.max_memory_allocated(self.index),
            gpu_reserved_bytes=self.cuda.max_memory_reserved(self.index),
        )

    def describe(self) -> Hardware:
        """Return the GPU's name and properties."""
        properties = self.cuda.get_device_properties(self.index)
        return self.card.describe(properties.name)._replace(
            memory_bytes=properties.total_memory,
            multiprocessors=properties.multi_processor_count,
            capability=[properties.major, properties.minor],
            architectures=self.cuda.get_arch_list(),
        )


def connect(device: str, make_current: bool = True, has_run: bool = True) -> Device:
    """Return the `Device` object for a name such as "cpu" or "cuda:1".

    `make_current` also makes it the current CUDA device. Pass False if the job has chosen its own.
    `has_run` says whether the job's code has run. Until then the process has no CUDA context, even
    if CUDA is initialized.
    """
    if device == "cpu":
        return Device()
    return Cuda(int(device.partition(":")[2] or 0), make_current, has_run)


def gpus_in_use() -> List[int]:
    """Return the indices of the GPUs on which this process has reserved memory, largest first.

    With no memory reserved, return the current GPU, or nothing if CUDA is not initialized. The
    current GPU alone is not enough: `model.to("cuda:1")` does not change it, and touching an unused
    GPU would take memory there.
    """
    cuda = sys.modules["torch"].cuda
    if not cuda.is_initialized():
        return []
    if cuda.device_count() == 1:
        return [0]
    reserved = {index: cuda.memory_reserved(index) for index in range(cuda.device_count())}
    used = sorted(filter(reserved.get, reserved), key=lambda index: -reserved[index])
    return used or [cuda.current_device()]


def wait_for_gpus() -> None:
    """Wait for the work on each GPU in use, even before the job's device is known."""
    for index in gpus_in_use():
        sys.modules["torch"].cuda.synchronize(index)


def in_use() -> str:
    """Return the name of the device that this process works on."""
    return next(("cuda:{}".format(index) for index in gpus_in_use()), "cpu")


def choose_device(wanted: str) -> DeviceChoice:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N` to a device that exists on this machine.

    The result's `device` is None if there is no such device, and its `why` gives the reason.
    """
    torch = sys.modules.get("torch")
    gpus, why = 0, "this interpreter cannot import torch"
    if torch and wanted != "cpu":
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        why = "torch {} {}".format(
            torch.__version__,
            "sees {} GPU{}".format(gpus, "s" if gpus != 1 else "")
            if torch.version.cuda
            else "is a CPU-only build",
        )
    index = int(wanted.partition(":")[2] or 0)
    device: Optional[str] = "cuda:{}".format(index) if index < gpus else None
    if not device and wanted in ("cpu", "auto"):
        device = "cpu"
    return DeviceChoice(device, gpus, why)


def processor_name() -> str:
    """Return the CPU's model name."""
    try:
        with open("/proc/cpuinfo") as file:
            for line in file:
                if line.startswith("model name"):
                    return " ".join(line.partition(":")[2].split())
    except OSError:
        pass
    return platform.machine()
