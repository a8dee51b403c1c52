"""Announce each backward pass and each optimizer's update, as events of the job."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from slowbook.worker import patching
from slowbook.worker.events import Events, announce
from slowbook_diagnose.scripts.inside import hooks


@functools.cache
def connect(events: Events) -> Events:
    """Hook torch, so that backward passes and optimizer updates call the listeners in `events`.

    Call this only after torch has been imported.
    """
    from torch.optim import optimizer

    running: list[Any] = []

    def on_backward(backward: Any, *arguments: Any, **options: Any) -> None:
        """Run a backward pass, and call the listeners before and after it unless it is nested."""
        # Tensor.backward calls autograd's, and checkpointing starts a pass within a pass.
        if running or is_capturing():
            return backward(*arguments, **options)
        announce(events.before_backward, arguments[0] if arguments else options.get("tensors"))
        running.append(backward)
        try:
            backward(*arguments, **options)
        finally:
            running.pop()
        announce(events.after_backward)

    patching.wrap((hooks.TENSOR_BACKWARD, hooks.BACKWARD), on_backward)
    optimizer.register_optimizer_step_post_hook(_announcing(events.after_update))
    if sys.modules["torch"].__version__.startswith(("2.1.", "2.2.")):
        patching.wrap("torch._dynamo.eval_frame:TorchPatcher.patch", _keeping_hooks)
    return events


def connect_before_update(events: Events) -> None:
    """Hook torch like `connect`, and also announce `before_update` before each optimizer step.

    This is separate because timed runs do without that event.
    """
    from torch.optim import optimizer

    optimizer.register_optimizer_step_pre_hook(_announcing(connect(events).before_update))


def is_capturing() -> bool:
    """Say whether a CUDA graph is being captured. Waiting for the GPU is then an error."""
    cuda = sys.modules["torch"].cuda
    return cuda.is_initialized() and cuda.is_current_stream_capturing()


def _keeping_hooks(patch_torch: Callable[[], None]) -> None:
    """Let an old Dynamo patch torch, and then restore the optimizers' hooks that it removed."""
    base = sys.modules["torch.optim"].Optimizer
    steps = {}
    for kind in base.__subclasses__():
        is_hooked = getattr(kind.step, "hooked", False)
        steps[kind] = kind.step if is_hooked else base.profile_hook_step(kind.step)
    patch_torch()
    for kind, step in steps.items():
        step.hooked, kind.step = True, step


def _announcing(listeners: list[Any]) -> Any:
    """Return an optimizer step hook that calls `listeners`, and that Dynamo does not compile."""
    import torch

    def hook(optimizer: Any, *_: Any) -> None:
        """Call the listeners with the optimizer."""
        announce(listeners, optimizer)

    # Unlike torch.compiler.disable, it imports Dynamo only when it is first called.
    return torch._disable_dynamo(hook)  # noqa: SLF001
