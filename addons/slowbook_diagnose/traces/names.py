"""What the names in a trace mean: those of frames, annotations, runtime calls and kernels."""

import re
import sys
from functools import lru_cache

from slowbook.records.location import Location
from slowbook.worker import packages

# A frame's path is cut at an entry of sys.path, so a library is known only by its name.
_LIBRARIES = {*sys.stdlib_module_names, packages.LIBRARY, *packages.ADDONS, "typing_extensions"}
_LIBRARIES |= {"torch", "torchvision", "torchaudio", "torchdata", "torchmetrics", "torchrec"}
_LIBRARIES |= {"triton", "transformers", "accelerate", "datasets", "tokenizers", "diffusers"}
_LIBRARIES |= {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "timm"}
_LIBRARIES |= {"deepspeed", "peft", "trl", "vllm", "einops", "numpy", "scipy", "pandas", "PIL"}
_LIBRARIES |= {
    "cv2",
    "albumentations",
    "sklearn",
    "tqdm",
    "wandb",
    "tensorboard",
    "hydra",
    "IPython",
}
_FRAME = re.compile(r"(.*)\((\d+)\): (.*)", re.DOTALL)
_FOLDERS = re.compile(r"""(?:[A-Za-z]:)?(?<![\w.])(?:[/\\][^\s/\\'"()]+)+[/\\]""")

# Patterns for the name of an annotation, an operator or a library's frame. The first match counts.
_PHASES = {
    "communication": r"^(nccl|gloo|c10d|record_param_comms)|^torch/distributed/distributed_c10d",
    "data": (
        r"(?i:data_?load|next_batch|get_batch)|^(PIL|cv2|albumentations|tokenizers|datasets)/"
        r"|^torchvision/(transforms|datasets|io)/|^transformers/(tokenization|data/)"
    ),
    "checkpoint": r"^torch/serialization.py.*: save$|: _?save_checkpoint$",
    "optimizer": r"^Optimizer\.|^torch/optim/|clip_grad.py|grad_scaler.py.*: (step|unscale_)",
    "backward": (
        r"^autograd::engine|^torch/(_tensor|autograd/__init__).py.*: (backward|grad)$"
        r"|^torch.distributed.ddp.reducer::"
    ),
    "validation": r"evaluation_loop|validation_step",
    "forward": r"^nn.Module: |module.py.*: _call_impl$|\.forward$|^Torch-Compiled|^## forward",
}
_PHASE_PATTERNS = {phase: re.compile(pattern) for phase, pattern in _PHASES.items()}

WAITS = re.compile(r"(cuda|hip|cu)(Device|Stream|Event|Ctx)Synchronize")
ALLOCATES = re.compile(r"(cuda|hip)(Malloc|Free|HostAlloc|HostMalloc)|cuMem(Alloc|Free|Create|Map)")
COMPILES = re.compile(r"dynamo_timed|_frame_compile|compile_inner|convert_frame.py.*: _compile$")
COMPILED_REGION = "Torch-Compiled Region"
# Kernels of NCCL and its ports, of DeepEP and NVSHMEM, and others that are named for a collective.
COLLECTIVE = re.compile(
    r"(?i)(void )?(nccl|rccl|mscclkernel|dpsk::ep::|deep_ep::|nvshmem"
    r"|[^<(]*(all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|cross_device_reduce))"
)
OPTIMIZER_STEP = "Optimizer.step#"
HOST_COLLECTIVES = ("gloo:", "mpi:")
TO_THE_GPU, FROM_THE_GPU, BETWEEN_GPUS = "HtoD", "DtoH", "PtoP"
PRODUCT = re.compile(r"aten::(matmul|bmm|baddbmm|einsum)$")
SOFTMAX = re.compile(r"aten::_?(safe_)?softmax$")
UNFUSED_ATTENTION = "aten::_scaled_dot_product_attention_math"
# cuBLAS's and cuDNN's products in float32, on a card's ordinary cores.
FLOAT32_PRODUCT = re.compile(
    r"sgemm|scudnn|gcgemm|[dw]grad\w*_engine\w*<float|f32f32_f32f32_f32|winograd\w*<float"
)


@lru_cache(maxsize=1 << 16)
def frame(name: str) -> tuple[Location | None, str]:
    """Parse the name of a Python frame in a trace.

    Return (source location, "") for the user's code, or (None, name) for a library's. Private
    folders are removed from the name.
    """
    match = _FRAME.fullmatch(name)
    if not match:
        return None, without_folders(re.sub(r" of .*|at 0x\w+", "", name))
    path, line, function = match[1].replace("\\", "/"), int(match[2]), match[3]
    installed = re.split(
        r"-packages/|/lib/python[\d.]+/|/lib/(?=slowbook/)|/addons/(?=slowbook_)", path
    )
    package = re.split(r"[/.]", installed[-1])[0]
    if installed[1:] or package in _LIBRARIES or path.startswith("<"):
        return None, f"{without_folders(installed[-1])}({line}): {function}"
    return Location(without_folders(path).rpartition("../")[2], line, function), ""


@lru_cache(maxsize=1 << 16)
def phase(name: str) -> str:
    """Return the training phase, such as "backward", that a trace event's name implies, or ""."""
    return next((phase for phase, pattern in _PHASE_PATTERNS.items() if pattern.search(name)), "")


def without_folders(text: str) -> str:
    """Remove the folders from any absolute paths in a text."""
    return _FOLDERS.sub("", text)


def shortened(name: str, most: int = 60) -> str:
    """Truncate a GPU kernel's name, which may have thousands of characters, at a word's end."""
    name = without_folders(name).removeprefix("void ")
    return name if len(name) <= most else re.sub(r"(?<=\w)\W+\w*$", "", name[:most]) + "…"
