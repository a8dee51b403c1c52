"""Fingerprint the batch that each step receives, and the output that it returns."""

from typing import Any, List

from slowbook.records.passes import Checksum, OutputFingerprint
from slowbook.records.steps import Amount
from slowbook.worker.batches import tensors
from slowbook.worker.fingerprints import digest, fingerprint
from slowbook.worker.recorder import Recorder, Routine


def collect(recorder: Recorder, steps: int) -> Routine:
    """Run some steps, and return a checksum of each one's batch and output."""
    batches: List[List[str]] = []
    taken: List[Checksum] = []

    def on_output(returned: Any) -> None:
        """Store the hashes of a finished step's batch, and the fingerprints of its output."""
        taken.append(Checksum(batches[-1], list(map(_output, _as_tensors(returned)))))

    # Hash each batch as it is fetched, since the step may change it in place.
    recorder.events.after_fetch.append(lambda _, batch: batches.append(_digests(batch)))
    recorder.events.step_returns.append(on_output)
    yield from recorder.window(Amount(steps))
    return taken


def _digests(batch: Any) -> List[str]:
    """Return an exact digest of each tensor in a batch."""
    return [digest([tuple(tensor.shape), tensor]) for tensor in _as_tensors(batch)]


def _output(tensor: Any) -> OutputFingerprint:
    """Return an output tensor's shape, and a few numbers that summarize its values."""
    return OutputFingerprint(list(tensor.shape), fingerprint(tensor))


def _as_tensors(value: Any) -> List[Any]:
    """Return the tensors in a value. Arrays are converted, so that equal values match."""
    import torch

    return [torch.as_tensor(tensor) for tensor in tensors(value)]
