"""Look for denormal numbers and for types other than float32, and time the job without them."""

from __future__ import annotations

import contextlib
import functools
import statistics
import sys
import warnings
from typing import Any, NamedTuple

from ....records.location import Location
from ....worker import hooks, patching, stacks
from ....worker.batches import local, tensors
from ....worker.recorder import Routine
from ...evidence import Numbers
from ..lab import Lab, weights_of
from ..replay import converted
from .probe import Probe

LEAST_DENORMAL = 0.002  # of a tensor's values
LEAST_NORMAL, DECAYING, DECAY_STEPS = 2.0**-126, 1e-20, 1000
CALLS_RETIMED = 6
_CONVERTERS: dict[Any, str | None] = {
    hooks.TO_FLOAT64: "float64",
    hooks.TO_FLOAT16: "float16",
    hooks.TO_BFLOAT16: "bfloat16",
    hooks.TO_A_GIVEN_TYPE: None,
}


class Call(NamedTuple):
    seconds: float  # of all the calls like it
    function: Any
    given: Any  # its arguments and options, with tensors that have a shape and no memory
    dtype: Any
    is_autocast: bool
    line: Location | None


class Precision(Probe):
    def watch(self, lab: Lab) -> None:
        self._lines: dict[str, Location | None] = {}  # by the type that they chose
        self._calls: dict[Any, Call] = {}  # the longest of those in types other than float32
        self._denormal_at: Location | None = None
        self._optimizer_at = lab.made_at(hooks.OPTIMIZER_MADE)
        for function, name in _CONVERTERS.items():
            patching.wrap(function, functools.partial(self._converting, name))

    def on_call(self, function: Any, arguments: Any, options: Any, seconds: float) -> None:
        import torch

        given = [each for each in tensors([arguments, options]) if isinstance(each, torch.Tensor)]
        given = [each for each in given if each.is_floating_point() and each.numel() >= 1024]
        if not any(each.requires_grad for each in given) or _may_change_them(function, options):
            return
        cast = _autocast_type(given[0])
        dtype = cast or next((each.dtype for each in given if each.dtype != torch.float32), None)
        if dtype:
            key = function, tuple(tuple(each.shape) for each in given)
            seconds += self._calls[key].seconds if key in self._calls else 0.0
            # The job may free their storage, as FSDP does, and to hold them would take its memory.
            kept = converted((arguments, options), _without_memory)
            self._calls[key] = Call(seconds, function, kept, dtype, bool(cast), stacks.caller())
            if len(self._calls) > 4 * CALLS_RETIMED:
                del self._calls[min(self._calls, key=lambda each: self._calls[each].seconds)]
        elif not (self._denormal_at or given[0].is_cuda) and _has_tiny_values(given[0]):
            self._denormal_at = stacks.caller()

    def look(self, lab: Lab) -> Routine:
        import torch

        if self._calls:
            return self._retimed(lab)
        # A running mean of gradients that have died shrinks in every step, until it is denormal.
        can_wait = lab.step_seconds * DECAY_STEPS < 2 * lab.seconds
        if can_wait and self._optimizer_with(lab, below=DECAYING):
            yield from lab.steps(DECAY_STEPS, limit=lab.seconds)
        self._denormal_at = self._optimizer_with(lab, below=LEAST_NORMAL) or self._denormal_at
        if not self._denormal_at:
            return None
        # Only the calling thread can be told to flush them. Once flushed they are gone, so this
        # is done once, and not in turns.
        threads = torch.get_num_threads()
        lab.overrides.set_threads(1)
        times = []
        for flush in (False, True):
            torch.set_flush_denormal(flush)
            steps = yield from lab.steps(6, lab.seconds / 10, limit=lab.seconds / 3)
            times.append(statistics.median(step.step for step in steps))
        torch.set_flush_denormal(False)
        lab.overrides.set_threads(threads)
        return Numbers("denormal", self._denormal_at, times[1] / times[0], lab.recorder.count)

    def _optimizer_with(self, lab: Lab, below: float) -> Location | None:
        for optimizer in lab.optimizers if not lab.on_gpu else ():
            held = [*weights_of(optimizer), *tensors(list(optimizer.state.values()))]
            if any(_has_tiny_values(tensor, below) for tensor in held):
                return self._optimizer_at(optimizer)
        return None

    def _converting(self, name: str | None, convert: Any, *arguments: Any, **options: Any) -> Any:
        import torch

        result = convert(*arguments, **options)
        given = [*arguments, *options.values()]
        given += [getattr(each, "fast_dtype", None) for each in arguments[:1]]  # an autocast's
        name = next((_name(each) for each in given if isinstance(each, torch.dtype)), name)
        if name and name not in self._lines:
            self._lines[name] = stacks.caller()
        return result

    def _retimed(self, lab: Lab) -> Numbers | None:
        """Run the largest calls again: as they are, and in float32."""
        import torch

        largest = sorted(self._calls.values(), key=lambda call: -call.seconds)[:CALLS_RETIMED]
        self._calls, device, saved = {}, lab.recorder.device.type, 0.0
        for call in largest:
            if 3 * sum(each.nbytes for each in tensors(call.given)) > lab.spare_bytes:
                continue
            call = call._replace(given=converted(call.given, functools.partial(_made_up, device)))
            single = converted(call.given, lambda t: t.float() if t.is_floating_point() else t)
            with contextlib.suppress(
                RuntimeError, TypeError, IndexError
            ):  # one that takes only its own type
                with torch.autocast(device, call.dtype) if call.is_autocast else _as_given(device):
                    before = _seconds(lab, call.function, *call.given)
                with _as_given(device):
                    saved += call.seconds * (1 - _seconds(lab, call.function, *single) / before)
        what, total = _name(largest[0].dtype), sum(call.seconds for call in largest)
        if not total:
            return None
        return Numbers(what, self._lines.get(what) or largest[0].line, 1 - saved / total)


