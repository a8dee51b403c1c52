"""The same result is computed again from the same inputs."""

import math

from slowbook.diagnose.analysis.cause import LEAST_SHARE, Found, Rule, largest
from slowbook.diagnose.analysis.causes.input import lost_to_loading
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.quantities import count

RECOMPUTING = r"^torch/utils/checkpoint.py:.*(recompute_fn|CheckpointFunction.forward)$"
MOST_KEPT_BYTES, MOST_KEPT_SHARE = 1 << 30, 0.1  # the second is of the free memory
EXPLAINS = ("input", "small_operators", "bookkeeping", "rollout", "allocator")


@Rule("repeated_work", explains=EXPLAINS)
def repeated_work(measured: Measurements) -> Found | None:
    return largest(_of_calls(measured), _of_a_prefix(measured), _of_checkpoints(measured))


def _of_checkpoints(measured: Measurements) -> Found | None:
    if not measured.has_room_for_activations:  # it is then the price of fitting at all
        return None
    recording = measured.recording
    lines = [*measured.checkpointing_lines, measured.evidence.calls.checkpointing_set_at]
    return Found(
        measured.account.share_under(RECOMPUTING),
        lines[0],
        "running layers a second time, for gradient checkpointing,",
        f"Their activations take up to {measured.evidence.calls.saved_bytes / 2**20:,.0f} MiB, "
        f"and {recording.free_bytes / 2**20:,.0f} MiB are free.",
    )


def _of_calls(measured: Measurements) -> Found | None:
    if not (calls := measured.evidence.repeated):
        return None
    return Found(
        calls.share,
        calls.called_at,
        f"computing the same result of {calls.name} again",
        f"{count(calls.calls, 'call')} of it had {count(calls.distinct, 'set')} of inputs, and "
        "the same inputs always gave the same result.",
    )


def _of_a_prefix(measured: Measurements) -> Found | None:
    if not (prefix := measured.evidence.prefix):
        return None
    return Found(
        prefix.share * measured.account.share("forward"),
        prefix.called_at,
        "running the model again on the start of its input",
        f"Of the positions that it is given, {prefix.share:.0%} are its last input, unchanged. "
        "The share takes its time to grow in step with their number.",
    )


@Rule("repeated_work")
def repeated_samples(measured: Measurements) -> Found | None:
    """Find samples that are made again in each epoch. Their time is a part of `input`."""
    samples, calls = measured.evidence.steady_samples, repeated_work(measured)
    if not samples or measured.epochs < 2 or (calls and calls.share >= LEAST_SHARE):
        return None
    if measured.evidence.loading.can_index_batches or not fit_in_memory(measured):
        return None
    mebibytes = math.ceil(samples.samples * samples.sample_bytes / 2**20)
    return Found(
        lost_to_loading(measured) * samples.share * min(0.99, 1 - 1 / measured.epochs),
        measured.made_at,
        "within the wait for data, making the same samples again in each epoch",
        "Samples that were fetched twice were the same, and drew no random numbers. All "
        f"{samples.samples:,} would take {mebibytes:,.0f} MiB.",
    )


def fit_in_memory(measured: Measurements) -> bool:
    samples, recording = measured.evidence.steady_samples, measured.recording
    most = MOST_KEPT_BYTES if recording.on_gpu else MOST_KEPT_SHARE * recording.free_bytes
    return bool(samples and samples.samples * samples.sample_bytes <= min(most, MOST_KEPT_BYTES))
