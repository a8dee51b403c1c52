"""Compare values without keeping them: exactly by a hash, or approximately by a fingerprint."""

import functools
import hashlib
import re
from typing import Any, List

from slowbook.worker.batches import leaves, local

LENGTH, PIECE_LENGTH = 17, 17 << 14


def digest(value: Any) -> str:
    """Return a short hash of the tensors and other items in a value, however they are nested."""
    total = hashlib.sha256()
    for leaf in leaves(value):
        if hasattr(leaf, "is_sparse") and not isinstance(leaf, type):  # a tensor
            leaf = _plain(leaf).cpu().double().numpy()
        if hasattr(leaf, "tobytes") and not isinstance(leaf, type):
            total.update(leaf.tobytes())
        else:
            total.update(
                re.sub(" at 0x[0-9a-f]+", "", repr(getattr(leaf, "__dict__", leaf))).encode()
            )
        total.update(b",")
    return total.hexdigest()[:16]


def fingerprint(tensor: Any) -> List[float]:
    """Reduce a tensor to 17 numbers. Similar tensors give similar numbers."""
    import torch

    tensor = _plain(tensor)
    total = torch.zeros(LENGTH, dtype=torch.float64, device=tensor.device)
    for number, piece in enumerate(tensor.reshape(-1).split(PIECE_LENGTH)):
        # Zero the infinities, as in an attention mask, which would swamp every other value.
        piece = piece.double().nan_to_num(float("nan"), 0.0, 0.0)
        rows = torch.nn.functional.pad(piece, (0, -len(piece) % LENGTH)).view(-1, LENGTH)
        total += signs(rows.device)[number % PIECE_LENGTH :][: len(rows)] @ rows
    return total.tolist()


@functools.lru_cache(maxsize=None)
def signs(device: Any) -> Any:
    """Return a fixed tensor of random +1 and -1 values, without using the job's generator."""
    import torch

    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2, (2 * PIECE_LENGTH,), generator=generator, device="cpu")
    return (2 * bits - 1).double().to(device)


def _plain(tensor: Any) -> Any:
    """Convert any tensor to an ordinary dense, real one. If sharded, use this rank's part."""
    import torch

    tensor = local(tensor.detach())
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    tensor = tensor.to_padded_tensor(0) if getattr(tensor, "is_nested", False) else tensor
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
