"""Record which samples a DataLoader yields, and in what order."""

import time
from typing import Any, Callable, List

from slowbook.records.passes import EpochDigest, LoaderSamples
from slowbook.worker.batches import seed_all
from slowbook.worker.fingerprints import digest
from slowbook.worker.overrides import changed_copy

MOST_INDICES, MOST_SAMPLES = 2000000, 200000
BATCHES_FOR_CONTENT = 8


def collect(loader: Any, seconds: float, beat: Callable[[], None]) -> LoaderSamples:
    """Hash a DataLoader's sample indices for two epochs, and the content of its first samples.

    An iterable dataset has no indices, so its content is hashed for about `seconds`. `beat` is
    called after each batch, to show that the job is alive.
    """
    from torch.utils.data import BatchSampler, IterableDataset
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    probe = changed_copy(loader, pin_memory=False)
    iterable = isinstance(loader.dataset, IterableDataset)
    batched = loader.batch_sampler is not None
    is_whole = not batched and isinstance(loader.sampler, BatchSampler)  # fetched in one indexing

    def digests_of(given: Any) -> List[str]:
        """Stand in for `collate_fn`, and return a digest of each sample."""
        if is_whole and isinstance(given, tuple):
            return [digest(row) for row in zip(*given)]
        return [digest(item) for item in (given if batched or is_whole else [given])]

    vars(probe)["collate_fn"] = digests_of
    probe.multiprocessing_context = "fork" if probe.num_workers else None
    seed_all(0)
    seed_generators(loader, 0)

    drawn: List[str] = []
    draw = _BaseDataLoaderIter._next_index

    def drawing(iterator: Any) -> Any:
        """Draw the next indices from the sampler, and remember them."""
        index = draw(iterator)
        drawn.extend(map(repr, index if batched or isinstance(index, list) else [index]))
        return index

    _BaseDataLoaderIter._next_index = drawing
    content: List[str] = []
    batches, deadline, complete = iter(probe), time.monotonic() + seconds, True
    for number, digests in enumerate(batches, start=1):
        content += digests
        beat()
        enough = time.monotonic() > deadline or len(content) > MOST_SAMPLES or not iterable
        if enough and number >= BATCHES_FOR_CONTENT:
            complete = False
            break
    epochs = []
    for epoch in range(0 if iterable else 2):  # persistent workers change the second's order
        batches = iter(probe) if epoch else batches
        for _ in iter(lambda iterator=batches: _next_or_none(iterator), None):  # type: ignore[misc]
            if len(drawn) >= MOST_INDICES:
                break
        epochs.append(EpochDigest(digest("".join(drawn)), digest("".join(sorted(drawn)))))
        del drawn[:]
    _BaseDataLoaderIter._next_index = draw
    return LoaderSamples(epochs, content, complete)


def seed_generators(loader: Any, seed: int) -> None:
    """Seed the generators of a loader and its samplers."""
    samplers = (loader.sampler, loader.batch_sampler)
    for owner in (loader, *samplers, *(getattr(sampler, "sampler", None) for sampler in samplers)):
        generator: Any = getattr(owner, "generator", None)
        if hasattr(generator, "manual_seed"):
            generator.manual_seed(seed)


def _next_or_none(iterator: Any) -> Any:
    """Return a DataLoader iterator's next indices without loading them, or None at the end."""
    try:
        return iterator._next_index()
    except StopIteration:
        return None
