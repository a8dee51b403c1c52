"""Change a job's loaders, threads and autotuning from outside, and note where it set them."""

import copy
import threading
from typing import Any, Callable, Dict, NamedTuple, Optional

from ..records.location import Location
from . import patching, stacks
from .process import identity

LOADER_SETTINGS = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory", "in_order")
NAMES = LOADER_SETTINGS + ("threads", "cudnn_benchmark")
_LOADERS = ["torch.utils.data:DataLoader", "torchdata.stateful_dataloader:StatefulDataLoader"]
_WRAPPERS = ["accelerate.data_loader:DataLoader" + kind for kind in ("Shard", "Dispatcher")]


class Origin(NamedTuple):
    made_at: Optional[Location] = None
    by_trainer: bool = False


class Overrides:
    def __init__(self, changes: Dict[str, Any]) -> None:
        import torch

        self._changes = changes
        self._origins: Dict[int, Origin] = {}
        self.latest_loader: Any = None
        self.threads_set_at: Optional[Location] = None
        self.follow: Callable[[Any, Callable[[], Any]], Any] = lambda loader, begin: begin()
        self.stand_in: Optional[Callable[[Any], Any]] = None  # iterates each loader in its place
        self.set_threads = torch.set_num_threads
        for name in _LOADERS:
            patching.wrap(name + ".__init__", self._constructing)
            patching.wrap(name + ".__iter__", self._iterating)
        # These fetch a batch ahead, so the job's batches are the ones that they give out.
        for name in _WRAPPERS:
            patching.wrap(name + ".__iter__", self._iterating_a_wrapper)
        patching.wrap("torch:set_num_threads", self._setting_threads)

    def apply(self) -> None:
        """Call it before the job starts, and again once the job has made its own choices."""
        import torch

        if "threads" in self._changes:
            self.set_threads(self._changes["threads"])
        if "cudnn_benchmark" in self._changes:
            torch.backends.cudnn.benchmark = self._changes["cudnn_benchmark"]

    def behind(self, batches: Any) -> Any:
        """Return the DataLoader that gives these batches, or else the one last iterated."""
        from torch.utils.data import DataLoader

        batches = getattr(batches, "base_dataloader", batches)  # within Accelerate's
        return batches if isinstance(batches, DataLoader) else self.latest_loader

    def origin(self, loader: Any) -> Origin:
        return self._origins.get(id(loader.dataset), Origin())

    def _constructing(self, construct: Any, loader: Any, *arguments: Any, **options: Any) -> None:
        construct(loader, *arguments, **options)
        # By its dataset, since Accelerate builds the user's loader again around the same one.
        origin = Origin(stacks.caller(), "transformers.trainer" in stacks.modules())
        self._origins.setdefault(id(loader.dataset), origin)

    def _iterating(self, iterate: Any, loader: Any) -> Any:
        if identity.is_a_fork() or vars(loader).get("slowbook_copy"):
            return iterate(loader)
        self.latest_loader = loader
        if not vars(loader).get("_iterator"):
            change(loader, self._changes)
        return self.follow(loader, lambda: (self.stand_in or iterate)(loader))

    def _iterating_a_wrapper(self, iterate: Any, loader: Any) -> Any:
        if identity.is_a_fork():
            return iterate(loader)
        return self.follow(loader, lambda: iterate(loader))

    def _setting_threads(self, set_threads: Any, count: int) -> None:
        if threading.current_thread() is threading.main_thread():  # a loader's threads set theirs
            self.threads_set_at = stacks.caller()
        set_threads(min(count, self._changes.get("threads", count)))


def changed_copy(loader: Any, **changes: Any) -> Any:
    """Return a copy for our own use, which is neither followed nor overridden."""
    copied = copy.copy(loader)
    vars(copied).update(_iterator=None, slowbook_copy=True)
    change(copied, changes)
    return copied


def change(loader: Any, changes: Dict[str, Any]) -> None:
    # Through its dict, since a DataLoader refuses some changes once it is made.
    own = vars(loader)
    own.update({name: changes[name] for name in LOADER_SETTINGS if name in changes})
    if own["num_workers"]:
        own["prefetch_factor"] = own["prefetch_factor"] or 2
    else:
        own.update(persistent_workers=False, timeout=0)
