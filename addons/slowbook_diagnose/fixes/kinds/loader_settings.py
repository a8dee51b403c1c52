"""Change loader settings and thread counts together. The quick test picks among a few."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from slowbook.worker.overrides import LOADER_SETTINGS
from slowbook_diagnose.causes.cause import LEAST_SHARE
from slowbook_diagnose.causes.kinds.input import has_rare_slow_batches
from slowbook_diagnose.fixes.inside import switches
from slowbook_diagnose.fixes.patching import Unwritable
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.fixes.precondition import Precondition
from slowbook_diagnose.fixes.proposal import LOADER, UNCHANGED, Causes, Proposal
from slowbook_diagnose.profile.inside.evidence import LoaderTimes
from slowbook_diagnose.profile.measurements import Measurements
from slowbook_diagnose.training.inside.records import LoaderUse

LOADER_CALL = r"\w*Loader"
LONG_EPOCH_SECONDS = 2.0
DEEP_BUFFER = 8
HEADROOM = 1.25  # workers also pass their batches on, and some batches take longer
COSTLY_START = 0.03  # of an epoch
CAUSES_FIXED: tuple[str, ...] = ("input", "restart", "threads")
# For each setting: its risk, and a function that says why the risk applies to a loader, or "".
RISKS: dict[str, tuple[str, Callable[[LoaderUse], str]]] = {
    "num_workers": (
        "if the dataset keeps an open file, a count, a cache or other state, of which each worker "
        "has its own copy; or if that line makes other loaders too",
        lambda loader: (
            loader.fetch_changes and f"{loader.fetch_changes}, so workers could give other samples"
        ),
    ),
    "persistent_workers": (
        "if the job changes its dataset or transforms between epochs, which persistent workers "
        "would not see",
        lambda loader: (
            loader.changed_by_the_job
            and f"the job changes {loader.changed_by_the_job} between epochs, which persistent "
            "workers would not see"
        ),
    ),
    "in_order": (
        "if anything relies on the order of the batches",
        lambda loader: (
            "that line makes a loader that does not shuffle" if not loader.shuffles else ""
        ),
    ),
}


def propose(measured: Measurements, causes: Causes) -> list[Proposal]:
    """Propose a few combinations of DataLoader settings and threads, if loading slows the job."""
    kinds = {"threads", "restart"} if measured.restarts_every_step else set(CAUSES_FIXED)
    if not measured.workers:  # its threads then have a fix of their own
        kinds.remove("threads")
    if not any(kind in causes for kind in kinds):
        return []
    share = min(1.0, sum(causes[kind].share for kind in CAUSES_FIXED if kind in causes))
    now: dict[str, Any] = {"threads": measured.recording.threads}
    now |= measured.loader._asdict() if measured.loader else {}
    settings = {}
    for wanted in _settings_to_try(measured):
        if changes := {name: value for name, value in wanted.items() if value != now[name]}:
            fix = proposal(measured, changes, share)
            settings[fix.change] = fix
    return [*settings.values(), *_of_validation(measured)]


def _of_validation(measured: Measurements) -> list[Proposal]:
    """Propose persistent workers for a validation loader that is made on its own line."""
    held, kept = measured.recording.held_out, {"persistent_workers": True}
    if not held or held.loader.made_at == measured.made_at or not measured.held_out_restart:
        return []
    risk, why_not = RISKS["persistent_workers"]
    return [
        Proposal(
            "persistent_workers=True for validation",
            measured.held_out_restart,
            f"Pass persistent_workers=True to the DataLoader at {held.loader.made_at}.",
            write=functools.partial(_write_settings, held.loader._asdict(), kept),
            causes=("restart",),
            preconditions=(Precondition(risk, "", held.loader.made_at, why_not),),
            changes_loading=True,
        )
    ]


def _settings_to_try(measured: Measurements) -> Iterator[dict[str, Any]]:
    """Yield the combinations of loader settings and threads that are worth trying."""
    loader, recording = measured.loader, measured.recording
    if measured.workers and measured.has_too_many_threads:
        yield {"threads": _threads_beside(measured, measured.workers)}
    if loader and measured.workers and measured.in_process:
        yield {"num_workers": 0}
    if not (loader and measured.in_a_worker):
        return
    epoch_seconds = (recording.epoch_steps or math.inf) * measured.quiet_step
    starting = measured.in_a_worker.start_seconds - statistics.fmean(measured.in_a_worker.seconds)
    start_counts = starting > COSTLY_START * epoch_seconds
    # Persistent workers would miss a change to the dataset.
    kept = {"persistent_workers": True} if start_counts and not recording.dataset_is_changed else {}
    if measured.workers:
        yield kept
    if measured.workers and has_rare_slow_batches(measured):
        yield {"prefetch_factor": max(DEEP_BUFFER, loader.prefetch_factor)} | kept
        if measured.workers > 1 and loader.in_order:
            yield {"in_order": False}
    counts = [_workers_to_keep_up(measured, measured.in_process or measured.in_a_worker)]
    # A stream that is not sharded is repeated by every worker after the first.
    for workers in counts + ([1] if loader.iterable and not measured.workers else []):
        yield {"num_workers": workers} | kept
        yield {"num_workers": workers, "threads": _threads_beside(measured, workers)} | kept


def _workers_to_keep_up(measured: Measurements, alone: LoaderTimes) -> int:
    """Estimate how many workers would load batches as fast as the step uses them."""
    batch_seconds, cores = statistics.fmean(alone.seconds), measured.recording.cores
    # The job's own wait, where it is the loading, was timed beside the step and at the same speed.
    loading = (
        batch_seconds * measured.recording.batches_a_step if measured.workers else measured.wait
    )
    needed = math.ceil(HEADROOM * loading / max(measured.quiet_step, 1e-6))
    # Workers that mostly wait, as for storage, need no core of their own.
    mostly_waits = measured.in_process and alone.cpu_seconds < batch_seconds / 2
    return max(1, min(needed, max(8, 2 * cores) if mostly_waits else cores))


def _threads_beside(measured: Measurements, workers: int) -> int:
    """Return a torch thread count that leaves a core free for each DataLoader worker.

    A thread that shares a core with a worker stalls, and one stalled thread stalls all the others.
    The count is never raised, and is unchanged if only one thread is busy.
    """
    recording = measured.recording
    if measured.busy_threads == 1:
        return recording.threads
    return min(recording.threads, max(1, recording.cores - workers))


def proposal(measured: Measurements, overrides: dict[str, Any], share: float) -> Proposal:
    """Build the proposed fix that applies `overrides`: DataLoader settings or a thread count."""
    options = [f"{name}={overrides[name]}" for name in LOADER_SETTINGS if name in overrides]
    changes, advice = [], []
    if options and measured.loader:
        changes.append(", ".join(options))
        passed, receiver = changes[0], "DataLoader"
        if measured.loader.by_trainer:
            passed = ", ".join(f"dataloader_{option}" for option in options)
            receiver = "TrainingArguments of the Trainer that runs"
        spare = ", and drop its other worker options" if options == ["num_workers=0"] else ""
        advice.append(f"Pass {passed} to the {receiver} at {measured.made_at}{spare}.")
    if "threads" in overrides:
        changes.append(f"torch.set_num_threads({overrides['threads']})")
        set_at, constant = measured.recording.threads_set_at, measured.recording.threads_constant
        place = f"in place of {set_at}" if set_at else "after the imports"
        setting = f"{constant} = {overrides['threads']} after the imports"
        advice.append(f"Put {setting}." if constant else f"Put {changes[-1]} {place}.")
    # A few steps timed in the running job would miss the start of a long epoch.
    is_long = (measured.recording.epoch_steps or 0) * measured.total > LONG_EPOCH_SECONDS
    is_missed = is_long and measured.restart > 0.05 * measured.total
    return Proposal(
        "; ".join(changes),
        share,
        "\n".join(advice),
        switches.Settings(overrides),
        functools.partial(write, measured, overrides),
        causes=CAUSES_FIXED,
        changes="sample order" if "in_order" in overrides else "nothing",
        preconditions=tuple(
            Precondition(RISKS[n][0], "", measured.made_at, RISKS[n][1])
            for n in RISKS
            if n in overrides
        ),
        group=LOADER,
        against=UNCHANGED,
        needs_new_process=is_missed or measured.restarts_every_step,
        needs_whole_epochs=measured.share(measured.restart) >= LEAST_SHARE,
        changes_loading=True,
    )


def write(measured: Measurements, overrides: dict[str, Any], patch: Patch) -> None:
    """Write loader settings and a thread count into the source."""
    settings = {name: overrides[name] for name in LOADER_SETTINGS if name in overrides}
    if settings and measured.loader:
        _write_settings(measured.loader._asdict(), settings, patch)
    if "threads" in overrides and (constant := measured.recording.threads_constant):
        module = constant.rpartition(".")[0]
        patch.source().add_after_imports(f"import {module}\n{constant} = {overrides['threads']}")
    elif "threads" in overrides and measured.recording.threads_set_at:
        call = patch.call(measured.recording.threads_set_at, "set_num_threads")
        call.set("threads", measured.recording.threads, overrides["threads"], position=0)
    elif "threads" in overrides:
        patch.source().add_after_imports(f"torch.set_num_threads({overrides['threads']})")


def _write_settings(now: dict[str, Any], settings: dict[str, Any], patch: Patch) -> None:
    """Write loader settings where they come from: a trainer, a flag or the DataLoader call."""
    if now["by_trainer"]:
        for name, value in settings.items():
            if name == "in_order":
                raise Unwritable("the Trainer has no such setting")
            before = None if name == "prefetch_factor" else now[name]
            patch.set_for_trainer("TrainingArguments", f"dataloader_{name}", before, value)
        return
    if not patch.calls(now["made_at"], LOADER_CALL):
        for name, value in settings.items():
            if not patch.pass_flag(name.replace("num_", "(num_|n_)?"), now[name], value):
                raise Unwritable("the DataLoader is made by other code than yours")
        return
    call, by_flag, flags = patch.call(now["made_at"], LOADER_CALL), None, len(patch.flags)
    if "num_workers" in settings:
        call.set("num_workers", now["num_workers"], settings["num_workers"], position=5)
    if len(patch.flags) > flags or "num_workers" not in settings:
        by_flag = call.code("num_workers", position=5)
    for name, without in (("persistent_workers", "False"), ("prefetch_factor", "None")):
        if settings.get("num_workers") == 0 and call.code(name) and not by_flag:
            call.write(name, without)
        elif name in settings and by_flag and not by_flag.isdigit() and not call.code(name):
            # Without workers torch refuses it, and the flag may not be passed next time.
            only_with = f"{settings[name]} if {by_flag} else None"
            call.write(name, f"{by_flag} > 0" if settings[name] is True else only_with)
        elif name in settings:
            call.set(name, now[name], settings[name])
    for name in settings.keys() & {"pin_memory", "in_order"}:
        call.set(name, now[name], settings[name])
