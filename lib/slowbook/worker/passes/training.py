"""Record a job's first losses, gradients and updates, from a known random state.

Every DataLoader is read without its workers, so that two arms get the same batches whatever their
loaders' settings. `samples.py` checks what those settings do.
"""

import contextlib
import functools
from typing import Any, Callable, Dict, Iterator, List, Set

from ...records.passes import Sketch, Training, Update
from .. import hooks, models, patching
from ..batches import seed_all, tensors
from ..overrides import changed_copy
from ..process import identity
from ..process.job import Job
from .samples import seed_loader

MOST_RECORDED = 12  # of updates, and of a model's outputs
SKETCH_LENGTH, PIECE_LENGTH = 17, 17 << 14
NUDGE = 16  # units in a weight's last place: rounding builds up to about that within a step
# These choose how an update is computed, and not what it is.
_FORMS = ("params", "fused", "foreach", "capturable", "param_names")


class Watch:
    def __init__(self, job: Job, nudged: bool, workers: int) -> None:
        from torch.optim import optimizer

        self.seen = Training([], [], [])
        self._is_nudged, self._workers = nudged, workers
        self._streams: Dict[int, Any] = {}  # by the id of a dataset
        self._models: Set[int] = set()
        self._fetches, self._is_watching = 0, True
        self._before: List[Sketch] = []
        job.overrides.stand_in = self._batches
        patching.wrap(hooks.BACKWARD, self._on_backward)
        patching.wrap(hooks.OPTIMIZER_MADE, self._on_new_optimizer)
        patching.wrap(hooks.COMPILED, _compiling)
        optimizer.register_optimizer_step_pre_hook(self._before_update)
        optimizer.register_optimizer_step_post_hook(self._after_update)
        self._wrapping = contextlib.ExitStack()
        self._wrapping.enter_context(models.calls_through(self._on_model))

    def stop(self) -> Training:
        self._wrapping.close()
        self._is_watching = False
        trains = self.seen.losses or self.seen.updates
        return self.seen._replace(outputs=[]) if trains else self.seen

    def _batches(self, loader: Any) -> Iterator[Any]:
        """Go on from where the last iterator stopped, however often the job makes a new one."""
        key, has_begun = id(loader.dataset), False
        while True:
            self._reseed()
            if key not in self._streams:
                seed_loader(loader, self._fetches)
                plain = changed_copy(loader, num_workers=self._workers, persistent_workers=False)
                self._streams[key], has_begun = iter(plain), True
            try:
                batch = next(self._streams[key])
            except StopIteration:
                del self._streams[key]
                if has_begun:
                    return
                continue
            has_begun = True
            self._fetches += 1
            self._reseed()
            yield batch

    def _reseed(self) -> None:
        # Until its first step, it is not known which thread trains.
        if identity.is_the_loop() or not self.seen.losses:
            seed_all(self._fetches)

    def _on_model(self, model: Any, call: Callable[[], Any]) -> Any:
        if id(model) not in self._models:
            self._models.add(id(model))
            self._nudge(model.parameters())
        output = call()
        if len(self.seen.outputs) < MOST_RECORDED:
            self.seen.outputs.extend(sketch(t) for t in tensors(output) if hasattr(t, "grad_fn"))
        return output

    def _on_new_optimizer(self, construct: Any, made: Any, *rest: Any, **options: Any) -> None:
        construct(made, *rest, **options)
        self._nudge(_weights(made))

    def _on_backward(self, backward: Any, loss: Any, *rest: Any, **options: Any) -> Any:
        if self._is_watching:
            self.seen.losses.extend(float(t.detach()) for t in tensors(loss) if t.numel() == 1)
        return backward(loss, *rest, **options)

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        if self._is_recording:
            self._before = [sketch(weight) for weight in _weights(optimizer)]
            self._gradients, self._losses = _gradients(optimizer), len(self.seen.losses)

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        if not self._is_recording:
            return
        weights = _weights(optimizer)
        has_closure = len(self.seen.losses) > self._losses  # which made the gradients only now
        gradients = _gradients(optimizer) if has_closure else self._gradients
        changes = [
            [new - old for new, old in zip(sketch(weight), before)]
            for weight, before in zip(weights, self._before)
        ]
        settings = [_settings(group) for group in optimizer.param_groups]
        start = [] if self.seen.updates else self._before
        self.seen.updates.append(Update(len(self.seen.losses), settings, start, gradients, changes))

    @property
    def _is_recording(self) -> bool:
        return self._is_watching and len(self.seen.updates) < MOST_RECORDED

    def _nudge(self, weights: Any) -> None:
        """Move each weight by a rounding error, to see how far that alone carries the training."""
        import torch

        for weight in weights if self._is_nudged else ():
            with contextlib.suppress(RuntimeError, TypeError, ValueError):  # lazy, or quantized
                size = torch.finfo(weight.dtype).eps * (NUDGE if weight.element_size() > 2 else 1)
                factors = (1 + size * _signs(weight.device)).to(weight.dtype)
                factors = factors.repeat(weight.numel() // len(factors) + 1)[: weight.numel()]
                weight.data.mul_(factors.view(weight.shape))


def sketch(tensor: Any) -> Sketch:
    """Fold a tensor into a few sums. The distance between two sketches follows the tensors'."""
    import torch

    total = torch.zeros(SKETCH_LENGTH, dtype=torch.float64)
    if tensor is None:
        return total.tolist()
    tensor = (tensor.to_dense() if tensor.is_sparse else tensor).detach()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    for number, piece in enumerate(tensor.reshape(-1).split(PIECE_LENGTH)):
        padded = torch.nn.functional.pad(piece.double(), (0, -len(piece) % SKETCH_LENGTH))
        rows = padded.view(-1, SKETCH_LENGTH)
        total += (_signs(rows.device)[number % PIECE_LENGTH :][: len(rows)] @ rows).cpu()
    return total.tolist()


@functools.lru_cache(maxsize=None)
def _signs(device: Any) -> Any:
    """Return signs that look random, without drawing on the job's own random numbers."""
    import torch

    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2, (2 * PIECE_LENGTH,), generator=generator, device="cpu")
    return (2 * bits - 1).double().to(device)


def _weights(optimizer: Any) -> List[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _gradients(optimizer: Any) -> List[Sketch]:
    scale = float(getattr(optimizer, "grad_scale", None) or 1)  # a fused one unscales them itself
    return [[each / scale for each in sketch(weight.grad)] for weight in _weights(optimizer)]


def _settings(group: Dict[str, Any]) -> Dict[str, str]:
    plain = (bool, int, float, tuple)
    return {n: repr(v) for n, v in group.items() if n not in _FORMS and isinstance(v, plain)}


def _compiling(compile_it: Any, *arguments: Any, **options: Any) -> Any:
    from torch._inductor import config

    config.fallback_random = True  # or it would draw other dropout masks
    return compile_it(*arguments, **options)
