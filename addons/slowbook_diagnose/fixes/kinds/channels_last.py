"""Convolutions are often faster with their channels stored last."""

from slowbook_diagnose.fixes.inside import switches
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.fixes.precondition import Precondition
from slowbook_diagnose.fixes.proposal import Causes, Proposal
from slowbook_diagnose.profile.inside.timeline import CONVOLUTIONS
from slowbook_diagnose.profile.measurements import Measurements

RISK = "if later code calls .view() on the weights or on a layer's output"
LEAST_SHARE = 0.15  # of the time, in convolutions. The fix saves only a part of that


def propose(measured: Measurements, causes: Causes) -> list[Proposal]:
    """Propose channels_last, if much of the time is in channels-first convolutions."""
    share = measured.breakdown.operator_share(CONVOLUTIONS)
    if share < LEAST_SHARE or not measured.evidence.calls.has_channels_first:
        return []
    return [
        Proposal(
            "channels_last",
            share,
            "Call .to(memory_format=torch.channels_last) on the model, where it is made.",
            switches.ChannelsLast(),
            write,
            changes="rounding",
            preconditions=(Precondition(RISK, names="^view"),),
        )
    ]


def write(patch: Patch) -> None:
    """Pass the job's own flag for channels_last, or convert each model where it is made."""
    if not patch.pass_flag("(use_)?channels_last", False, True):
        patch.add_after_models("{}.to(memory_format=torch.channels_last)")
