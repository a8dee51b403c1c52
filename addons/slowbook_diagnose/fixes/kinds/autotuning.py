"""Turn cuDNN's autotuning on where shapes are few, and off where they vary."""

import functools

from slowbook_diagnose.fixes.inside import switches
from slowbook_diagnose.fixes.patching import Unwritable
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.fixes.proposal import Causes, Proposal
from slowbook_diagnose.profile.measurements import Measurements


def propose(measured: Measurements, causes: Causes) -> list[Proposal]:
    """Propose `cudnn.benchmark` on if convolutions see few input shapes, or off if they vary."""
    if not measured.recording.on_gpu:
        return []
    cause, on = causes.get("shapes"), not measured.evidence.calls.autotunes
    convolves = any("conv" in operator.name for operator in measured.operators)
    if not (convolves and measured.recording.distinct_shapes <= 2 if on else cause):
        return []
    change = f"torch.backends.cudnn.benchmark = {on}"
    return [
        Proposal(
            change,
            cause.share if cause and not on else measured.breakdown.share("forward", "backward"),
            f"Put {change} after the imports.",
            switches.Settings({"cudnn_benchmark": on}),
            functools.partial(write, on, change),
            changes="rounding",
            needs_new_process=True,  # a plan that is cached cannot be chosen again
        )
    ]


def write(on: bool, line: str, patch: Patch) -> None:
    """Set `cudnn.benchmark` where the script assigns it, or after the imports."""
    source = patch.source()
    if source.assign_again(r"(.*\.)?cudnn\.benchmark", repr(on)):
        return
    if not on:
        raise Unwritable("it is turned on in another file")
    source.add_after_imports(line)
