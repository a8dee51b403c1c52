"""Change a job's loaders, threads and autotuning from outside, and note where it set them."""

import copy
import linecache
import re
import sys
import weakref
from typing import Any, Callable, Dict, Iterator, List, MutableMapping, NamedTuple, Optional

from slowbook.records.location import Location
from slowbook.worker import hooks, patching, stacks
from slowbook.worker.process import identity

LOADER_SETTINGS = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory", "in_order")
NAMES = LOADER_SETTINGS + ("threads", "cudnn_benchmark")


class Origin(NamedTuple):
    made_at: Optional[Location] = None
    by_trainer: bool = False


class FilteredIterator:
    """Gives other batches than a loader's own iterator, and has its length and attributes."""

    def __init__(self, original: Any, batches: Iterator[Any]) -> None:
        self._original, self._batches = original, batches

    def __iter__(self) -> "FilteredIterator":
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class Overrides:
    def __init__(self, changes: Dict[str, Any], follow: Callable[[Any, Any], Any]) -> None:
        """`follow` is given each loader that is iterated, and a function that begins its pass."""
        import torch

        self._changes, self._follow = changes, follow
        self._origins: MutableMapping[Any, Origin] = weakref.WeakKeyDictionary()
        self.latest_loader: Any = None
        self.threads_set_at: Optional[Location] = None
        self.threads_constant = ""
        # Each is given a loader and an iterator of its batches, and returns another iterator.
        self.batch_filters: List[Callable[[Any, Iterator[Any]], Iterator[Any]]] = []
        self.set_threads = torch.set_num_threads
        patching.wrap(hooks.LOADER_MADE, self._constructing)
        patching.wrap(hooks.LOADER_ITERATED, self._iterating)
        patching.wrap(hooks.LOADER_WRAPPER_ITERATED, self._iterating_a_wrapper)
        patching.wrap(hooks.THREADS_SET, self._setting_threads)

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
        return self._origins.get(loader, Origin())

    def _constructing(self, construct: Any, loader: Any, *arguments: Any, **options: Any) -> None:
        construct(loader, *arguments, **options)
        self._follow_its_class(type(loader))
        origin = Origin(stacks.caller(), "transformers.trainer" in stacks.modules())
        # Accelerate and Lightning build the user's loader again, so it keeps the line of that one.
        self._origins[loader] = self._being_rebuilt(loader) or origin

    def _follow_its_class(self, kind: Any) -> None:
        """A subclass may give its batches without torch's own `__iter__`."""
        iterate = kind.__iter__
        if not hasattr(iterate, "_slowbook_wrapper"):
            kind.__iter__ = patching.wrapped(iterate, self._iterating_a_wrapper)

    def _being_rebuilt(self, loader: Any) -> Optional[Origin]:
        """Look for a loader of the same dataset in the library's calls that led here."""
        for frame in stacks.frames(sys._getframe()):
            if stacks.is_users(frame.f_code):
                break
            held = {id(value) for value in frame.f_locals.values()}
            for other, origin in self._origins.items():
                if other is not loader and id(other) in held and other.dataset is loader.dataset:
                    return origin
        return None

    def _iterating(self, iterate: Any, loader: Any) -> Any:
        if identity.is_a_worker() or vars(loader).get("slowbook_copy"):
            return iterate(loader)
        self.latest_loader = loader
        if not vars(loader).get("_iterator"):
            change(loader, self._changes)
        return self._follow(loader, lambda: self._filtered(loader, iterate(loader)))

    def _filtered(self, loader: Any, iterator: Any) -> Any:
        if not self.batch_filters:
            return iterator
        batches = iterator
        for batch_filter in self.batch_filters:
            batches = batch_filter(loader, batches)
        return FilteredIterator(iterator, batches)

    def _iterating_a_wrapper(self, iterate: Any, loader: Any) -> Any:
        if identity.is_a_worker() or vars(loader).get("slowbook_copy"):
            return iterate(loader)
        return self._follow(loader, lambda: iterate(loader))

    def _setting_threads(self, set_threads: Any, count: int) -> None:
        wanted = self._changes.get("threads", count)
        if not identity.is_the_loop():  # a loader's threads set theirs
            return set_threads(min(count, wanted))
        self.threads_set_at = stacks.caller()
        self.threads_constant = _constant_passed(sys._getframe(2))
        set_threads(wanted)


def _constant_passed(frame: Any) -> str:
    """Return module.NAME, if a library's line calls set_num_threads(NAME) with a global."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    name = "".join(re.findall(r"set_num_threads\((\w+)\)", line)[:1])
    is_global = name in frame.f_globals and name not in frame.f_code.co_varnames
    is_a_setting = is_global and not stacks.is_users(frame.f_code)
    return "{}.{}".format(frame.f_globals["__name__"], name) if is_a_setting else ""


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
