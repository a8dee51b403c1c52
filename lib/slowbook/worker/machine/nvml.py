"""Clocks, throttling and other users of a GPU, from the driver's own libraries.

A reading that the driver does not give is None: none of them is worth failing a trial for.
"""

import ctypes
from typing import Any, Optional

from slowbook.records.machine import Hardware, Sensors

_SUCCESS, _INSUFFICIENT_SIZE = 0, 7
_SM_CLOCK, _MEMORY_CLOCK = 1, 2
_EXCLUSIVE_PROCESS = 3
# A card under load routinely trims its clock to stay within its power limit.
_POWER_CAP = 0x04
# The power cap, idleness and clocks set on purpose are not throttling, so they are left out.
_THROTTLE_REASONS = {
    0x08: "hardware slowdown",
    0x20: "thermal limit (software)",
    0x40: "thermal limit (hardware)",
    0x80: "power brake",
}


class Card:
    """One GPU, as NVML sees it."""

    def __init__(self, cuda_index: int, has_context: bool = False) -> None:
        self._library: Any = None
        self._handle = ctypes.c_void_p()
        self._others: Optional[int] = None
        try:
            driver, library = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnvidia-ml.so.1")
        except OSError:
            return
        # NVML numbers the cards differently and ignores CUDA_VISIBLE_DEVICES: go by bus address.
        device, address = ctypes.c_int(), ctypes.create_string_buffer(32)
        failed = (
            driver.cuInit(0)
            or driver.cuDeviceGet(ctypes.byref(device), cuda_index)
            or driver.cuDeviceGetPCIBusId(address, len(address), device)
            or library.nvmlInit_v2()
            or library.nvmlDeviceGetHandleByPciBusId_v2(address, ctypes.byref(self._handle))
        )
        self._library = None if failed else library
        # In a container, process ids cannot identify us, so subtract our own CUDA context from the
        # count. A script has created its context by its first step.
        count = self._process_count()
        self._others = count - 1 if count and has_context else count

    def sensors(self) -> Sensors:
        """Read the GPU's clocks, and why it is throttled."""
        mask = self._read("nvmlDeviceGetCurrentClocksThrottleReasons", kind=ctypes.c_ulonglong)
        reasons = [name for bit, name in sorted(_THROTTLE_REASONS.items()) if (mask or 0) & bit]
        return Sensors(
            sm_mhz=self._read("nvmlDeviceGetClockInfo", _SM_CLOCK),
            memory_mhz=self._read("nvmlDeviceGetClockInfo", _MEMORY_CLOCK),
            throttled=None if mask is None else reasons,
            power_capped=None if mask is None else bool(mask & _POWER_CAP),
        )

    def describe(self, name: str) -> Hardware:
        """Return the GPU's driver, power limit, compute mode and number of other processes."""
        milliwatts = self._read("nvmlDeviceGetEnforcedPowerLimit")
        mode = self._read("nvmlDeviceGetComputeMode")
        return Hardware(
            "cuda",
            name,
            driver=self._driver_version(),
            power_limit_watts=milliwatts and milliwatts / 1000,
            exclusive=None if mode is None else mode == _EXCLUSIVE_PROCESS,
            other_processes=self._others,
        )

    def _read(self, name: str, *arguments: int, kind: Any = ctypes.c_uint) -> Optional[int]:
        """Call an NVML getter, and return its value, or None if it fails."""
        function, value = getattr(self._library, name, None), kind()
        if function and function(self._handle, *arguments, ctypes.byref(value)) == _SUCCESS:
            return value.value
        return None

    def _driver_version(self) -> Optional[str]:
        """Return the NVIDIA driver's version, if NVML gives it."""
        text = ctypes.create_string_buffer(80)
        if self._library and self._library.nvmlSystemGetDriverVersion(text, len(text)) == _SUCCESS:
            return text.value.decode()
        return None

    def _process_count(self) -> Optional[int]:
        """Return how many processes are computing on the GPU."""
        # Given no room for the list, NVML answers with the room that it would need.
        count = ctypes.c_uint(0)
        function = getattr(self._library, "nvmlDeviceGetComputeRunningProcesses_v3", None)
        status = function(self._handle, ctypes.byref(count), None) if function else None
        return count.value if status in (_SUCCESS, _INSUFFICIENT_SIZE) else None
