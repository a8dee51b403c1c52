"""Use torch.inference_mode() in place of torch.no_grad(). Each small call is then cheaper."""

import functools

from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.fixes.candidate import Candidate, Causes
from slowbook.diagnose.fixes.reliance import Reliance
from slowbook.diagnose.patching.patch import Patch
from slowbook.diagnose.probe import switches
from slowbook.records.location import Location

RISK = "if later code trains on a tensor that is made there, or changes one in place"
MOST_SAVED = 0.25  # of the time in such a block, where all its calls are small


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    if not (block := measured.evidence.no_grad):
        return []
    overhead = 1 - measured.account.arithmetic_share("forward", "backward", "optimizer", "rollout")
    return [
        Candidate(
            "torch.inference_mode()",
            MOST_SAVED * min(block.share, overhead),
            f"Use torch.inference_mode() in place of torch.no_grad(), at {block.line}.",
            switches.InferenceMode(block.line, block.is_open),
            functools.partial(write, block.line),
            relies_on=(Reliance(RISK, names=r"^(backward|grad|\w+[^_]_)$"),),
        )
    ]


def write(line: Location, patch: Patch) -> None:
    call = patch.call(line, "no_grad")
    call.source.need_import("torch")
    call.source.replace(call.node, "torch.inference_mode()")
