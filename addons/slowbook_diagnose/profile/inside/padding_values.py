"""Find the padding in a batch's rows."""

from collections.abc import Iterator
from typing import Any

from slowbook.worker.batches import tensors
from slowbook_diagnose.profile.inside.evidence import PaddingStats


def first_padding(given: Any) -> PaddingStats | None:
    """Measure the padding of the first input tensor whose rows vary in length."""
    shaped = [t for t in tensors(given) if hasattr(t, "grad_fn") and 2 <= t.dim() <= 4]
    paddings = (_padding_of(tensor, axis) for tensor in shaped[:2] for axis in _axes(tensor))
    return next(filter(None, paddings), None)


def rows_of_data(given: Any) -> Iterator[tuple[Any, bool]]:
    """Yield each input tensor's shape and dtype, and whether the tensor is padded.

    Masks and position indices are left out.
    """
    for tensor in tensors(given):
        if hasattr(tensor, "grad_fn") and 2 <= tensor.dim() <= 4 and not tensor.is_sparse:
            is_mask = bool(((tensor == 0) | (tensor == 1)).all())
            if not (is_mask or bool((tensor == tensor[:1]).all())):
                is_padded = any(_padding_of(tensor, axes) for axes in _axes(tensor))
                yield (tensor.shape, tensor.dtype), is_padded


def _axes(tensor: Any) -> list[tuple[int, int]]:
    """Return the pairs of batch axis and sequence axis that a tensor may have."""
    is_matrix = tensor.dim() == 2 and tensor.is_floating_point()  # whose columns are features
    return list(
        dict.fromkeys([(0, 1), (0, tensor.dim() - 1), *([(1, 0)] if not is_matrix else [])])
    )


def _padding_of(tensor: Any, axes: tuple[int, int]) -> PaddingStats | None:
    """Measure a tensor's padding along one axis, or return None if it is not padded."""
    if tensor.is_sparse or tensor.shape[axes[0]] < 2 or tensor.shape[axes[1]] < 8:
        return None
    rows = tensor.detach().movedim(axes, (0, 1))
    rows = rows.reshape(*rows.shape[:2], -1)
    for ordered in (rows, rows.flip(1)):  # padded on the right, or on the left
        is_padding = (ordered == ordered[:, -1, 0].cpu().double().mode().values.item()).all(dim=2)
        lengths = rows.shape[1] - is_padding.flip(1).int().cumprod(dim=1).sum(dim=1)
        content = int(lengths.sum())
        within = content - int((~is_padding).sum())
        # A blank border is the same in every row, and a sparse row has as many gaps within it.
        most_are_padded = 2 * int((lengths < rows.shape[1]).sum()) > len(rows)
        vary = len(lengths.unique()) > 1 and int(lengths.min()) > 0
        if most_are_padded and vary and within <= 0.1 * content:
            sizes = rows.shape[1], content / len(rows), int(lengths.max())
            return PaddingStats(*sizes)
    return None
