"""Try fewer or more threads, whichever cause was found."""

from slowbook_diagnose.fixes.kinds import loader_settings
from slowbook_diagnose.fixes.proposal import Causes, Proposal
from slowbook_diagnose.profile.measurements import Measurements

ALWAYS_TRIED = 0.05  # the least share assumed, since what fewer threads save is not known
CLEARLY_SLOWER = 1.25  # time ratio to the job's own thread count, in the probe's few rounds


def propose(measured: Measurements, causes: Causes) -> list[Proposal]:
    """Propose other torch thread counts: the fastest smaller one, and one thread for each core."""
    recording, ratios, cause = measured.recording, measured.thread_ratios, causes.get("threads")
    if recording.on_gpu and not cause:
        return []
    fewer = min(ratios, key=ratios.__getitem__, default=1)
    counts = sorted({fewer, recording.cores} - {recording.threads})
    if recording.threads > recording.cores and ratios:
        counts = [fewer]
    # More threads help only the arithmetic on large tensors.
    large = measured.breakdown.share("forward", "backward", "validation", "optimizer")
    return [
        loader_settings.proposal(measured, {"threads": count}, 0.0)._replace(
            share=max(1 - ratios.get(count, 1.0), ALWAYS_TRIED)
            if count < recording.threads
            else large * (1 - recording.threads / count),
            causes=("threads",),
            changes="rounding",
            group="threads",
            ratios=[ratios[count]] if ratios.get(count, 0) > CLEARLY_SLOWER else (),
            against=None,
            needs_new_process=False,
            needs_whole_epochs=False,
            changes_loading=False,
        )
        for count in counts
    ]
