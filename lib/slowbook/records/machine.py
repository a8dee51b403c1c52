"""Records of the device, the build of torch and the machine. None means unknown or absent."""

from typing import Dict, List, NamedTuple, Optional


class Hardware(NamedTuple):
    type: str  # cpu or cuda
    name: str
    memory_bytes: Optional[int] = None
    multiprocessors: Optional[int] = None
    capability: Optional[List[int]] = None
    architectures: Optional[List[str]] = None
    driver: Optional[str] = None
    power_limit_watts: Optional[float] = None
    exclusive: Optional[bool] = None
    other_processes: Optional[int] = None


class Sensors(NamedTuple):
    sm_mhz: Optional[int] = None
    memory_mhz: Optional[int] = None
    throttled: Optional[List[str]] = None
    power_capped: Optional[bool] = None


class Usage(NamedTuple):
    peak_bytes: int
    gpu_available_bytes: int = 0
    gpu_peak_bytes: int = 0
    gpu_reserved_bytes: int = 0


class Build(NamedTuple):
    torch: Optional[str] = None
    numpy: Optional[str] = None
    cuda: Optional[str] = None
    cudnn: Optional[int] = None
    onednn: Optional[str] = None
    blas: Optional[str] = None
    mkl: Optional[str] = None
    simd: Optional[str] = None
    threads: Optional[int] = None
    cudnn_benchmark: Optional[bool] = None
    tf32_convolution: Optional[bool] = None
    tf32_matmul: Optional[bool] = None
    python: Optional[str] = None


class Facts(NamedTuple):
    device: Hardware
    processor: str
    system: str
    usable_cores: float
    shared_memory_bytes: Optional[int]
    load: float
    build: Build
    variables: Dict[str, str]
    guard: Optional[str] = None  # the sandbox level that a script ran under


class DeviceChoice(NamedTuple):
    device: Optional[str]  # None if the requested device is absent
    gpus: int
    why: str
    facts: Optional[Facts] = None
