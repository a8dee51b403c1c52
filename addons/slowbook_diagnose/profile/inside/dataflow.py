"""Record every torch call for a few steps, with its time in the forward and backward passes."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from slowbook.worker import models, stacks
from slowbook.worker.batches import tensors
from slowbook.worker.events import announce
from slowbook.worker.recorder import Recorder
from slowbook_diagnose.profile.inside.readers import Readers
from slowbook_diagnose.profile.inside.sampler import Stack, snapshot

MOST_CALLS = 100_000
LARGE_ELEMENTS = 8192  # below this, calling an operator costs more than its arithmetic
DISPATCH_SECONDS = 5e-6
_BY_ROWS = ("linear", "matmul")
# These ask about a tensor, and not for its values.
_ASKING = ("size", "dim", "numel", "len", "stride", "is_floating_point", "is_contiguous", "hash")


class TorchCall:
    """One call of a torch function, with its times in the forward and backward passes."""

    __slots__ = ("at", "stack", "name", "is_large", "span", "backward_spans", "zero_rows")

    def __init__(self, at: float, stack: Stack, name: str, is_large: bool, span: Any) -> None:
        self.at, self.stack, self.name, self.is_large, self.span = at, stack, name, is_large, span
        self.backward_spans: list[Any] = []  # empty unless the loss depends on the call
        self.zero_rows = 0.0  # the share of its result's rows whose gradient was zero


class Dataflow:
    """Records torch's calls, and which of them feed the loss, the input or the update."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.calls: list[TorchCall] = []
        self.readers = Readers()
        self.backward_stacks: list[Stack] = []
        # The stack of each model call, and whether the model trains on its previous input again.
        self.model_calls: list[tuple[Stack, bool]] = []
        # The calls that wrote to a model's weights, and those that made a model's input.
        self.update_stacks: set[Stack] = set()
        self.input_stacks: set[Stack] = set()
        self._weights: set[Any] = set()  # the memory addresses of the models' weights
        self._writers: dict[Any, Stack] = {}  # the last call that wrote to each address
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()  # outermost modules only
        self._stacks: dict[Stack, Stack] = {}
        self._nodes: dict[Any, Any] = {}  # autograd nodes, each with the handle of our hook
        self._in_backward: list[tuple[Any, TorchCall]] = []
        self._depth, self._last_input = 0, None
        self._graph_ended: float | None = None

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Record every torch call and model call for the length of the block."""
        import torch

        flow = self

        class CallFollower(torch.overrides.TorchFunctionMode):
            def __torch_function__(
                self, function: Any, _: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                return flow.call(function, args, kwargs or {})

        def calling(call: Any, module: Any, arguments: Any, options: Any) -> Any:
            """Call a module, and note it if it is an outermost model."""
            if not (self._depth or self._recorder.fetching or _is_within_a_module()):
                self._note_model_call(module, [arguments, options])
            self._depth += 1
            try:
                return call(*arguments, **options)
            finally:
                self._depth -= 1

        try:
            with models.module_calls_through(calling), CallFollower():
                yield
        finally:
            self.forget_nodes()
            self.readers.end()
            self._last_input = None

    def call(self, function: Any, arguments: Any, options: Any) -> Any:
        """Call a torch function, and record its time, stack, inputs and results."""
        name = getattr(function, "__name__", "").strip("_")
        if name in ("get", "set") or self._recorder.fetching or len(self.calls) > MOST_CALLS:
            result = function(*arguments, **options)
            if name != "get" or hasattr(result, "grad_fn"):  # true of .data and .T, but not .shape
                self.readers.note(None, list(tensors([arguments, options])), [], True)
            return result
        at = self._recorder.clock()
        result = function(*arguments, **options)
        last = self._recorder.clock()
        if name in ("backward", "grad"):
            self._end_backward(last)
            return result
        written = arguments[0] if name == "setitem" else result  # which returns nothing
        results = [tensor for tensor in tensors(written) if hasattr(tensor, "grad_fn")]
        is_large = any(_elements(value) >= LARGE_ELEMENTS for value in (*arguments, *results))
        self.calls.append(TorchCall(at, self._stack(), name, is_large, (at, last)))
        if name not in _ASKING:
            changes = getattr(function, "__name__", "") == name + "_"
            given = list(tensors([arguments, options]))
            self._note_writes(given, results, changes)
            changes |= any(argument is made for argument in given for made in results)
            self.readers.note(self.calls[-1], given, results, changes)
        self._hook_new_nodes([result.grad_fn for result in results], self.calls[-1])
        announce(self._recorder.events.after_torch_call, function, arguments, options)
        return result

    def _note_writes(self, given: list[Any], results: list[Any], is_in_place: bool) -> None:
        """Note which tensors' memory the latest torch call wrote to, and if it updated weights.

        A view or a needless `.to()` writes nothing.
        """
        stack, read = self.calls[-1].stack, set(map(_address, given))
        for address in filter(None, map(_address, results)):
            if is_in_place or address not in read:
                self._writers[address] = stack
            if is_in_place and address in self._weights:
                self.update_stacks.add(stack)

    def _stack(self) -> Stack:
        """Return the current stack, sharing one object among equal stacks."""
        stack = snapshot(sys._getframe(2))
        return self._stacks.setdefault(stack, stack)

    def _note_model_call(self, module: Any, given: Any) -> None:
        """Record a call of a model, with its weights and the call that made its input."""
        import torch

        if next(module.parameters(), None) is None:  # a loss, a metric or a transform
            return
        self.models.add(module)
        first, stack = next(tensors(given), None), self._stack()
        self._weights.update(map(_address, module.parameters()))
        if maker := self._writers.get(_address(first)):
            self.input_stacks.add(maker)
        self._writers.clear()  # as addresses are used again
        self.model_calls.append((stack, first is self._last_input and module.training))
        self._last_input = first
        with torch._C.DisableTorchFunction():  # noqa: SLF001
            announce(self._recorder.events.before_model, given)

    def _hook_new_nodes(self, waiting: list[Any], call: TorchCall) -> None:
        """Hook the autograd nodes that a call created, to time them in the backward pass."""
        hook = functools.partial(self._on_node, call)
        while waiting and len(self._nodes) < MOST_CALLS:
            node = waiting.pop()
            # A weight's own node, which has no inputs, is shared by every call that reads the
            # weight. It runs even if the loss does not depend on this call.
            if node is not None and node.next_functions and node not in self._nodes:
                self._nodes[node] = node.register_prehook(hook)
                waiting += [earlier for earlier, _ in node.next_functions]

    def _on_node(self, call: TorchCall, gradients: Any) -> None:
        """Note when an autograd node starts, and the share of its gradient's rows that are zero."""
        is_its_first = not self._in_backward or self._in_backward[-1][1] is not call
        if is_its_first and call.is_large and call.name in _BY_ROWS:
            call.zero_rows = _zero_rows(gradients[0])
        self._in_backward.append((self._recorder.clock(), call))

    def note_end_of_graph(self) -> None:
        """Note when autograd computed its last gradient. The rest of backward is communication."""
        if self._in_backward:
            self._graph_ended = self._recorder.clock()

    def _end_backward(self, last: Any) -> None:
        """Assign the finished backward pass's time to the forward calls that made its nodes.

        An autograd node is taken to run until the next one starts.
        """
        ends = [stamp for stamp, _ in self._in_backward[1:]] + [self._graph_ended or last]
        for (stamp, call), end in zip(self._in_backward, ends):
            call.backward_spans.append((stamp, end))
        self._in_backward, self._graph_ended = [], None
        self.backward_stacks.append(self._stack())

    def forget_nodes(self) -> None:
        """Remove our hooks from the autograd nodes."""
        for handle in self._nodes.values():
            handle.remove()
        self._nodes = {}


