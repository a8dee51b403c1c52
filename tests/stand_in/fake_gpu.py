"""A stand-in for a CUDA device: work is queued on streams, and ends later on a fake clock.

Tensors stay on the CPU, where they are really computed. The stand-in raises where a GPU would
raise, and also where a GPU would silently give a wrong result. Processes that share the folder
FAKE_GPU_FOLDER share one card.

With FAKE_GPU_CONTEXT_SECONDS it keeps real time instead: opening the context takes that long, a
process's first product or convolution takes FAKE_GPU_FIRST_STEP_SECONDS, and events read the
real clock. FAKE_GPU_FREE_GIB, FAKE_GPU_RESERVED_GIB and FAKE_GPU_THROTTLE set its readings.

With FAKE_GPU_OPERATOR_SECONDS, a tensor that is moved to the card has `is_cuda`, and so has all
that is computed from it. Each such operator queues that much work, reading a value waits for it,
and gradients differ a little from run to run unless deterministic algorithms are on. The process's
own clock is then the stand-in's. FAKE_GPU_COUNT and FAKE_GPU_CAPABILITY describe the cards.
"""

import abc
import contextlib
import ctypes
import fcntl
import functools
import json
import os
import random
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import torch

NAME = "Stand-in GPU"
RUNTIME = "stand-in:"
TOTAL_BYTES = 80 << 30
IDLE, POWER_CAP = 0x1, 0x4
gpu = None


class Gpu:
    now = 0.0
    is_profiled = is_capturing = False
    copy_seconds, multiprocessors = 0.5, 132

    def __init__(self):
        self.streams, self.kernels, self.host_waits = [], [], 0
        self.initialized_in = None
        self.current, self.used, self.cached_bytes = 0, set(), 0
        self.defaults = []  # each card's stream
        self.thread = threading.local()
        self._locks = {}
        # Opened now, since the sandbox would later give each process a copy of its own.
        folder, flags = os.environ.get("FAKE_GPU_FOLDER"), os.O_RDWR | os.O_CREAT | os.O_APPEND
        names = ("journal", "context", "memory") if folder else ()
        self._shared = {name: os.open(Path(folder, name), flags) for name in names}

    def initialize(self):
        if self.initialized_in not in (None, os.getpid()):
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        self.initialized_in = os.getpid()

    def open_context(self):
        self.initialize()
        if os.environ.get("FAKE_GPU_EXCLUSIVE") and not self._hold("context"):
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")

    def fill_memory(self):
        """Take so much memory that no other process can do the same."""
        if not self._hold("memory"):
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 60.00 GiB")

    def launch(self, seconds, name="kernel", reads=None, card=None):
        """Queue work on the current stream, and return when it will end."""
        self.open_context()
        stream = current_stream(card)
        self.used.add(stream.card)
        begins = max(self.now, stream.busy_until)
        if reads is not None:
            if begins < reads.ready_at:
                raise RuntimeError("A tensor was read before its copy had ended.")
            if stream not in reads.safe_on:
                raise RuntimeError("A tensor was used on another stream without record_stream.")
        stream.busy_until = begins + seconds
        if seconds:
            self.kernels.append((begins, stream.busy_until, self.now, name))
            with self.calling("cudaLaunchKernel", len(self.kernels) - 1):
                pass
        self.note(name)
        return stream.busy_until

    def calling(self, name, kernel=""):
        """Leave a mark in any trace, which its export turns into a call of the runtime."""
        if not self.is_profiled:
            return contextlib.nullcontext()
        return torch.profiler.record_function(f"{RUNTIME} {name} {kernel}")

    def wait_until(self, moment):
        if self.is_capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.host_waits += 1
        self.now = max(self.now, moment)
        if all(stream.busy_until <= self.now for stream in self.streams):
            self.note("idle")

    def note(self, what):
        if self._shared:
            os.write(self._shared["journal"], f"{os.getpid()} {what}\n".encode())

    def journal(self):
        return os.pread(self._shared["journal"], 1 << 20, 0).decode()

    def _hold(self, name):
        if name not in self._locks:  # opened anew, or forks would share the lock
            self._locks[name] = os.open(f"/proc/self/fd/{self._shared[name]}", os.O_RDONLY)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self._locks[name], fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False


