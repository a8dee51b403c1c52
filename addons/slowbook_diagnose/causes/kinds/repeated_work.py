"""The same result is computed again from the same inputs."""

from slowbook.quantities import count
from slowbook_diagnose.causes.cause import Found, Rule, largest
from slowbook_diagnose.profile.measurements import Measurements

RECOMPUTING = r"^torch/utils/checkpoint.py:.*(recompute_fn|CheckpointFunction.forward)$"


@Rule("repeated_work")
def repeated_work(measured: Measurements) -> Found | None:
    """Find the costliest computation that is repeated on the same inputs."""
    return largest(_of_calls(measured), _of_a_prefix(measured), _of_checkpoints(measured))


def _of_checkpoints(measured: Measurements) -> Found | None:
    """Find recomputation by gradient checkpointing, where the activations would fit anyway."""
    if not measured.has_room_for_activations:  # the job then needs checkpointing to fit
        return None
    recording = measured.recording
    lines = [*measured.checkpointing_lines, measured.evidence.calls.checkpointing_set_at]
    return Found(
        measured.breakdown.share_under(RECOMPUTING),
        lines[0],
        "running layers a second time, for gradient checkpointing,",
        f"Their activations take up to {measured.evidence.calls.saved_bytes / 2**20:,.0f} MiB, "
        f"and {recording.free_bytes / 2**20:,.0f} MiB are free.",
        phases=("forward", "backward"),
    )


def _of_calls(measured: Measurements) -> Found | None:
    """Find a function or module that is called again with the same inputs."""
    if not (calls := measured.evidence.repeated):
        return None
    phases = measured.breakdown.shares_by(lambda p: p.phase if calls.includes(p.location) else "")
    return Found(
        calls.share,
        calls.called_at,
        f"computing the same result of {calls.name} again",
        f"{count(calls.calls, 'call')} of it had {count(calls.distinct, 'set')} of inputs, and "
        "the same inputs always gave the same result.",
        phases=tuple(phases) or ("data",),  # with no samples of its own, it ran in a worker
    )


def _of_a_prefix(measured: Measurements) -> Found | None:
    """Find a model that is run again on a prefix of its input, as with no key-value cache."""
    if not (prefix := measured.evidence.prefix):
        return None
    return Found(
        prefix.share * measured.breakdown.share("forward"),
        prefix.called_at,
        "running the model again on the start of its input",
        f"Of the positions that it is given, {prefix.share:.0%} are its last input, unchanged. "
        "The share assumes that its time is proportional to their number.",
        phases=("forward",),
    )
