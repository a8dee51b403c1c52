"""Record each operator call with its arguments as source code, so that a script can repeat it."""

import contextlib
import time
from typing import Any, Iterator, List

from slowbook.records.passes import OperatorCall
from slowbook.worker.batches import tensors
from slowbook.worker.machine.devices import Device

MOST_CALLS = 50000


@contextlib.contextmanager
def recorded(device: Device, steps: int) -> Iterator[List[OperatorCall]]:
    """Record and time every operator call in the block. Yield the list of calls."""
    from torch.utils._python_dispatch import TorchDispatchMode

    calls: List[OperatorCall] = []

    class CallRecorder(TorchDispatchMode):
        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            if len(calls) >= MOST_CALLS:
                return operator(*args, **kwargs)
            named = ["{}={}".format(name, _source(value)) for name, value in kwargs.items()]
            arguments = ", ".join([_source(value) for value in args] + named)
            shapes = ", ".join("×".join(map(str, t.shape)) or "scalar" for t in tensors(args))
            device.synchronize()
            began = time.perf_counter()
            result = operator(*args, **kwargs)
            device.synchronize()
            seconds = (time.perf_counter() - began) / steps
            calls.append(OperatorCall(str(operator), arguments, shapes, seconds))
            return result

    with CallRecorder():
        yield calls


def _source(value: Any) -> str:
    """Return source code for an argument. A tensor is given by its shape, strides and dtype."""
    import torch

    if isinstance(value, (list, tuple)):
        return "[{}]".format(", ".join(map(_source, value)))
    if isinstance(value, torch.device):
        return repr(str(value))
    if isinstance(value, float) and not -float("inf") < value < float("inf"):
        return "float('{}')".format(value)
    if not isinstance(value, torch.Tensor):
        return repr(value)
    strides = tuple(value.stride()) if value.layout == torch.strided else ()
    parts = [tuple(value.shape), strides, value.dtype]
    if strides and value.numel() and not (value.is_floating_point() or value.is_complex()):
        parts += [int(value.min()), int(value.max())]  # indices must stay in range
    return "tensor({})".format(", ".join(map(str, parts)))