class RealTimeGpu(Gpu):
    """Work ends as the CPU computes it, and starting costs what it would on a card."""

    copy_seconds, multiprocessors = 0.0, 4

    def __init__(self, context_seconds):
        super().__init__()
        self.context_seconds = context_seconds
        self.first_step_seconds = float(
            os.environ.get("FAKE_GPU_FIRST_STEP_SECONDS") or context_seconds
        )
        self.opened_in = self.loaded_in = None

    @property
    def now(self):
        return time.perf_counter()

    def open_context(self):
        super().open_context()
        if self.opened_in is None:
            self.opened_in = os.getpid()
            time.sleep(self.context_seconds)

    def load_libraries(self):
        # With no context, as in a loader's worker, the product is one on the CPU.
        if self.loaded_in is None and self.opened_in == os.getpid():
            self.loaded_in = self.opened_in
            time.sleep(self.first_step_seconds)

    def wait_until(self, moment):
        self.host_waits += 1
        if (left := moment - self.now) > 0:
            with self.calling("cudaStreamSynchronize"):
                time.sleep(left)

    def note(self, what):
        """Keep no journal: writing it would be timed."""


class Stream:
    def __new__(cls, device=None, priority=0, **kwargs):
        self = super().__new__(cls)
        self.busy_until, self.card = 0.0, _card(device)
        gpu.streams.append(self)
        return self

    def __reduce__(self, /):
        return int, ()  # our tensors hold their stream, which a real one would not save

    def wait_stream(self, stream):
        self.busy_until = max(self.busy_until, stream.busy_until)

    def synchronize(self):
        gpu.wait_until(self.busy_until)


class Event:
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        self = super().__new__(cls)
        self.timing, self.moment = enable_timing, None
        return self

    def record(self, stream=None):
        self.moment = max(gpu.now, (stream or current_stream()).busy_until)

    def synchronize(self):
        gpu.wait_until(self.moment)

    def elapsed_time(self, end_event):
        if not (self.timing and end_event.timing) or None in (self.moment, end_event.moment):
            raise RuntimeError("Both events must be recorded, with enable_timing=True.")
        if max(self.moment, end_event.moment) > gpu.now:
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end_event.moment - self.moment)


class CUDAGraph:
    def capture_begin(self):
        gpu.is_capturing = True

    def capture_end(self):
        gpu.is_capturing = False

    def replay(self):
        gpu.launch(1, "graph")


def is_current_stream_capturing():
    return gpu.is_capturing


