"""Make a small dataset's samples once, where they are the same in every epoch."""

import functools

from slowbook.diagnose.analysis.causes.repeated_work import repeated_samples
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.fixes import loader_settings
from slowbook.diagnose.fixes.candidate import AS_IT_IS, LOADER, Candidate, Causes
from slowbook.diagnose.fixes.precondition import Precondition
from slowbook.diagnose.patching.patch import Patch
from slowbook.diagnose.probe import switches
from slowbook.records.training import LoaderUse

RISK = "if the dataset or its transforms change later, or that line makes a loader that augments"
MOST_SECONDS = 30.0  # to make them all, which every trial has to wait for
TIMED_SECONDS = 1.0  # of those, for the part with which it is screened


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    samples, found = measured.evidence.steady_samples, repeated_samples(measured)
    if not (samples and found and measured.loader) or measured.restarts_every_step:
        return []
    if samples.samples * samples.seconds > MOST_SECONDS or measured.loader.by_trainer:
        return []
    return [
        Candidate(
            "samples made once",
            found.share,
            f"Give the DataLoader at {measured.made_at} a list of its samples, made once.",
            switches.KeptSamples(min(samples.samples, 1 + int(TIMED_SECONDS / samples.seconds))),
            functools.partial(write, measured),
            mends=("repeated_work", "input"),
            preconditions=(Precondition(RISK, "", measured.made_at, _is_unsteady),),
            group=LOADER,
            against=AS_IT_IS,
            changes_loading=True,
        )
    ]


def _is_unsteady(loader: LoaderUse) -> str:
    changed = loader.changed_by_the_job
    return loader.fetch_changes or (changed and f"the job changes {changed} between epochs")


def write(measured: Measurements, patch: Patch) -> None:
    call = patch.call(measured.made_at, "DataLoader")
    dataset = call.named("dataset", 0, replace=False)
    call.write("dataset", f"[{dataset}[index] for index in range(len({dataset}))]", 0)
    if measured.workers:
        loader_settings.write(measured, {"num_workers": 0}, patch)
