"""Fingerprints of what reaches a step and what it returns."""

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
        """Store the checksum of the step that has just returned."""
        taken.append(Checksum(batches[-1], list(map(_output, _as_tensors(returned)))))

    # As it is fetched, since the step may change it.
    recorder.events.after_fetch.append(lambda _, batch: batches.append(_digests(batch)))
    recorder.events.step_returns.append(on_output)
    yield from recorder.window(Amount(steps))
    return taken


def _digests(batch: Any) -> List[str]:
    """Return an exact digest of each tensor in a batch."""
    return [digest([tuple(tensor.shape), tensor]) for tensor in _as_tensors(batch)]


def _output(tensor: Any) -> OutputFingerprint:
    """Return an output tensor's shape and fingerprint."""
    return OutputFingerprint(list(tensor.shape), fingerprint(tensor))


def _as_tensors(value: Any) -> List[Any]:
    """Return the tensors in a value. Arrays are converted, so that equal values match."""
    import torch

    return [torch.as_tensor(tensor) for tensor in tensors(value)]
