"""Run a plain script under TraceML, which needs each step marked.

A step ends at each update. With no optimizer it ends at each backward pass, and with neither, at
each call of the model.
"""

import runpy
import sys
import time
from contextlib import ExitStack
from typing import Any

import torch
import traceml_ai as traceml
from torch.optim.optimizer import register_optimizer_step_post_hook

from slowbook.worker import patching

LEAST_STEPS, LEAST_SECONDS, MOST_SECONDS = 130, 5, 15


class Marker:
    def __init__(self) -> None:
        self._has_optimizer = self._has_backward = False
        self._step = ExitStack()
        self._model: Any = None
        self._count, self._began = 0, 0.0

    def on_new_optimizer(self, construct: Any, *arguments: Any, **options: Any) -> None:
        self._has_optimizer = True
        construct(*arguments, **options)

    def on_backward(self, backward: Any, *arguments: Any, **options: Any) -> None:
        self._has_backward = True
        backward(*arguments, **options)
        if not self._has_optimizer:
            self.next_step()

    def on_module(self, module: Any, *_: Any) -> None:
        if self._model is None and next(module.parameters(), None) is not None:
            self._model = module
        if module is self._model and not (self._has_optimizer or self._has_backward):
            self.next_step()

    def next_step(self, *_: Any) -> None:
        self._step.close()
        self._began = self._began or time.monotonic()
        self._count, seconds = self._count + 1, time.monotonic() - self._began
        if seconds > MOST_SECONDS or (self._count > LEAST_STEPS and seconds > LEAST_SECONDS):
            sys.exit(0)
        model = torch.nn.Module() if self._model is None else self._model
        self._step.enter_context(traceml.trace_step(model))


if __name__ == "__main__":
    traceml.init(mode="auto")
    marker = Marker()
    patching.wrap("torch.optim:Optimizer.__init__", marker.on_new_optimizer)
    patching.wrap("torch:Tensor.backward", marker.on_backward)
    torch.nn.modules.module.register_module_forward_pre_hook(marker.on_module)
    register_optimizer_step_post_hook(marker.next_step)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