def _card(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return gpu.current if index is None else index


def is_available():
    gpu.initialize()  # as the real one does, which is what spoils later forks
    return True


def device_count():
    return len(gpu.defaults)


def is_initialized():
    return gpu.initialized_in == os.getpid()


def current_device():
    return gpu.current


def set_device(device):
    gpu.open_context()
    gpu.current = _card(device)


def current_stream(device=None):
    return getattr(gpu.thread, "stream", gpu.defaults[_card(device)])


@contextlib.contextmanager
def stream(stream):
    before, gpu.thread.stream = current_stream(), stream
    try:
        yield
    finally:
        gpu.thread.stream = before


def synchronize(device=None):
    card = _card(device)
    gpu.wait_until(max(stream.busy_until for stream in gpu.streams if stream.card == card))


def empty_cache():
    gpu.cached_bytes = 0


def get_rng_state(device=None):
    return torch.zeros(0, dtype=torch.uint8)


def set_rng_state(new_state, device=None):
    """The stand-in's random numbers are the CPU's."""


def get_rng_state_all():
    return []


def get_device_properties(device=None):
    gpu.initialize()
    size = {"total_memory": TOTAL_BYTES, "multi_processor_count": gpu.multiprocessors}
    major, minor = map(int, os.environ.get("FAKE_GPU_CAPABILITY", "9.0").split("."))
    return SimpleNamespace(name=NAME, major=major, minor=minor, **size)


def get_arch_list():
    return ["sm_90"]


def max_memory_allocated(device=None):
    return 3 << 30


def max_memory_reserved(device=None):
    return int(os.environ.get("FAKE_GPU_RESERVED_GIB", 4)) << 30


def memory_reserved(device=None):
    return max_memory_reserved(device) if device_count() == 1 or device in gpu.used else 0


def memory_allocated(device=None):
    return max_memory_allocated(device)


def mem_get_info(device=None):
    gpu.open_context()
    free_gib = os.environ.get("FAKE_GPU_FREE_GIB")
    free = int(float(free_gib) * 2**30) if free_gib else TOTAL_BYTES - memory_reserved(device)
    return free - gpu.cached_bytes, TOTAL_BYTES


CUDA_NAMES = [Stream, Event, is_available, device_count, set_device, current_stream, stream]
CUDA_NAMES += [synchronize, get_device_properties, get_arch_list, is_current_stream_capturing]
CUDA_NAMES += [max_memory_allocated, max_memory_reserved, memory_reserved, mem_get_info]
CUDA_NAMES += [get_rng_state, set_rng_state]
CUDA_NAMES += [is_initialized, current_device, empty_cache, get_rng_state_all, memory_allocated]


class OnTheCard(torch.Tensor):
    """A tensor whose operators only queue work, and whose values must be waited for."""

    is_cuda = True
    READS = {"item", "tolist", "numpy", "cpu", "__float__", "__int__", "__bool__", "__format__"}
    COMPUTES = {"linear", "conv2d", "matmul", "backward"}

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        if function.__name__ in cls.READS:
            current_stream().synchronize()
        elif function.__name__ in cls.COMPUTES:
            gpu.launch(float(os.environ["FAKE_GPU_OPERATOR_SECONDS"]))
        result = super().__torch_function__(function, types, arguments, options)
        is_exact = torch.are_deterministic_algorithms_enabled()
        if function.__name__ in ("linear", "conv2d") and result.requires_grad and not is_exact:
            # As sums by atomic additions do, whose order varies.
            result.register_hook(lambda grad: grad * (1 + 1e-6 * random.SystemRandom().random()))
        return result


class Driver:
    """libcuda and NVML, which answer through pointers."""

    def __getattr__(self, name):
        exclusive = os.environ.get("FAKE_GPU_EXCLUSIVE") == "announced"
        throttle = os.environ.get("FAKE_GPU_THROTTLE")
        mask = int(throttle, 0) if throttle else IDLE | POWER_CAP
        answers = {
            "cuInit": None,
            "cuDeviceGet": None,
            "cuDeviceGetPCIBusId": None,
            "nvmlInit_v2": None,
            "nvmlDeviceGetHandleByPciBusId_v2": 1,
            "nvmlDeviceGetCurrentClocksThrottleReasons": mask,
            "nvmlDeviceGetClockInfo": 1410,
            "nvmlDeviceGetEnforcedPowerLimit": 350_000,
            "nvmlDeviceGetComputeMode": 3 if exclusive else 0,
        }
        if name not in answers:
            raise AttributeError(name)

        def call(*arguments):
            if answers[name] is not None:
                arguments[-1]._obj.value = answers[name]
            return 0

        return call

    def nvmlSystemGetDriverVersion(self, text, length):
        text.value = b"580.65"
        return 0

    def nvmlDeviceGetComputeRunningProcesses_v3(self, handle, count, room):
        count._obj.value = 2
        return 7


def install(patch):
    """Put a new stand-in in place, through `setattr` or pytest's version of it."""
    global gpu
    context_seconds = os.environ.get("FAKE_GPU_CONTEXT_SECONDS")
    gpu = RealTimeGpu(float(context_seconds)) if context_seconds else Gpu()
    gpu.defaults = [Stream(card) for card in range(int(os.environ.get("FAKE_GPU_COUNT", 1)))]
    if os.environ.get("FAKE_GPU_OPERATOR_SECONDS"):
        patch(time, "perf_counter", lambda: gpu.now)
    for stand_in in CUDA_NAMES:
        # Any optimizer imports dynamo, which in torch 2.3 checks the bases of Stream and Event.
        for base in getattr(getattr(torch.cuda, stand_in.__name__), "__bases__", ()):
            if isinstance(base, abc.ABCMeta):
                base.register(stand_in)
        patch(torch.cuda, stand_in.__name__, stand_in)
    patch(torch.cuda, "CUDAGraph", CUDAGraph)
    patch(torch.version, "cuda", "12.8")
    patch(torch.backends.cudnn, "version", lambda: 91002)
    load = ctypes.CDLL
    ours = ("libcuda.so.1", "libnvidia-ml.so.1")
    patch(ctypes, "CDLL", lambda name, *a, **k: Driver() if name in ours else load(name, *a, **k))
    _patch_tensors(patch)
    _patch_profiler(patch)
    if context_seconds:
        _patch_products(patch)
    return gpu


def _patch_tensors(patch):
    real_to = torch.Tensor.to

    def is_cuda(value):
        return isinstance(value, str | torch.device) and str(value).startswith("cuda")

    def to(self, *arguments, **options):
        if not (arguments and is_cuda(arguments[0])):
            return real_to(self, *arguments, **options)
        if hasattr(self, "ready_at"):  # already there; what comes next will read it
            gpu.launch(0, reads=self)
            return self
        copy = self.clone()
        if os.environ.get("FAKE_GPU_OPERATOR_SECONDS") and type(self) is torch.Tensor:
            copy = copy.as_subclass(OnTheCard)
        copy.ready_at, copy.safe_on = gpu.launch(gpu.copy_seconds, "copy"), [current_stream()]
        if not (options.get("non_blocking") and hasattr(self, "pinned")):
            current_stream().synchronize()
        return copy

    def pin_memory(self):
        pinned = self.clone()
        pinned.pinned = True
        return pinned

    def on_cpu(make):
        @functools.wraps(make)
        def made(*arguments, **options):
            if is_cuda(options.get("device")):
                gpu.open_context()
                del options["device"]
            return make(*arguments, **options)

        return made

    patch(torch.Tensor, "to", to)
    patch(torch.Tensor, "pin_memory", pin_memory)
    patch(torch.Tensor, "record_stream", lambda self, stream: self.safe_on.append(stream))
    for name in (
        "arange",
        "empty",
        "full",
        "ones",
        "rand",
        "randint",
        "randn",
        "randperm",
        "zeros",
    ):
        patch(torch, name, on_cpu(getattr(torch, name)))


def _patch_products(patch):
    def loading(compute):
        @functools.wraps(compute)
        def computed(*arguments, **options):
            gpu.load_libraries()
            return compute(*arguments, **options)

        return computed

    products = ["mm", "bmm", "addmm", "matmul"]
    convolutions = [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)]
    for owner, names in (
        (torch, [*products, *convolutions, "einsum"]),
        (torch.Tensor, [*products, "__matmul__"]),
        (torch.nn.functional, [*convolutions, "linear"]),
    ):
        for name in names:
            patch(owner, name, loading(getattr(owner, name)))


