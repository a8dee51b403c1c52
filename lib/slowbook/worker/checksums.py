"""Fingerprints of what reaches a step and what it returns, from an untimed pass."""

import hashlib
from typing import Any, Dict, List

from .loop import Loop
from .workload import tensors


def collect(loop: Loop, steps: int) -> List[Dict[str, Any]]:
    rows = []
    for _ in range(steps):
        batch = loop.next_batch()
        digests = [_digest(tensor) for tensor in tensors(batch)]
        outputs = [_moments(tensor) for tensor in tensors(loop.step(batch))]
        rows.append({"batch": digests, "output": outputs})
        loop.heartbeat()
    return rows


def _as_doubles(tensor: Any) -> Any:
    import torch

    return torch.as_tensor(tensor).detach().cpu().double().contiguous()


def _digest(tensor: Any) -> str:
    values = _as_doubles(tensor)
    return hashlib.sha256(repr(tuple(values.shape)).encode() + values.numpy().tobytes()).hexdigest()


def _moments(tensor: Any) -> Dict[str, Any]:
    """Outputs may differ by rounding, so they get sums that can be compared with a tolerance."""
    import torch

    values = _as_doubles(tensor)
    flat = values.flatten()
    # Weights that vary with position notice values that have moved.
    weights = torch.arange(len(flat), dtype=torch.float64).cos()
    sums = [flat.abs().sum(), flat.sum(), (flat * weights).sum()]
    return {"shape": list(values.shape), "sums": [float(total) for total in sums]}
