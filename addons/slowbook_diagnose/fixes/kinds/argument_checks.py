"""Turn off the validation of distributions' arguments."""

from slowbook_diagnose.fixes.inside import switches
from slowbook_diagnose.fixes.proposal import Causes, Proposal
from slowbook_diagnose.profile.measurements import Measurements

CHECKS = r"^torch/distributions/.*:Distribution\.(__init__|_validate_sample)$"
LINE = "torch.distributions.Distribution.set_default_validate_args(False)"
LEAST_SHARE = 0.01


def propose(measured: Measurements, causes: Causes) -> list[Proposal]:
    """Propose turning off `torch.distributions` argument checks, if they take 1% or more."""
    if (share := measured.breakdown.share_under(CHECKS)) < LEAST_SHARE:
        return []
    return [
        Proposal(
            "no checks of distributions' arguments",
            share,
            f"Put {LINE} after the imports. A NaN will then raise no error there.",
            switches.NoArgumentChecks(),
            lambda patch: patch.source().add_after_imports(LINE),
        )
    ]
