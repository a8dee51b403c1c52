"""Inspect batches and loaders of any type, and seed random generators."""

import random
import sys
from typing import Any, Iterator, Optional

from slowbook.worker import patching

PLAIN_TYPES = (bool, int, float, str)
RANK_SEED = 1000003  # times the rank, so that ranks with no seed draw different numbers
MOST_FIELDS = 12  # in a batch; a longer list more likely holds samples than fields


def leaves(value: Any) -> Iterator[Any]:
    """Yield each item inside a value's nested lists, tuples and mappings, or the value itself."""
    kind = type(value)
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from leaves(item)
    elif callable(getattr(kind, "keys", None)) and not hasattr(kind, "__array__"):
        for key in value.keys():  # noqa: SIM118 - it may not be a dict
            yield from leaves(value[key])
    else:
        yield value


def tensors(value: Any) -> Iterator[Any]:
    """Yield the tensors and arrays in a batch, however it is nested."""
    # The class torch.FloatTensor has a tensor's attributes, but is not a tensor.
    return (leaf for leaf in leaves(value) if hasattr(leaf, "shape") and not isinstance(leaf, type))


def local(tensor: Any) -> Any:
    """Return this rank's part of a sharded tensor, or else the tensor itself."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def leading_dimension(batch: Any) -> Optional[float]:
    """Return a batch's size from its first tensor, or None if that would be a guess."""
    # This runs in every step, so the usual batch is spared the search.
    first = batch[0] if type(batch) in (list, tuple) and 0 < len(batch) <= MOST_FIELDS else batch
    shape: Any = getattr(first, "shape", None)
    if shape is None:
        if isinstance(first, (list, tuple)) and (first is not batch or len(batch) > MOST_FIELDS):
            return None
        shape = next((tensor.shape for tensor in tensors(batch)), ())
    return shape[0] if len(shape) else None


def length(loader: Any) -> Optional[int]:
    """Return `len(loader)`, or None if the loader has no length."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def seed_all(seed: int) -> None:
    """Seed Python's random generator, and those of NumPy and torch if they are imported."""
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


def seed_on_import(seed: int) -> None:
    """Seed each random generator as its library is imported. A job's own seed overrides this."""
    random.seed(seed)
    patching.after_import("numpy.random", lambda: sys.modules["numpy.random"].seed(seed))
    patching.after_import("torch", lambda: sys.modules["torch"].manual_seed(seed))
