"""Give two versions of a job the same random numbers, and note where it seeds its own.

Two honest versions may draw their random numbers differently: with other shapes, in another order
or in other processes. So with the randomness fixed, every step starts from its own seed, and
shuffles, noise and dropout depend only on that seed.
"""

import contextlib
import linecache
import random
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from slowbook.records.location import Location
from slowbook.worker import patching, stacks
from slowbook.worker.batches import RANK_SEED, seed_all
from slowbook.worker.fingerprints import digest
from slowbook.worker.process import identity
from slowbook.worker.process.job import Job
from slowbook_diagnose.scripts.inside import hooks, random_state
from slowbook_diagnose.training.inside.records import Seed

_SEEDERS = ("random:seed", "random:Random.seed", "numpy.random:seed", "numpy.random:default_rng")
_SAMPLERS = "torch.utils.data.sampler"


def state_digest() -> str:
    """Hash the global random generators' states, to tell whether two runs drew differently."""
    return digest(random_state.get_state(with_gpus=True))


def record_seeds() -> list[Seed]:
    """Start recording where the user's code seeds a random generator, or makes one with no seed.

    Return the list of records, which grows as the job runs.
    """
    seeds: list[Seed] = []

    def seeding(seed: Any, *arguments: Any, **options: Any) -> Any:
        """Call a seeding function, and note the user's line and its seed."""
        frames = stacks.frames(sys._getframe(2))
        frame = next(frame for frame in frames if frame.f_globals.get("__name__") != "random")
        if stacks.is_users(frame.f_code) and len(seeds) < 100:
            given = [
                a
                for a in (*arguments, *options.values())
                if isinstance(a, (int, float, str, list, tuple))
            ]
            seeds.append(
                Seed(stacks.location(frame.f_code, frame.f_lineno), repr(given) if given else "")
            )
        return seed(*arguments, **options)

    def drawing_entropy(draw: Any, size: int) -> Any:
        """Draw entropy, and note a user's line that makes an unseeded NumPy generator."""
        line = _unseeded_generator_at(list(stacks.frames(sys._getframe(2))))
        if line and Seed(line, "") not in seeds and len(seeds) < 100:
            seeds.append(Seed(line, ""))
        return draw(size)

    patching.wrap(_SEEDERS + hooks.SEEDED, seeding)
    patching.wrap("random:_urandom", drawing_entropy)  # from which NumPy seeds a generator
    return seeds


def _unseeded_generator_at(frames: list[Any]) -> Location | None:
    """Return the user's line in a call stack that creates an unseeded NumPy generator, or None."""
    frames = [frame for frame in frames if not frame.f_code.co_filename.startswith(stacks.OURS)]
    maker = next((frame for frame in frames if frame.f_globals.get("__name__") != "random"), None)
    source = linecache.getline(maker.f_code.co_filename, maker.f_lineno) if maker else ""
    # RandomState(7) draws entropy too, and then discards it.
    if not re.search(r"RandomState\((None)?\)|SeedSequence\(|default_rng\(|PCG64\(", source):
        return None
    for frame in frames:
        if frame.f_code.co_name == "_find_and_load":  # libraries make some as they are imported
            return None
        if stacks.is_users(frame.f_code):
            return stacks.location(frame.f_code, frame.f_lineno)
    return None


def reseed(job: Job, step: int) -> None:
    """Seed the global random generators from the job's seed, the step number and the rank."""
    seed_all((job.start.seed + step + RANK_SEED * job.recorder.team.rank) % 2**32)


def fix_randomness() -> None:
    """Patch loaders, shuffles, noise and dropout, so that their results depend only on the seed.

    Two versions of a job then agree even if they draw in another order, shape or process.
    """

    def permuting(size: int) -> Any:
        """Return a permutation that depends only on the current seed and the size."""
        torch = sys.modules["torch"]
        generator = torch.Generator().manual_seed(torch.initial_seed())
        return torch.rand(size, generator=generator, device="cpu").argsort()

    def randperm(draw: Any, size: int, generator: Any = None, **options: Any) -> Any:
        """Replace `torch.randperm` with a permutation that depends only on the seed and the size.

        If the job passes a generator of its own, call the real function.
        """
        # Any other generator, such as a DistributedSampler's, was seeded for a reason.
        if generator is not None and sys._getframe(2).f_globals["__name__"] != _SAMPLERS:
            return draw(size, generator=generator, **options)
        return permuting(size).to(options.get("device"), options.get("dtype"))

    def permutation(draw: Any, items: Any) -> Any:
        """Replace NumPy's `permutation` with one that depends only on the seed and the length."""
        numpy = sys.modules["numpy"]
        items = numpy.arange(items) if numpy.isscalar(items) else numpy.asarray(items)
        return items[permuting(len(items)).numpy()]

    def shuffle(draw: Any, items: Any) -> None:
        """Shuffle `items` in place, in an order that depends only on torch's seed and the length.

        This replaces Python's and NumPy's `shuffle`.
        """
        order = permuting(len(items)).tolist()
        items[:] = items[order] if hasattr(items, "shape") else [items[n] for n in order]

    patching.wrap(hooks.PERMUTATION, randperm)
    patching.wrap("numpy.random:permutation", permutation)
    patching.wrap(("numpy.random:shuffle", "random:shuffle"), shuffle)
    patching.wrap(hooks.NORMAL_NOISE, _noise)
    patching.wrap(hooks.DROPOUT, _dropout)
    patching.wrap(hooks.ATTENTION, _attention)
    patching.wrap(hooks.RECURRENT, _recurrent)
    patching.wrap(hooks.LOADER_ITERATED, _start_loader)
    patching.wrap(hooks.INDEX_DRAWN, _draw_indices)
    patching.wrap(hooks.FETCHED, _fetch)


