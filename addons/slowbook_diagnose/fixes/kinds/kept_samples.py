"""Make a small dataset's samples once, where they are the same in every epoch."""

import functools

from slowbook_diagnose.causes.kinds.input import lost_to_loading
from slowbook_diagnose.fixes.inside import switches
from slowbook_diagnose.fixes.kinds import loader_settings
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.fixes.precondition import Precondition
from slowbook_diagnose.fixes.proposal import LOADER, UNCHANGED, Causes, Proposal
from slowbook_diagnose.profile.measurements import Measurements
from slowbook_diagnose.training.inside.records import LoaderUse

RISK = "if the dataset or its transforms change later, or that line makes a loader that augments"
MOST_BYTES, MOST_MEMORY_SHARE = 1 << 30, 0.1  # the second is of the host's free memory
MOST_SECONDS = 30.0  # to load all samples, which every trial has to wait for
TIMED_SECONDS = 1.0  # to load the few samples that the quick A/B test uses


def propose(measured: Measurements, causes: Causes) -> list[Proposal]:
    """Propose caching the dataset's samples in a list, if they never change and fit in memory."""
    samples, recording = measured.evidence.steady_samples, measured.recording
    if not (samples and measured.loader) or measured.epochs < 2 or measured.restarts_every_step:
        return []
    most_bytes = MOST_BYTES if recording.on_gpu else MOST_MEMORY_SHARE * recording.free_bytes
    if samples.samples * samples.sample_bytes > min(most_bytes, MOST_BYTES):
        return []
    if measured.evidence.loading.can_index_batches:  # which is a better fix
        return []
    if samples.samples * samples.seconds > MOST_SECONDS or measured.loader.by_trainer:
        return []
    return [
        Proposal(
            "samples made once",
            lost_to_loading(measured) * samples.share * min(0.99, 1 - 1 / measured.epochs),
            f"Give the DataLoader at {measured.made_at} a list of its samples, made once.",
            switches.KeptSamples(min(samples.samples, 1 + int(TIMED_SECONDS / samples.seconds))),
            functools.partial(write, measured),
            causes=("repeated_work", "input"),
            preconditions=(Precondition(RISK, "", measured.made_at, _why_samples_change),),
            group=LOADER,
            against=UNCHANGED,
            changes_loading=True,
        )
    ]


def _why_samples_change(loader: LoaderUse) -> str:
    """Return why this loader's samples cannot be cached, or an empty string."""
    changed = loader.changed_by_the_job
    return loader.fetch_changes or (changed and f"the job changes {changed} between epochs")


def write(measured: Measurements, patch: Patch) -> None:
    """Give the DataLoader a list of all samples, and remove its workers."""
    call = patch.call(measured.made_at, "DataLoader")
    dataset = call.named("dataset", 0, replace=False)
    call.write("dataset", f"[{dataset}[index] for index in range(len({dataset}))]", 0)
    if measured.workers:
        loader_settings.write(measured, {"num_workers": 0}, patch)
