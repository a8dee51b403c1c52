"""Reduce a tensor to 17 numbers. Similar tensors give similar numbers, so we compare those."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from slowbook.worker.batches import local
from slowbook_diagnose.training.inside.records import Fingerprint

LENGTH, PIECE_LENGTH = 17, 17 << 14
ROUNDING_ERROR = 16  # units in a weight's last place: rounding builds up to about that in a step


def fingerprint(tensor: Any) -> Fingerprint:
    import torch

    tensor = local(tensor.detach())
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    tensor = tensor.to_padded_tensor(0) if tensor.is_nested else tensor
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    total = torch.zeros(LENGTH, dtype=torch.float64, device=tensor.device)
    for number, piece in enumerate(tensor.reshape(-1).split(PIECE_LENGTH)):
        # A mask's minus infinity would hide all the rest.
        piece = piece.double().nan_to_num(float("nan"), 0.0, 0.0)
        rows = torch.nn.functional.pad(piece, (0, -len(piece) % LENGTH)).view(-1, LENGTH)
        total += _signs(rows.device)[number % PIECE_LENGTH :][: len(rows)] @ rows
    return total.tolist()


def saved_tensors(value: Any) -> Iterator[Any]:
    """Yield the tensors in a value, those of its arrays and modules too."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        yield from saved_tensors(value.state_dict())
    elif type(value).__name__ == "ndarray" and value.dtype.kind in "biuf":
        yield torch.from_numpy(value.astype("float64"))
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            if not isinstance(item, (int, float, str)):  # a history may have millions
                yield from saved_tensors(item)


def perturb(weight: Any, seed: int) -> None:
    """Move a weight by a rounding error, to see how far that alone carries the training."""
    import torch

    with contextlib.suppress(RuntimeError, TypeError, ValueError):  # lazy, or quantized
        values = local(weight.data)
        size = torch.finfo(values.dtype).eps * (ROUNDING_ERROR if values.element_size() > 2 else 1)
        factors = (1 + size * _signs(values.device).roll(seed)).to(values.dtype)
        factors = factors.repeat(values.numel() // len(factors) + 1)[: values.numel()]
        values.mul_(factors.view(values.shape))


@functools.cache
def _signs(device: Any) -> Any:
    """Return signs that look random, without drawing on the job's own random numbers."""
    import torch

    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2, (2 * PIECE_LENGTH,), generator=generator, device="cpu")
    return (2 * bits - 1).double().to(device)
