"""Never in the patch: what bfloat16 or TF32 would gain."""

from typing import Any

from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.fixes.candidate import Candidate, Causes
from slowbook.diagnose.probe import switches
from slowbook.diagnose.timeline import PRODUCTS

LEAST_SHARE = 0.2  # in products, of which it saves only a part


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    share = measured.account.operator_share(PRODUCTS)
    if share < LEAST_SHARE or measured.evidence.calls.product_types != ["float32"]:
        return []
    ways: list[tuple[str, str, Any]] = [
        ("bfloat16", "Run the forward pass under torch.autocast.", switches.Bfloat16())
    ]
    if measured.recording.on_gpu:
        ways.append(("TF32", 'Call torch.set_float32_matmul_precision("high").', switches.Tf32()))
    return [Candidate(name, share, advice, on, changes="precision") for name, advice, on in ways]
