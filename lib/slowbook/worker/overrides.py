"""Override a job's loader settings, threads and cuDNN autotuning, and note where it set them."""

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
    """Where a DataLoader was created."""

    made_at: Optional[Location] = None
    by_trainer: bool = False


class FilteredIterator:
    """Yields changed batches, but has the length and attributes of the loader's iterator."""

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
        """Patch DataLoader and `torch.set_num_threads`, to apply the settings in `changes`.

        Whenever the job iterates a loader, `follow` is called with the loader and a function that
        creates its iterator. The job gets the iterator that `follow` returns.
        """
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
        """Apply any overrides of torch's thread count and of `cudnn.benchmark`.

        Call this again after the job has set its own values.
        """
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
        """Return where a loader was created."""
        return self._origins.get(loader, Origin())

    def _constructing(self, construct: Any, loader: Any, *arguments: Any, **options: Any) -> None:
        """Construct a DataLoader, and record which line of the user's code created it."""
        construct(loader, *arguments, **options)
        self._follow_its_class(type(loader))
        origin = Origin(stacks.caller(), "transformers.trainer" in stacks.modules())
        # Accelerate and Lightning build the user's loader again, so keep the original's line.
        self._origins[loader] = self._being_rebuilt(loader) or origin

    def _follow_its_class(self, kind: Any) -> None:
        """Wrap a DataLoader subclass's own `__iter__`, which may never call torch's."""
        iterate = kind.__iter__
        if not hasattr(iterate, "_slowbook_wrapper"):
            kind.__iter__ = patching.wrapped(iterate, self._iterating_a_wrapper)

    def _being_rebuilt(self, loader: Any) -> Optional[Origin]:
        """If a library is creating `loader` as a copy of another, return where that was created."""
        for frame in stacks.frames(sys._getframe()):
            if stacks.is_users(frame.f_code):
                break
            held = {id(value) for value in frame.f_locals.values()}
            for other, origin in self._origins.items():
                if other is not loader and id(other) in held and other.dataset is loader.dataset:
                    return origin
        return None

    def _iterating(self, iterate: Any, loader: Any) -> Any:
        """Apply the overridden settings to a DataLoader, and return an iterator over it.

        The iterator goes through the `follow` callback, which may time it. Loaders in worker
        processes, and slowbook's own copies of loaders, are left alone.
        """
        if identity.is_a_worker() or vars(loader).get("slowbook_copy"):
            return iterate(loader)
        self.latest_loader = loader
        if not vars(loader).get("_iterator"):
            change(loader, self._changes)
        return self._follow(loader, lambda: self._filtered(loader, iterate(loader)))

    def _filtered(self, loader: Any, iterator: Any) -> Any:
        """Return a loader's iterator, wrapped by each function in `batch_filters`."""
        if not self.batch_filters:
            return iterator
        batches = iterator
        for batch_filter in self.batch_filters:
            batches = batch_filter(loader, batches)
        return FilteredIterator(iterator, batches)

    def _iterating_a_wrapper(self, iterate: Any, loader: Any) -> Any:
        """Return an iterator over a loader that wraps or subclasses torch's DataLoader.

        The iterator goes through the `follow` callback, which may time it.
        """
        if identity.is_a_worker() or vars(loader).get("slowbook_copy"):
            return iterate(loader)
        return self._follow(loader, lambda: iterate(loader))

    def _setting_threads(self, set_threads: Any, count: int) -> None:
        """Handle the job's `set_num_threads`: note its line, and apply any override."""
        wanted = self._changes.get("threads", count)
        if not identity.is_training_thread():  # a loader's threads set their own count
            return set_threads(min(count, wanted))
        self.threads_set_at = stacks.caller()
        self.threads_constant = _constant_passed(sys._getframe(2))
        set_threads(wanted)


def _constant_passed(frame: Any) -> str:
    """Return "module.NAME" if a library's frame is calling `set_num_threads(NAME)`, or else "".

    NAME must be a global variable of that module.
    """
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    name = "".join(re.findall(r"set_num_threads\((\w+)\)", line)[:1])
    is_global = name in frame.f_globals and name not in frame.f_code.co_varnames
    is_a_setting = is_global and not stacks.is_users(frame.f_code)
    return "{}.{}".format(frame.f_globals["__name__"], name) if is_a_setting else ""


def changed_copy(loader: Any, **changes: Any) -> Any:
    """Return a copy of a loader with these settings, which is neither timed nor overridden."""
    copied = copy.copy(loader)
    vars(copied).update(_iterator=None, slowbook_copy=True)
    change(copied, changes)
    return copied


def change(loader: Any, changes: Dict[str, Any]) -> None:
    """Change a DataLoader's settings in place."""
    # Through its dict, since a DataLoader refuses some changes once it is made.
    attributes = vars(loader)
    attributes.update({name: changes[name] for name in LOADER_SETTINGS if name in changes})
    if attributes["num_workers"]:
        attributes["prefetch_factor"] = attributes["prefetch_factor"] or 2
    else:
        attributes.update(persistent_workers=False, timeout=0)
