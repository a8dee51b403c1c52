"""Measure what a 16-bit type or TF32 would gain. These are never in the patch."""

from typing import Any

from slowbook_diagnose.fixes.inside import switches
from slowbook_diagnose.fixes.proposal import Causes, Proposal
from slowbook_diagnose.profile.inside.timeline import PRODUCTS
from slowbook_diagnose.profile.measurements import Measurements

LEAST_SHARE = 0.2  # of the time, in matrix products. The fix saves only a part of that


def propose(measured: Measurements, causes: Causes) -> list[Proposal]:
    """Propose lower precisions, if much of the time is in float32 matrix products."""
    share = measured.breakdown.operator_share(PRODUCTS)
    if share < LEAST_SHARE or measured.evidence.calls.product_types != ["float32"]:
        return []
    advice = "Run the forward pass under torch.autocast"
    ways: list[tuple[str, str, Any]] = [("bfloat16", f"{advice}.", switches.Autocast("bfloat16"))]
    capability = measured.recording.capability
    if capability and capability < [8, 0]:  # a T4 or V100 has neither bfloat16 nor TF32
        ways = [("float16", f"{advice}, with a GradScaler.", switches.Autocast("float16"))]
    elif measured.recording.on_gpu:
        ways.append(("TF32", 'Call torch.set_float32_matmul_precision("high").', switches.Tf32()))
    return [Proposal(name, share, advice, on, changes="precision") for name, advice, on in ways]
