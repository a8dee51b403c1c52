"""Save and restore the global random generators of Python, NumPy and torch."""

import importlib
import random
import sys
from typing import Any


def get_state(with_gpus: bool = False) -> dict[str, Any]:
    """Return the state of Python's, NumPy's and torch's random number generators."""
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy.random")
    on_gpus = torch.cuda.get_rng_state_all() if with_gpus and torch.cuda.is_initialized() else None
    state = {"python": random.getstate(), "torch": torch.get_rng_state(), "gpus": on_gpus}
    return dict(state, numpy=numpy and numpy.get_state())


def set_state(state: dict[str, Any]) -> None:
    """Restore the random number generators to a state from `get_state`."""
    torch = sys.modules["torch"]
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if state["gpus"] and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["gpus"])
    if state["numpy"]:
        importlib.import_module("numpy.random").set_state(state["numpy"])
