"""Switches for the job's DataLoader, which keeps running while they change it."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, NamedTuple

from ...worker.overrides import change
from .lab import Lab


@contextlib.contextmanager
def loading_with(lab: Lab, **attributes: Any) -> Iterator[None]:
    """Feed the job from a new iterator, so that no batch was stocked under other settings."""
    source, loader = lab.recorder.loader, lab.job.data_loader()
    if source is None or loader is None:
        yield
        return
    before, earlier_feed = dict(vars(loader)), lab.recorder.feed
    vars(loader).update(attributes, _iterator=None)
    change(loader, attributes)
    batches = _endless(source)
    lab.recorder.feed = lambda fetch: next(batches)
    try:
        yield
    finally:
        lab.recorder.feed = earlier_feed
        batches.close()
        vars(loader).clear()
        vars(loader).update(before)


def _endless(source: Any) -> Any:
    while True:
        yield from source


class Rearranged(NamedTuple):
    """Loader settings and the number of threads, as `Arm.outside` names them."""

    settings: dict[str, Any]

    @property
    def counterpart(self) -> Rearranged:
        """What it is measured against: the loader as it is, but started afresh too."""
        return Rearranged({})

    @contextlib.contextmanager
    def on(self, lab: Lab) -> Iterator[None]:
        import torch

        attributes, threads = dict(self.settings), torch.get_num_threads()
        wanted = attributes.pop("threads", threads)
        lab.overrides.set_threads(wanted)
        with loading_with(lab, **attributes):
            yield
        lab.overrides.set_threads(threads)
