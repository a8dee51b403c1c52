"""Switches: changes to a running job. Each has a context manager, `on`, that applies it."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any, NamedTuple

from slowbook.records.location import Location
from slowbook.worker import models, patching, stacks
from slowbook.worker.overrides import change
from slowbook_diagnose.profile.inside.live_job import LiveJob, size_of
from slowbook_diagnose.profile.inside.replay import converted


class Settings(NamedTuple):
    """Overrides DataLoader settings and threads. A variant can also apply these at launch."""

    overrides: dict[str, Any]  # as `Arm.outside` names them

    @contextlib.contextmanager
    def on(self, live: LiveJob) -> Iterator[None]:
        """Apply the loader settings and thread count for the length of the block."""
        import torch

        attributes, threads = dict(self.overrides), torch.get_num_threads()
        live.overrides.set_threads(attributes.pop("threads", threads))
        is_threads_only = bool(self.overrides) and not attributes
        try:
            with contextlib.nullcontext() if is_threads_only else loading_with(live, **attributes):
                yield
        finally:
            live.overrides.set_threads(threads)


class WholeBatches(NamedTuple):
    def on(self, live: LiveJob) -> Any:
        """Have the loader fetch each batch with one indexing of the dataset."""
        from torch.utils.data import default_convert

        rows = live.job.data_loader().batch_sampler
        plain = {"batch_sampler": None, "batch_size": None, "collate_fn": default_convert}
        return loading_with(live, sampler=rows, **plain)


class KeptSamples(NamedTuple):
    """Serves samples from memory. It is only for timing: a few samples stand in for all."""

    made: int

    def on(self, live: LiveJob) -> Any:
        """Have the loader read from a list of samples that were made once."""
        dataset = live.job.data_loader().dataset
        if not live.kept_samples:
            some = [dataset[index] for index in range(self.made)]
            live.kept_samples = [some[index % self.made] for index in range(len(dataset))]
        return loading_with(live, dataset=live.kept_samples, num_workers=0)


class NoCleanup(NamedTuple):
    lines: list[Location]

    @contextlib.contextmanager
    def on(self, live: LiveJob) -> Iterator[None]:
        """Make `gc.collect` and `torch.cuda.empty_cache` do nothing when `self.lines` call them."""
        import torch

        def skipped_here(cleanup: Any) -> Any:
            """Wrap a cleanup function so that it does nothing when called from `self.lines`."""
            return lambda *a, **k: 0 if stacks.caller() in self.lines else cleanup(*a, **k)

        with (
            patching.replaced(gc, "collect", skipped_here(gc.collect)),
            patching.replaced(torch.cuda, "empty_cache", skipped_here(torch.cuda.empty_cache)),
        ):
            yield


class NoArgumentChecks(NamedTuple):
    def on(self, live: LiveJob) -> Any:
        """Turn off argument validation in `torch.distributions`."""
        import torch

        return patching.replaced(torch.distributions.Distribution, "_validate_args", False)


class NoCheckpointing(NamedTuple):
    """Turns off gradient checkpointing in modules that have a flag for it, as Hugging Face's do."""

    @contextlib.contextmanager
    def on(self, live: LiveJob) -> Iterator[None]:
        """Turn gradient checkpointing off in every module that has a flag for it."""
        with contextlib.ExitStack() as held:
            for module in (module for model in live.models for module in model.modules()):
                if getattr(module, "gradient_checkpointing", None) is True:
                    held.enter_context(patching.replaced(module, "gradient_checkpointing", False))
            yield


class OptimizerOption(NamedTuple):
    name: str
    option: str

    @contextlib.contextmanager
    def on(self, live: LiveJob) -> Iterator[None]:
        """Switch the optimizer to its fused or foreach form."""
        optimizers = [
            optimizer for optimizer in live.optimizers if type(optimizer).__name__ == self.name
        ]
        optimizer = max(optimizers, key=size_of)
        before = [{n: g[n] for n in ("fused", "foreach") if n in g} for g in optimizer.param_groups]
        for group, forms in zip(optimizer.param_groups, before):
            group.update({name: name == self.option for name in forms})
        _move_counters(optimizer)
        yield
        for group, forms in zip(optimizer.param_groups, before):
            group.update(forms)
        _move_counters(optimizer)


class ChannelsLast(NamedTuple):
    @contextlib.contextmanager
    def on(self, live: LiveJob) -> Iterator[None]:
        """Store the models' 4-D weights with their channels last."""
        import torch

        _lay_out(live, torch.channels_last)
        yield
        _lay_out(live, torch.contiguous_format)


class Autocast(NamedTuple):
    dtype: str

    def on(self, live: LiveJob) -> Any:
        """Run each model under `torch.autocast`."""
        import torch

        dtype = getattr(torch, self.dtype)

        def calling(model: Any, call: Any) -> Any:
            """Call a model under autocast, and convert its outputs back to float32."""
            with torch.autocast(live.recorder.device.type, dtype):
                output = call()
            widened = lambda t: t.float() if t.dtype == dtype else t  # noqa: E731
            return converted(output, widened)

        return models.calls_through(calling)


class Tf32(NamedTuple):
    def on(self, live: LiveJob) -> Any:
        """Allow TF32 in matrix products."""
        import torch

        products = torch.backends.cuda.matmul
        is_newer = hasattr(products, "fp32_precision")  # once that is set, the older flag raises
        name, value = ("fp32_precision", "tf32") if is_newer else ("allow_tf32", True)
        return patching.replaced(products, name, value)


@contextlib.contextmanager
def loading_with(live: LiveJob, **attributes: Any) -> Iterator[None]:
    """Temporarily set attributes on the job's DataLoader, and feed the job from a new iterator.

    The iterator is new so that no batch prefetched under the old settings is used.
    """
    source, loader = live.recorder.loader, live.job.data_loader()
    if source is None or loader is None:
        yield
        return
    before, earlier_feed = dict(vars(loader)), live.recorder.feed
    vars(loader).update(attributes, _iterator=None)
    change(loader, attributes)
    batches = _endless(source)
    live.recorder.feed = lambda fetch: next(batches)
    try:
        yield
    finally:
        live.recorder.feed = earlier_feed
        batches.close()
        vars(loader).clear()
        vars(loader).update(before)


def _endless(source: Any) -> Any:
    """Yield a loader's batches, epoch after epoch."""
    while True:
        yield from source


def _move_counters(optimizer: Any) -> None:
    """Move an optimizer's step counts to the device on which it needs them.

    That is the weights' device for a fused or capturable optimizer, and otherwise the CPU.
    """
    for group in optimizer.param_groups:
        is_beside = group.get("fused") or group.get("capturable")
        for weight in group["params"]:
            state = optimizer.state.get(weight, {})
            if hasattr(state.get("step"), "to"):
                state["step"] = state["step"].to(weight.device if is_beside else "cpu")


def _lay_out(live: LiveJob, layout: Any) -> None:
    """Convert 4-D weights to a memory format, with their gradients and optimizer state."""
    for weight in (weight for model in live.models for weight in model.parameters()):
        states = [
            optimizer.state[weight] for optimizer in live.optimizers if weight in optimizer.state
        ]
        for tensor in (weight, weight.grad, *(t for state in states for t in state.values())):
            if hasattr(tensor, "dim") and tensor.dim() == 4:
                tensor.data = tensor.data.contiguous(memory_format=layout)