class SeededIndices(NamedTuple):
    """A batch's indices with a seed, so that its fetch draws the same numbers in any process."""

    indices: Any
    seed: int


class WorkerStart(NamedTuple):
    """A `worker_init_fn` that seeds each batch's fetch, since a spawned worker lacks our hooks."""

    original: Any

    def __call__(self, worker: int) -> None:
        """Make a DataLoader worker seed each fetch, then call the job's `worker_init_fn`."""
        patching.wrap(hooks.FETCHED, _fetch)
        if self.original:
            self.original(worker)


@contextlib.contextmanager
def _separate_stream(seed: int) -> Iterator[None]:
    """Seed the CPU's global random generators for a `with` block, and restore them afterwards.

    Do nothing outside the training thread and DataLoader workers.
    """
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy.random")
    if not (identity.is_training_thread() or torch.utils.data.get_worker_info()):
        yield  # another thread's seed would land in the middle of a step
        return
    state = random_state.get_state()
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy:
        numpy.seed(seed % 2**32)
    try:
        yield
    finally:
        random_state.set_state(state)


def _start_loader(iterate: Any, loader: Any) -> Any:
    """Create a DataLoader's iterator, with batches in order and the random state unchanged."""
    settings = vars(loader)
    if not isinstance(settings["worker_init_fn"], WorkerStart):
        settings["worker_init_fn"] = WorkerStart(settings["worker_init_fn"])
    if "in_order" in settings:
        settings["in_order"] = True
    with _separate_stream(sys.modules["torch"].initial_seed()):
        return iterate(loader)


def _draw_indices(draw: Any, iterator: Any) -> SeededIndices:
    """Draw a batch's indices from the sampler, and attach a seed for loading that batch.

    The seed depends on the batch's number within the epoch.
    """
    fields = vars(iterator)
    sampler, seed = fields.get("slowbook_seed", (None, 0))
    if sampler is not fields["_sampler_iter"]:  # a new epoch
        seed = sys.modules["torch"].initial_seed()
    fields["slowbook_seed"] = fields["_sampler_iter"], (seed * 69069 + 1) % 2**32
    with _separate_stream(seed):
        return SeededIndices(draw(iterator), fields["slowbook_seed"][1])


def _fetch(fetch: Any, fetcher: Any, indices: Any) -> Any:
    """Fetch a batch, with the seed that came with its indices."""
    if not isinstance(indices, SeededIndices):
        return fetch(fetcher, indices)
    with _separate_stream(indices.seed):
        return fetch(fetcher, indices.indices)


def _noise(draw: Any, *arguments: Any, **options: Any) -> Any:
    """Replace `torch.randn` and its relatives with normal noise made from uniform numbers.

    Uniform numbers are drawn one by one, whatever the shape. Normal ones are drawn in blocks.
    """
    torch, wants_gradients = sys.modules["torch"], options.pop("requires_grad", False)
    uniform = getattr(torch, draw.__name__.replace("randn", "rand"))(*arguments, **options)
    normal = torch.special.ndtri(uniform.double().clamp(1e-9, 1 - 1e-9)).to(uniform.dtype)
    return normal.requires_grad_(wants_gradients)


def _dropout(
    drop: Any, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    """Replace dropout with a deterministic scaling, by a factor that depends on `p` and the seed.

    A changed dropout rate, eval mode or a reused seed still changes the result.
    """
    if not training:
        return input
    return input * (1 - p * (0.5 + sys.modules["torch"].initial_seed() % 7 / 70))


def _attention(attend: Any, *arguments: Any, **options: Any) -> Any:
    """Run attention with its random dropout replaced by a deterministic scaling of the output."""
    rate = arguments[4] if arguments[4:] else options.pop("dropout_p", 0.0)
    without = (*arguments[:4], 0.0, *arguments[5:]) if arguments[4:] else arguments
    return _dropout(None, attend(*without, **options), rate)


def _recurrent(forward: Any, layer: Any, *arguments: Any, **options: Any) -> Any:
    """Run an RNN layer with its random dropout replaced by a deterministic output scaling."""
    rate = layer.dropout
    with patching.replaced(layer, "dropout", 0.0):
        output, state = forward(layer, *arguments, **options)
    is_plain = hasattr(output, "shape")  # and not a packed sequence
    return _dropout(None, output, rate, layer.training) if is_plain else output, state
