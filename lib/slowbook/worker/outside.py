"""Change a job's loaders, threads and autotuning from outside, and note where it set them."""

import copy
import os
from typing import Any, Callable, Dict, Optional

from . import places

LOADER_SETTINGS = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory")


class Outside:
    def __init__(self, changes: Dict[str, Any]) -> None:
        import torch
        from torch.utils.data import DataLoader

        self.changes = changes
        self.latest_loader: Any = None
        self.threads_set_at: Optional[str] = None
        self.follow: Callable[[Any, Callable[[], Any]], Any] = lambda loader, begin: begin()
        self.set_threads, self.iterate = torch.set_num_threads, DataLoader.__iter__
        construct, pid = DataLoader.__init__, os.getpid()

        def constructing(loader: Any, *arguments: Any, **options: Any) -> None:
            construct(loader, *arguments, **options)
            # Accelerate builds the user's loader again, around the same dataset.
            origin = {
                "made_at": places.caller(),
                "by_trainer": places.under("transformers.trainer"),
            }
            vars(loader)["slowbook_origin"] = self._origins.setdefault(id(loader.dataset), origin)

        def iterating(loader: Any) -> Any:
            if os.getpid() != pid:
                return self.iterate(loader)
            self.latest_loader = loader
            if not vars(loader).get("_iterator"):
                _change(loader, changes)
            return self.follow(loader, lambda: self.iterate(loader))

        def setting_threads(count: int) -> None:
            self.threads_set_at = places.caller()
            self.set_threads(min(count, changes.get("threads", count)))

        self._origins: Dict[int, Dict[str, Any]] = {}
        constructing.__wrapped__ = construct  # type: ignore[attr-defined]  # Lightning reads it
        DataLoader.__init__, DataLoader.__iter__ = constructing, iterating
        torch.set_num_threads = setting_threads

    def apply(self) -> None:
        """Call it before the job starts, and again once the job has made its own choices."""
        import torch

        if "threads" in self.changes:
            self.set_threads(self.changes["threads"])
        if "cudnn_benchmark" in self.changes:
            torch.backends.cudnn.benchmark = self.changes["cudnn_benchmark"]


def changed_copy(loader: Any, **changes: Any) -> Any:
    copied = copy.copy(loader)
    vars(copied)["_iterator"] = None
    _change(copied, changes)
    return copied


def _change(loader: Any, changes: Dict[str, Any]) -> None:
    # Through its dict, since a DataLoader refuses some changes once it is made.
    own = vars(loader)
    own.update({name: changes[name] for name in LOADER_SETTINGS if name in changes})
    if own["num_workers"]:
        own["prefetch_factor"] = own["prefetch_factor"] or 2
    else:
        own.update(persistent_workers=False, timeout=0)
