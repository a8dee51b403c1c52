"""Reduce a tensor to a few sums. Two tensors that are close have close sums."""

import contextlib
import functools
from typing import Any

from ....records.rehearsal import Sketch
from ....worker.batches import local

SKETCH_LENGTH, PIECE_LENGTH = 17, 17 << 14
NUDGE = 16  # units in a weight's last place: rounding builds up to about that within a step


def sketch(tensor: Any) -> Sketch:
    import torch

    if tensor is None:
        return [0.0] * SKETCH_LENGTH
    tensor = local(tensor.detach())
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    total = torch.zeros(SKETCH_LENGTH, dtype=torch.float64, device=tensor.device)
    for number, piece in enumerate(tensor.reshape(-1).split(PIECE_LENGTH)):
        # A mask's minus infinity would hide all the rest.
        piece = piece.double().nan_to_num(float("nan"), 0.0, 0.0)
        rows = torch.nn.functional.pad(piece, (0, -len(piece) % SKETCH_LENGTH)).view(
            -1, SKETCH_LENGTH
        )
        total += _signs(rows.device)[number % PIECE_LENGTH :][: len(rows)] @ rows
    return total.tolist()


def nudge(weight: Any) -> None:
    """Move it by a rounding error, to see how far that alone carries the training."""
    import torch

    with contextlib.suppress(RuntimeError, TypeError, ValueError):  # lazy, or quantized
        values = local(weight.data)
        size = torch.finfo(values.dtype).eps * (NUDGE if values.element_size() > 2 else 1)
        factors = (1 + size * _signs(values.device)).to(values.dtype)
        factors = factors.repeat(values.numel() // len(factors) + 1)[: values.numel()]
        values.mul_(factors.view(values.shape))


@functools.lru_cache(maxsize=None)
def _signs(device: Any) -> Any:
    """Return signs that look random, without drawing on the job's own random numbers."""
    import torch

    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2, (2 * PIECE_LENGTH,), generator=generator, device="cpu")
    return (2 * bits - 1).double().to(device)
