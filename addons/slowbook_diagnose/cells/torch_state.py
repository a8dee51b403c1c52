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
    """Return the name of the constructor that slowbook hooks for this object's class, or None.

    DataLoaders, optimizers, modules and trainers have such a constructor.
    """
    kinds = (
        (str(base.__module__).partition(".")[0], base.__name__) for base in type(value).__mro__
    )
    return next((_WATCHED[kind] for kind in kinds if kind in _WATCHED), None)


def is_needed(constructor: str) -> bool:
    """Say whether a constructor's name is that of a DataLoader or an optimizer.

    A trial must be told of these objects even if no notebook line is known to have created them.
    """
    return constructor in (hooks.LOADER_MADE[0], hooks.OPTIMIZER_MADE)


def settings(history: History) -> list[tuple[str, Any, Line]]:
    """Return torch's current global settings, as (setter name, value, notebook line) tuples.

    The line is the latest that calls the setter, or None.
    """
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
    # Setting these is slow or can fail, so they are copied only if the user changed them.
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
