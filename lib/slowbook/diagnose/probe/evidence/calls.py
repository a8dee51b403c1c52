"""Note what the job computes on, from the calls that are followed."""

from __future__ import annotations

import math
from typing import Any, Callable

from ....records.location import Location
from ....worker import models, stacks
from ....worker.batches import tensors
from ....worker.recorder import Routine
from ...evidence import (
    Calls,
)
from ...timeline import CONVOLUTIONS, PRODUCTS
from ..lab import Lab
from .probe import Probe


class CallKinds(Probe):
    def watch(self, lab: Lab) -> None:
        self._elements, self._has_channels_first = 0, False
        self._is_float32: list[bool] = []  # of each product

    def on_model_input(self, given: Any) -> None:
        self._elements += sum(each.numel() for each in tensors(given) if hasattr(each, "numel"))

    def on_call(self, function: Any, arguments: Any, options: Any, seconds: float) -> None:
        import torch

        name = getattr(function, "__name__", "")
        if name in PRODUCTS and arguments:
            is_cast = torch._C._is_any_autocast_enabled()  # noqa: SLF001
            self._is_float32.append(not is_cast and arguments[0].dtype == torch.float32)
        if name in CONVOLUTIONS and len(arguments) > 1 and arguments[0].dim() == 4:
            # A 1×1 or depthwise weight is in both layouts at once, and then the input decides.
            weight = arguments[1]
            deciding = arguments[0] if 1 in (weight.shape[1], weight.shape[2:].numel()) else weight
            is_last = deciding.is_contiguous(memory_format=torch.channels_last)
            self._has_channels_first |= not is_last

    def look(self, lab: Lab) -> Routine:
        import torch

        yield from ()
        is_float32 = bool(self._is_float32) and all(self._is_float32)
        autotunes = bool(torch.backends.cudnn.benchmark)
        return Calls(self._elements, self._has_channels_first, is_float32, autotunes)


class Evaluation(Probe):
    """Finds a line at which a model that is only evaluated records for a backward pass."""

    def look(self, lab: Lab) -> Routine:
        moments, trains = lab.timeline.moments, lab.timeline.trains
        validations = {each.step for each in moments if each.place.phase == "validation"}
        if trains and not validations:
            return None
        period = math.ceil(len(lab.timeline.numbers) / len(validations)) if trains else 1
        if period * lab.step_seconds > lab.seconds / 3:
            return None
        training = {m.place.location for m in moments if m.place.phase in ("forward", "backward")}
        found: list[Location] = []

        def calling(model: Any, call: Callable[[], Any]) -> Any:
            output, line = call(), stacks.caller()
            records = any(getattr(each, "requires_grad", False) for each in tensors(output))
            if line and records and not (trains and (model.training or line in training)):
                found.append(line)
            return output

        with models.calls_through(calling):
            yield from lab.steps(period + 1)
        return found[0] if found else None
