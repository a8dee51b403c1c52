"""Fingerprints of what reaches a step and what it returns."""

from typing import Any, List

from slowbook.records.passes import Checksum, Moments
from slowbook.records.steps import Amount
from slowbook.worker.batches import tensors
from slowbook.worker.passes.samples import digest
from slowbook.worker.recorder import Recorder, Routine


def collect(recorder: Recorder, steps: int) -> Routine:
    batches: List[List[str]] = []
    taken: List[Checksum] = []

    def on_output(returned: Any) -> None:
        taken.append(Checksum(batches[-1], [_moments(tensor) for tensor in tensors(returned)]))

    # As it is fetched, since the step may change it.
    recorder.events.after_fetch.append(lambda _, batch: batches.append(_digests(batch)))
    recorder.events.step_returns.append(on_output)
    yield from recorder.window(Amount(steps))
    return taken


def _digests(batch: Any) -> List[str]:
    """Convert first, so that an array and a tensor with the same values count as the same."""
    doubles = map(_as_doubles, tensors(batch))
    return [digest([tuple(values.shape), values.numpy()]) for values in doubles]


def _as_doubles(tensor: Any) -> Any:
    import torch

    return torch.as_tensor(tensor).detach().cpu().double().contiguous()


def _moments(tensor: Any) -> Moments:
    import torch

    values = _as_doubles(tensor)
    flat = values.flatten()
    # Weights that vary with position notice values that have moved.
    weights = torch.arange(len(flat), dtype=torch.float64).cos()
    sums = [flat.abs().sum(), flat.sum(), (flat * weights).sum()]
    return Moments(list(values.shape), [float(total) for total in sums])
