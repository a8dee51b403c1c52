"""Record what the job produces: its weights, its losses and the tensors that it saves."""

import contextlib
import multiprocessing
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from slowbook.worker import models, patching, stacks
from slowbook.worker.batches import leaves, local, tensors
from slowbook.worker.fingerprints import digest, fingerprint, signs
from slowbook.worker.machine import facts
from slowbook.worker.process import identity
from slowbook.worker.process.job import Job
from slowbook_diagnose.scripts.inside import hooks, updates
from slowbook_diagnose.training.inside import randomness
from slowbook_diagnose.training.inside.records import (
    Fingerprint,
    Outputs,
    Save,
    Seed,
    Snapshot,
    Weight,
)

SNAPSHOT_SPACING = 10  # the gap between snapshots is one step, plus a tenth of the steps so far
ROUNDING_ERROR = 16  # units in a weight's last place: rounding builds up to about that in a step
# These choose how an update is computed, and not what it is.
_IMPLEMENTATION_SETTINGS = ("params", "fused", "foreach", "capturable", "param_names")
_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.|_forward_module\.)+")


class TrainingWatch:
    """Records a job's weights, losses, batches and checkpoints as it trains.

    All recording is done within `own_work()`, which keeps it out of the step times.
    """

    def __init__(self, job: Job, own_work: Callable[[], Any], perturbs_from: int | None) -> None:
        import torch

        self._job, self._own_work, self._perturbs_from = job, own_work, perturbs_from
        self.was_update_skipped = False
        self._steps, self._next_snapshot = 0, 1
        self._weights: list[Weight] = []
        self._tensors: dict[int, Any] = {}  # of those weights, in their order, by id
        self._origins: list[Fingerprint] = []  # each one's start, plus the perturbations so far
        self._models: dict[int, Any] = {}
        self._optimizers: dict[int, Any] = {}
        self._trained: set[int] = set()
        self._snapshots: list[Snapshot] = []
        self._saves: list[Save] = []
        self._validations: list[int] = []
        self._losses: list[float] = []
        self._loss, self._has_backward = 0.0, False
        self._output_sum: Fingerprint = []
        self._batch: Any = None
        self._is_saving = False
        # The public function imports the compiler, sooner than the job would.
        torch._C._set_deterministic_algorithms(True, warn_only=True)  # noqa: SLF001
        self._model_calls = models.calls_through(self._on_model)
        self._model_calls.__enter__()  # for the rest of the process
        patching.wrap(hooks.COMPILED, _compile_with_the_same_randomness)
        patching.wrap(hooks.TENSORS_SAVED, self._on_save)
        updates.connect_before_update(job.events)
        job.events.before_backward.append(self._before_backward)
        job.events.before_update.append(self._before_update)
        job.events.after_fetch.append(self._on_fetch)

    def note_step(self, step: int) -> None:
        """Record a step's loss, and take a snapshot if one is due."""
        self._steps = step
        self._losses.append(self._loss)
        self._loss = 0.0
        if step >= self._next_snapshot:
            self._next_snapshot = step + 1 + step // SNAPSHOT_SPACING
            self.take_snapshot(step)
            if self._perturbs_from is not None and step >= self._perturbs_from:
                self._perturb(step)

    def take_snapshot(self, step: int) -> None:
        """Record the weights' changes, the loss, the batch and the memory after a step."""
        now, cuda = map(fingerprint, self._tensors.values()), sys.modules["torch"].cuda
        groups = [
            group for optimizer in self._optimizers.values() for group in optimizer.param_groups
        ]
        self._snapshots.append(
            Snapshot(
                step,
                list(map(_minus, now, self._origins)),
                self._losses[-1:] if self._has_backward else self._output_sum,
                list(map(_settings, groups)),
                "" if self._batch is None else digest(self._batch),
                randomness.state_digest(),
                _memory_bytes(),
                cuda.memory_allocated() if cuda.is_initialized() else 0,
            )
        )

    def outputs(self, printed: list[tuple[int, str]], seeds: list[Seed]) -> Outputs:
        """Return the weights, losses, checkpoints and other outputs recorded for the job so far.

        The lists are copied, since the job may still be running.
        """
        snapshots = self._snapshots[:]
        return Outputs(
            self._weights[:],
            snapshots,
            self._losses[:],
            self._validations[:],
            self._saves[:],
            printed,
            seeds,
            max([facts.peak_bytes(), *(snapshot.memory_bytes for snapshot in snapshots)]),
            self._job.recorder.device.usage(0).gpu_peak_bytes,
        )

    def _perturb(self, step: int) -> None:
        """Add a rounding error to each weight, to measure the training's sensitivity to rounding.

        The error itself is left out of the recorded weight changes. Only its later effect counts.
        """
        for place, tensor in enumerate(self._tensors.values()):
            before = fingerprint(tensor)
            _add_rounding_error(tensor, step)
            self._origins[place] = _minus(self._origins[place], _minus(before, fingerprint(tensor)))

    def _add_weight(self, name: str, tensor: Any) -> None:
        """Start tracking a weight, from its present value."""
        is_lazy = sys.modules["torch"].nn.parameter.is_lazy(tensor)
        if id(tensor) in self._tensors or is_lazy or tensor.is_meta:
            return
        if self._perturbs_from == 0:
            _add_rounding_error(tensor, 0)
        start = fingerprint(tensor)
        self._tensors[id(tensor)] = tensor
        self._weights.append(Weight(_WRAPPER_PREFIXES.sub("", name), list(tensor.shape), start))
        self._origins.append(start)

    def _on_model(self, model: Any, call: Callable[[], Any]) -> Any:
        """Call a model, and note its weights. In an inference job, also record its outputs."""
        if updates.is_capturing():
            return call()
        with self._own_work():
            self._note_model(model)
        returned = call()
        if not (self._has_backward or self._optimizers):
            with self._own_work():
                for output in map(fingerprint, _saved_tensors(returned)):
                    self._output_sum = list(map(sum, zip(output, self._output_sum))) or output
        return returned

    def _note_model(self, model: Any) -> None:
        """Track a new model's weights, and note when a trained model runs in eval mode."""
        if id(model) not in self._models:
            self._models[id(model)] = model
            sys.modules["torch"].backends.cudnn.benchmark = False  # it picks kernels by timing
            for name, tensor in model.named_parameters():
                if tensor.requires_grad:
                    self._add_weight(name, tensor)
            for name, tensor in model.named_buffers():
                if tensor.is_floating_point():
                    self._add_weight(name, tensor)
        is_new = self._validations[-1:] != [self._steps + 1]
        if (
            is_new
            and not model.training
            and not self._trained.isdisjoint(map(id, model.parameters()))
        ):
            self._validations.append(self._steps + 1)

    def _before_update(self, optimizer: Any) -> None:
        """Track the weights that an optimizer is about to update."""
        if identity.is_a_fork() or updates.is_capturing():
            return
        with self._own_work():
            # After an overflow a GradScaler calls a fused optimizer, but not any other.
            self.was_update_skipped = bool(getattr(optimizer, "found_inf", None))
            self._optimizers[id(optimizer)] = optimizer
            for weight in (w for group in optimizer.param_groups for w in group["params"]):
                if id(weight) not in self._trained and weight.grad is not None:
                    self._trained.add(id(weight))
                    self._add_weight(f"weight {len(self._weights) + 1}", weight)

    def _before_backward(self, loss: Any) -> None:
        """Add a scalar loss to this step's total."""
        self._has_backward = True
        with self._own_work():
            scalars = [local(tensor).detach() for tensor in tensors(loss) if tensor.numel() == 1]
            self._loss += sum(float(scalar.real) for scalar in scalars)

    def _on_fetch(self, source: Any, batch: Any) -> None:
        """Remember the latest training batch."""
        # An epoch is known to be for training only after its first batch has been used.
        may_train = source.training or not (self._steps and source.without_gradients)
        if batch is not None and may_train:
            self._batch = batch

    def _on_save(self, save: Any, *arguments: Any, **options: Any) -> Any:
        """Call a function that saves, and record the tensors that it was given."""
        if self._is_saving or not self._steps or identity.is_a_fork():
            return save(*arguments, **options)
        with self._own_work():
            saved = list(_saved_tensors([arguments, options]))
            shapes = [list(tensor.shape) for tensor in saved]
            if saved:
                self._saves.append(
                    Save(self._steps, stacks.caller(), shapes, list(map(fingerprint, saved)))
                )
        self._is_saving = True  # one way of saving may call another
        try:
            return save(*arguments, **options)
        finally:
            self._is_saving = False


