"""Give two versions of a job the same random numbers, and note where it seeds its own."""

import contextlib
import hashlib
import random
import sys
from typing import Any, Callable, Iterator, List

from ....records.rehearsal import Seed
from ....worker import hooks, patching, stacks
from ....worker.batches import seed_all

_SEEDERS = ("random:seed", "random:Random.seed", "numpy.random:seed", "numpy.random:default_rng")


@contextlib.contextmanager
def apart(seed: int) -> Iterator[None]:
    """Draw from this seed, and leave the job's own generators as they were."""
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy.random")
    states = random.getstate(), torch.get_rng_state(), numpy and numpy.get_state()
    seed_the_host(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        torch.set_rng_state(states[1])
        if numpy:
            numpy.set_state(states[2])


def seed_the_host(seed: int) -> None:
    random.seed(seed)
    sys.modules["torch"].default_generator.manual_seed(seed)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(seed)


def digest_and_reseed(seed: int) -> str:
    """Two steps that began from one seed end with one digest, if they drew as many numbers."""
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy.random")
    drawn = [random.random(), torch.rand(1, device="cpu").item(), numpy and numpy.random()]
    drawn += torch.cuda.get_rng_state().tolist() if torch.cuda.is_initialized() else []
    seed_all(seed)
    return hashlib.sha256(repr(drawn).encode()).hexdigest()[:8]


def noted_seeds() -> List[Seed]:
    """Return a list that grows with every seed that a line of the user's sets, or leaves open."""
    seeds: List[Seed] = []

    def seeding(seed: Any, *arguments: Any, **options: Any) -> Any:
        frames = stacks.frames(sys._getframe(2))
        frame = next(each for each in frames if each.f_globals.get("__name__") != "random")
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

    patching.wrap(_SEEDERS + hooks.SEEDED, seeding)
    return seeds


def hold_still(step_number: Callable[[], int]) -> None:
    """Make dropout, noise and shuffles independent of the shapes and calls that ask for them."""

    def permuting(size: int) -> Any:
        generator = sys.modules["torch"].Generator().manual_seed(step_number())
        return sys.modules["torch"].rand(size, generator=generator, device="cpu").argsort()

    def randperm(draw: Any, size: int, generator: Any = None, **options: Any) -> Any:
        return permuting(size).to(options.get("device"), options.get("dtype"))

    def permutation(draw: Any, items: Any) -> Any:
        numpy = sys.modules["numpy"]
        items = numpy.arange(items) if numpy.isscalar(items) else numpy.asarray(items)
        return items[permuting(len(items)).numpy()]

    def shuffle(draw: Any, items: Any) -> None:
        order = permuting(len(items)).tolist()
        items[:] = items[order] if hasattr(items, "shape") else [items[n] for n in order]

    patching.wrap(hooks.PERMUTATION, randperm)
    patching.wrap("numpy.random:permutation", permutation)
    patching.wrap(("numpy.random:shuffle", "random:shuffle"), shuffle)
    patching.wrap(hooks.NORMAL_NOISE, _noise)
    patching.wrap(hooks.DROPOUT, _dropout)
    patching.wrap(hooks.ATTENTION, _attention)
    patching.wrap(hooks.RECURRENT, _recurrent)


def _noise(draw: Any, *arguments: Any, **options: Any) -> Any:
    """Uniform numbers come one by one, however many are asked for. Normal ones come in blocks."""
    torch, wants_gradients = sys.modules["torch"], options.pop("requires_grad", False)
    uniform = getattr(torch, draw.__name__.replace("randn", "rand"))(*arguments, **options)
    normal = torch.special.ndtri(uniform.double().clamp(1e-9, 1 - 1e-9)).to(uniform.dtype)
    return normal.requires_grad_(wants_gradients)


def _dropout(
    drop: Any, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    """A factor in place of a mask still shows another rate, or eval mode."""
    return input * (1 - p / 2) if training else input


def _attention(attend: Any, *arguments: Any, **options: Any) -> Any:
    rate = arguments[4] if arguments[4:] else options.pop("dropout_p", 0.0)
    without = (*arguments[:4], 0.0, *arguments[5:]) if arguments[4:] else arguments
    return _dropout(None, attend(*without, **options), rate)


def _recurrent(forward: Any, layer: Any, *arguments: Any, **options: Any) -> Any:
    rate = layer.dropout
    with patching.replaced(layer, "dropout", 0.0):
        output, state = forward(layer, *arguments, **options)
    is_plain = hasattr(output, "shape")  # and not a packed sequence
    return _dropout(None, output, rate, layer.training) if is_plain else output, state
