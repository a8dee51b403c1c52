"""Fingerprints of what reaches a step and what it returns."""

from typing import Any, List

from slowbook.records.passes import Checksum, Output
from slowbook.records.steps import Amount
from slowbook.worker.batches import tensors
from slowbook.worker.fingerprints import digest, fingerprint
from slowbook.worker.recorder import Recorder, Routine


def collect(recorder: Recorder, steps: int) -> Routine:
    batches: List[List[str]] = []
    taken: List[Checksum] = []

    def on_output(returned: Any) -> None:
        taken.append(Checksum(batches[-1], list(map(_output, _as_tensors(returned)))))

    # As it is fetched, since the step may change it.
    recorder.events.after_fetch.append(lambda _, batch: batches.append(_digests(batch)))
    recorder.events.step_returns.append(on_output)
    yield from recorder.window(Amount(steps))
    return taken


def _digests(batch: Any) -> List[str]:
    return [digest([tuple(tensor.shape), tensor]) for tensor in _as_tensors(batch)]


def _output(tensor: Any) -> Output:
    return Output(list(tensor.shape), fingerprint(tensor))


def _as_tensors(value: Any) -> List[Any]:
    """Convert arrays, so that an array and a tensor with the same values count as the same."""
    import torch

    return [torch.as_tensor(tensor) for tensor in tensors(value)]