def _is_within_a_module() -> bool:
    """Say whether an `nn.Module` call is on the stack, as it is when an inference step ends."""
    return any(caller.f_code.co_name == "_call_impl" for caller in stacks.frames(sys._getframe(2)))


def _address(tensor: Any) -> tuple[int, int] | None:
    """Identify a tensor by its memory, which `.data` and a subclass's wrapper share with it."""
    with sys.modules["torch"]._C.DisableTorchFunction():  # noqa: SLF001
        try:
            return (tensor.data_ptr(), tensor.numel()) if tensor.data_ptr() else None
        except (AttributeError, RuntimeError):  # it is an array, or is sparse
            return None


def _zero_rows(gradient: Any) -> float:
    """Estimate the share of a gradient's rows that are zero, from a few columns.

    A GPU's gradient is not read, since that would make the host wait.
    """
    if type(gradient) is not sys.modules["torch"].Tensor or gradient.is_cuda or gradient.is_nested:
        return 0.0
    if gradient.dim() < 2 or gradient.is_sparse:
        return 0.0
    some = gradient[..., :: max(1, gradient.shape[-1] // 64)]
    return 1 - float(some.any(dim=-1).float().mean()) if some.shape[-1] >= 16 else 0.0


def _elements(value: Any) -> float:
    """Return a tensor's number of elements, or the mean for a list of tensors."""
    if isinstance(value, (list, tuple)):  # as a foreach operator takes
        return sum(map(_elements, value[:100])) / max(1, len(value[:100]))
    return value.numel() if isinstance(value, sys.modules["torch"].Tensor) else 0
