"""Find a step's batch size from its model's input, for a script that has no DataLoader."""

import functools
import sys
import weakref
from typing import Any

from slowbook.worker import models, stacks
from slowbook.worker.batches import tensors
from slowbook.worker.recorder import Recorder

_sequence_first: Any = weakref.WeakKeyDictionary()  # by model: is batch_first False anywhere?


def is_a_model(module: Any) -> bool:
    """Say whether a module has parameters and is not being called by another module.

    Call this from within the module's forward hook, since it inspects the call stack.
    """
    calls = (f for f in stacks.frames(sys._getframe()) if f.f_code.co_name == "_call_impl")
    is_within_another = next(calls, None) and next(calls, None)
    return not is_within_another and next(module.parameters(), None) is not None


def input_size(model: Any, given: Any) -> float | None:
    """Return the batch size of a model's input, or None if that would be a guess."""
    shape: Any = next((tensor.shape for tensor in tensors(given)), ())
    if len(shape) < 2:  # one sample's features look just like a batch of numbers
        return None
    if model not in _sequence_first:
        layouts = (getattr(module, "batch_first", None) for module in model.modules())
        _sequence_first[model] = False in layouts
    # Either of the first two dimensions may then be the batch.
    return shape[0] * shape[1] if _sequence_first[model] else shape[0]


class InputSizes:
    """Counts each step's samples, from the first model input before each backward pass.

    A hook on all modules finds the models in the first step. It would slow every layer, so from
    then on only the models' own calls are followed.
    """

    def __init__(self, recorder: Recorder) -> None:
        import torch

        self._recorder, self._torch = recorder, torch
        self._models: Any = weakref.WeakSet()
        self._size: float | None = None
        self._input: Any = None  # a weak reference to the first input since the last backward pass
        self._counted: Any = None  # a weak reference to the previous backward pass's input
        self._is_compiling = models.compiling_check()
        self._is_first_step = True

    def note_model(self, model: Any, arguments: Any) -> None:
        """Remember a model that is called during the first step, and its input's batch size."""
        if self._is_first_step:
            self._models.add(model)
            self._note(model, arguments)

    def note_backward(self) -> None:
        """Add the model input's batch size to the step's sample count, at a backward pass.

        An input that was counted at the previous backward pass is not counted again.
        """
        is_again = self._counted and self._input and self._counted() is self._input() is not None
        if self._size and not is_again:
            self._recorder.input_size = (self._recorder.input_size or 0) + self._size
        self._size, self._input, self._counted = None, None, self._input

    def end_step(self) -> None:
        """Reset input counting at the end of a step. After the first, hook the models seen in it.

        The hooks record each input's batch size, so they are left out if a DataLoader gives that.
        """
        self._counted = None
        if not self._is_first_step:
            return
        self._is_first_step = False
        for model in self._models if not self._recorder.has_training_batches else ():
            # torch calls this in place of the model, and leaves it out of copies and saved files.
            compiled = model._compiled_call_impl  # noqa: SLF001
            call = functools.partial(self._calling, weakref.ref(model), compiled)
            vars(model)["_compiled_call_impl"] = call

    def _calling(self, reference: Any, compiled: Any, *arguments: Any, **options: Any) -> Any:
        """Call a model, and record the batch size of its input."""
        model = reference()
        if not self._is_compiling():
            self._note(model, (arguments, options))
        return (compiled or model._call_impl)(*arguments, **options)  # noqa: SLF001

    def _note(self, model: Any, given: Any) -> None:
        """Remember the batch size of the first model input since the last backward pass."""
        if self._input is None and self._torch.is_grad_enabled():
            first = next(tensors(given), None)
            if isinstance(first, self._torch.Tensor):
                self._size, self._input = input_size(model, first), weakref.ref(first)