def _without_memory(tensor: Any) -> Any:
    return sys.modules["torch"].empty_like(local(tensor), device="meta", requires_grad=False)


def _made_up(device: str, shaped: Any) -> Any:
    """Zeros are indices, and a mask that hides nothing."""
    value = 0.5 if shaped.is_floating_point() else 0
    return sys.modules["torch"].full_like(shaped, value, device=device)


def _as_given(device: str) -> Any:
    return sys.modules["torch"].autocast(device, enabled=False)


def _seconds(lab: Lab, function: Any, arguments: Any, options: Any) -> float:
    return lab.time_calls({"call": lambda: function(*arguments, **options)})["call"]


def _has_tiny_values(tensor: Any, below: float = LEAST_NORMAL) -> bool:
    import torch

    if getattr(tensor, "dtype", None) != torch.float32 or tensor.layout != torch.strided:
        return False
    plain = local(tensor.detach()).as_subclass(torch.Tensor)  # a subclass may refuse to be sliced
    values = plain.flatten()[:: max(1, tensor.numel() >> 16) | 1].abs()
    tiny = (values > 0) & (values < below)
    return int(tiny.sum()) > max(LEAST_DENORMAL * len(values), 32)


def _may_change_them(function: Any, options: Any) -> bool:
    name = getattr(function, "__name__", "_")
    in_place = name.endswith("_") and not name.endswith("matmul__")
    return in_place or "norm" in name or bool(options.get("inplace")) or "out" in options


def _autocast_type(tensor: Any) -> Any:
    import torch

    with warnings.catch_warnings():  # these are the names that every release has
        warnings.simplefilter("ignore")
        if tensor.is_cuda:
            return torch.is_autocast_enabled() and torch.get_autocast_gpu_dtype()
        return torch.is_autocast_cpu_enabled() and torch.get_autocast_cpu_dtype()


def _name(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2]
