"""Tell where a script's steps end, by what it does.

A job that trains ends a step at each update, or, with no optimizer, at each backward pass. One
that only infers ends a step at each batch, or, with no DataLoader, at each call of its model.
"""

from collections.abc import Callable
from typing import Any

from slowbook.worker import models, patching
from slowbook.worker.machine import devices
from slowbook.worker.process import identity
from slowbook.worker.recorder import Recorder
from slowbook_diagnose.scripts.inside import hooks, updates
from slowbook_diagnose.scripts.inside.input_sizes import InputSizes, input_size, is_a_model

UPDATES, BACKWARD_PASSES = "optimizer steps", "backward passes"
BATCHES, MODEL_CALLS = "batches", "model calls"
# A job may run its model before it trains, to extract features or to get a first score.
GRACE_SECONDS = 4.0


class Leader:
    """Picks the main one of several alternating optimizers or models, such as a GAN's.

    Only the main one's updates or calls count as the ends of steps.
    """

    def __init__(self) -> None:
        self._leader: int | None = None
        self._since_main_stepped: set[int] = set()

    def leads(self, thing: Any) -> bool:
        """Record that an optimizer has stepped or a model was called. Say if it is the main one.

        Only the main one's updates or calls count as the ends of steps.
        """
        # If another one acts twice before the main one acts again, treat it as the main one.
        if self._leader is None or id(thing) in self._since_main_stepped:
            self._leader = id(thing)
        if id(thing) == self._leader:
            self._since_main_stepped.clear()
            return True
        self._since_main_stepped.add(id(thing))
        return False


class StepEnds:
    """Calls `end_step` at the end of each step, with the name of the device in use."""

    def __init__(
        self, recorder: Recorder, end_step: Callable[[str], None], marked_by: str | None
    ) -> None:
        import torch

        self._recorder, self._tell_of_end = recorder, end_step
        self._is_known_to_train = marked_by in (UPDATES, BACKWARD_PASSES)  # from an earlier launch
        self.marked_by = None if self._is_known_to_train else marked_by
        self._inputs, self._device = InputSizes(recorder), ""
        self._optimizers, self._models = Leader(), Leader()
        self._has_optimizer = self._has_batches = False
        self._first_call_at: float | None = None
        self._captured: list[Any] = []  # optimizers that stepped in the current CUDA graph capture
        self._is_compiling = models.compiling_check()
        events = updates.connect(recorder.events)
        events.before_backward.append(self._before_backward)
        events.after_backward.append(self._after_backward)
        events.after_update.append(self._on_update)
        patching.wrap(hooks.OPTIMIZER_MADE, self._on_new_optimizer)
        patching.wrap(hooks.GRAPH_CAPTURED, self._on_capture)
        patching.wrap(hooks.GRAPH_REPLAYED, self._on_replay)
        self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._on_module)
        events.before_fetch.append(self._before_fetch)

    def take_for_inference(self) -> bool:
        """Treat a job with no sign of training as inference: a step is a batch or a model call.

        Return True only if this call made that decision.
        """
        if self.marked_by or self._has_optimizer or self._is_known_to_train:
            return False
        if self._has_batches:
            self.marked_by = BATCHES
        elif self._first_call_at is not None:
            self.marked_by = MODEL_CALLS
        return self.marked_by is not None

    def _end_step(self, device: str | None) -> None:
        """Call the end-of-step callback, and remove the global module hook if it is not needed."""
        self._inputs.end_step()
        if self.marked_by != MODEL_CALLS:
            self._hook.remove()  # which slows every layer down
        self._device = device or self._device or devices.in_use()
        self._tell_of_end(self._device)

    def _on_new_optimizer(self, construct: Any, *arguments: Any, **options: Any) -> None:
        """Construct an optimizer, and note that the job has one."""
        self._has_optimizer = True
        construct(*arguments, **options)

    def _before_backward(self, loss: Any) -> None:
        """Before a backward pass, mark the batch as training data and count its samples."""
        self._recorder.note_training()
        self._inputs.note_backward()

    def _after_backward(self) -> None:
        """Treat a finished backward pass as the end of a step, if the job has no optimizer."""
        if not self._has_optimizer:
            self.marked_by = BACKWARD_PASSES
            self._end_step(None)

    def _on_update(self, optimizer: Any) -> None:
        """Treat an optimizer's update as the end of a step.

        That applies only to the main optimizer, or if a batch was fetched since the last step. An
        update during CUDA graph capture is saved for when the graph is replayed.
        """
        if updates.is_capturing():
            self._captured.append(optimizer)
            return
        # ZeRO steps one optimizer once for each part of the weights, and then empties its groups.
        first = next((w for group in optimizer.param_groups for w in group["params"]), None)
        self.marked_by = UPDATES
        leads = self._optimizers.leads(optimizer if first is None else first)
        # Of several optimizers on one batch, the first marks the step.
        if self._recorder.note_training() or leads:
            self._end_step(None if first is None else str(first.device))

    def _on_capture(self, end_capture: Any, graph: Any) -> None:
        """Finish capturing a CUDA graph, and note the optimizers that stepped in it."""
        graph.slowbook_optimizers, self._captured = self._captured, []
        end_capture(graph)

    def _on_replay(self, replay: Any, graph: Any) -> None:
        """Replay a CUDA graph, and report its optimizers' updates, since it runs no hooks."""
        replay(graph)
        for optimizer in getattr(graph, "slowbook_optimizers", ()):
            self._on_update(optimizer)

    def _before_fetch(self) -> None:
        """End the current step before a batch is fetched, if the job is inference over batches."""
        self._has_batches = True
        if self.marked_by == BATCHES and self._recorder.note_training(infers=True):
            self._end_step(None)

    def _on_module(self, module: Any, arguments: Any) -> None:
        """Record a top-level model's call, as a forward pre-hook on all modules.

        The call ends a step in an inference job whose steps are model calls. A job that calls
        models for `GRACE_SECONDS` with no sign of training is treated as inference.
        """
        if self._is_compiling() or self._recorder.fetching or identity.is_a_fork():
            return
        if updates.is_capturing() or not is_a_model(module):
            return
        self._inputs.note_model(module, arguments)
        if self._first_call_at is None:
            self._first_call_at = self._recorder.clock()
        if self.marked_by == MODEL_CALLS and not self._has_optimizer and self._models.leads(module):
            self._recorder.input_size = input_size(module, arguments)
            self._end_step(None)
        elif self._recorder.clock() - self._first_call_at > GRACE_SECONDS:
            self.take_for_inference()