def _patch_profiler(patch):
    kinds = torch.profiler.ProfilerActivity

    class Profile(torch.profiler.profile):
        def __init__(self, *, activities, with_stack):
            super().__init__(activities=[kinds.CPU], with_stack=with_stack)
            self.has_kernels = kinds.CUDA in activities

        def __enter__(self):
            gpu.is_profiled = self.has_kernels
            return super().__enter__()

        def __exit__(self, *error):
            gpu.is_profiled = False
            return super().__exit__(*error)

        def export_chrome_trace(self, path):
            super().export_chrome_trace(path)
            trace = json.loads(Path(path).read_text())
            for event in [e for e in trace["traceEvents"] if e["name"].startswith(RUNTIME)]:
                _, call, kernel = event["name"].split(" ")
                event.update(cat="cuda_runtime", name=call, args={"correlation": int(kernel or -1)})
                if kernel:
                    begins, ends, launched, name = gpu.kernels[int(kernel)]
                    origin = event["ts"] - 1e6 * launched if isinstance(gpu, RealTimeGpu) else 0
                    times = {"ts": origin + 1e6 * begins, "dur": 1e6 * (ends - begins)}
                    trace["traceEvents"].append(
                        event | times | {"cat": "kernel", "name": name, "pid": 0}
                    )
            Path(path).write_text(json.dumps(trace | {"deviceProperties": [{"name": NAME}]}))

    patch(torch.profiler, "profile", Profile)
