"""Collect torch's global settings, to go with a copy of a notebook's variables."""

import sys
from contextlib import suppress
from operator import attrgetter
from typing import Any

from slowbook_diagnose.cells.history import History
from slowbook_diagnose.cells.inside.copied import Line
from slowbook_diagnose.scripts.inside import hooks

# The constructors that slowbook watches, by the package and the name of their class.
_WATCHED = {
    ("torch", "DataLoader"): hooks.LOADER_MADE[0],
    ("torch", "Optimizer"): hooks.OPTIMIZER_MADE,
    ("torch", "Module"): hooks.MODULE_MADE,
    ("transformers", "TrainingArguments"): hooks.TRAINING_ARGUMENTS_MADE,
    ("lightning", "Trainer"): hooks.LIGHTNING_TRAINER_MADE[0],
    ("pytorch_lightning", "Trainer"): hooks.LIGHTNING_TRAINER_MADE[1],
}
# An `fp32_precision` is inherited, so each comes after the one above it.
_ATTRIBUTES = (
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "backends.cudnn.enabled",
    "backends.mkldnn.enabled",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cudnn.allow_tf32",
    "backends.fp32_precision",
    "backends.cudnn.fp32_precision",
    "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.rnn.fp32_precision",
    "backends.cuda.matmul.fp32_precision",
    "backends.mkldnn.matmul.fp32_precision",
    "backends.mkldnn.conv.fp32_precision",
)


def constructor_of(value: Any) -> str | None:
    """Return the name of the watched constructor that makes such an object, if there is one."""
    kinds = (
        (str(base.__module__).partition(".")[0], base.__name__) for base in type(value).__mro__
    )
    return next((_WATCHED[kind] for kind in kinds if kind in _WATCHED), None)


def is_needed(constructor: str) -> bool:
    """Say whether a trial must be told of such an object, even with no line that made it."""
    return constructor in (hooks.LOADER_MADE[0], hooks.OPTIMIZER_MADE)


def settings(history: History) -> list[tuple[str, Any, Line]]:
    """Return each setter within torch, its value, and any line of the user's that calls it."""
    torch = sys.modules["torch"]
    values = {
        "set_num_threads": torch.get_num_threads(),
        "set_default_dtype": torch.get_default_dtype(),
        "set_grad_enabled": torch.is_grad_enabled(),
        "autograd.set_detect_anomaly": torch.is_anomaly_enabled(),
        "set_flush_denormal": not torch.tensor(1e-40, dtype=torch.float32, device="cpu").mul(1),
        "distributions.Distribution.set_default_validate_args": (
            torch.distributions.Distribution._validate_args  # noqa: SLF001
        ),
    }
    # These are slow to set, or refuse to be, so only what the user has changed is.
    if torch.are_deterministic_algorithms_enabled():
        values["use_deterministic_algorithms"] = True
    if (device := str(torch.empty(0).device)) != "cpu":
        values["set_default_device"] = device
    if torch.cuda.is_initialized():
        values["cuda.set_device"] = torch.cuda.current_device()
    # The older calls for TF32 come first, as they set the newer attributes too. Reading them
    # raises if the user has set only the newer ones, and it then must in the copy as well.
    with suppress(RuntimeError):
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            values["set_float32_matmul_precision"] = precision
    for name in _ATTRIBUTES:
        with suppress(AttributeError, RuntimeError):  # this release lacks it, or as above
            values[name] = attrgetter(name)(torch)
    for kernel in ("flash", "mem_efficient", "math"):
        is_enabled = getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")()
        values[f"backends.cuda.enable_{kernel}_sdp"] = is_enabled
    return [(name, v, history.call(name.rpartition(".")[2])) for name, v in values.items()]