def _minus(first: Fingerprint, second: Fingerprint) -> Fingerprint:
    """Subtract one tensor fingerprint (a short list of sums) from another, element by element."""
    return [a - b for a, b in zip(first, second)]


def _settings(group: dict[str, Any]) -> dict[str, str]:
    """Return an optimizer group's settings as text, without those that only pick an algorithm."""
    return {
        name: f"{value:.6g}" if isinstance(value, float) else repr(value)
        for name, value in group.items()
        if name not in _IMPLEMENTATION_SETTINGS and isinstance(value, (bool, int, float, tuple))
    }


def _memory_bytes() -> int:
    """Return this process's resident memory, plus what each of its workers does not share."""
    fields = [("self", "Rss")]
    fields += [(str(child.pid), "Private_Dirty") for child in multiprocessing.active_children()]
    total = 0
    for process, field in fields:
        with contextlib.suppress(OSError), open(f"/proc/{process}/smaps_rollup") as file:
            total += sum(map(int, re.findall(rf"(?m)^{field}:\s*(\d+)", file.read()))) << 10
    return total


def _compile_with_the_same_randomness(compile_it: Any, *arguments: Any, **options: Any) -> Any:
    """Call `torch.compile`, with Inductor drawing random numbers as eager mode does."""
    from torch._inductor import config

    config.fallback_random = True  # or Inductor would draw different dropout masks
    return compile_it(*arguments, **options)


def _saved_tensors(value: Any) -> Iterator[Any]:
    """Yield every tensor in a nested value, including modules' state and numeric NumPy arrays."""
    torch = sys.modules["torch"]
    for leaf in leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, torch.nn.Module):
            yield from _saved_tensors(leaf.state_dict())
        elif type(leaf).__name__ == "ndarray" and leaf.dtype.kind in "biuf":
            yield torch.from_numpy(leaf.astype("float64"))


def _add_rounding_error(weight: Any, seed: int) -> None:
    """Perturb a weight in place by a rounding error, to see how that alone changes training."""
    import torch

    with contextlib.suppress(RuntimeError, TypeError, ValueError):  # lazy, or quantized
        values = local(weight.data)
        size = torch.finfo(values.dtype).eps * (ROUNDING_ERROR if values.element_size() > 2 else 1)
        factors = (1 + size * signs(values.device).roll(seed)).to(values.dtype)
        factors = factors.repeat(values.numel() // len(factors) + 1)[: values.numel()]
        values.mul_(factors.view(values.shape))
