"""Record what each step does: its batches, losses, gradients, updates, evaluations and saves."""

import contextlib
import re
from typing import Any, Callable, Dict, List, Optional, Set

from ....guard.inside import natives
from ....records.rehearsal import CHECKPOINT, Output, Sketch, Update, Weight, Work
from ....worker import hooks, models, patching, stacks, updates
from ....worker.batches import local, tensors
from ....worker.process import identity
from . import randomness
from .ledger import BACKWARD_PASSES, EVALUATIONS, NUMBERS, ROWS, Ledger
from .loaders import Loaders
from .sketches import nudge, sketch

MOST_OUTPUTS = 4  # that are kept of one step's evaluations
# These choose how an update is computed, and not what it is.
_FORMS = ("params", "fused", "foreach", "capturable", "param_names")
_ACTS_BY_MODE = re.compile("Drop|BatchNorm")
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|_forward_module\.)+")


class Watch:
    def __init__(self, ledger: Ledger, loaders: Loaders, is_nudged: bool) -> None:
        self._ledger, self._loaders, self._is_nudged = ledger, loaders, is_nudged
        self.weights: List[Weight] = []
        self.saved: Optional[Sketch] = None
        self._places: Dict[int, int] = {}  # in `weights`, by a tensor's id
        self._kept: List[Any] = []  # so that no id is used twice
        self._latest: List[Sketch] = []  # of each weight
        self._names: Dict[int, str] = {}
        self._models: Set[int] = set()
        self._trained: Set[int] = set()  # the weights that an optimizer has
        self._is_saving, self._evaluated = False, [0.0, 0.0]
        self._begin_work()
        patching.wrap(hooks.BACKWARD, self._on_backward)
        patching.wrap(hooks.OPTIMIZER_MADE, self._on_new_optimizer)
        patching.wrap(hooks.COMPILED, _compiling)
        patching.wrap(natives.SAVERS, self._on_save)
        updates.call_before(self._before_update)
        updates.call_after(self._after_update)
        self._wrapping = models.calls_through(self._on_model)  # kept, so that it is never undone
        self._wrapping.__enter__()

    def end_work(self, seed: int) -> Work:
        ledger, loaders = self._ledger, self._loaders
        before, self._evaluated = self._evaluated, [ledger.tally[ROWS], ledger.tally[NUMBERS]]
        evaluated = [now - then for now, then in zip(self._evaluated, before)]
        outputs = [each for each in self._outputs if each][:MOST_OUTPUTS]
        ledger.counts["validations"] += bool(outputs and ledger.steps_run > 1 and self._validates)
        work = Work(
            ledger.number,
            ledger.clock(),
            ledger.follows_a_loop,
            loaders.digests,
            self._losses,
            self._updates,
            self._frozen_layer,
            evaluated,
            outputs,
            self._saves,
            randomness.digest_and_reseed(seed) + "s" * loaders.shuffles,
        )
        ledger.follows_a_loop, loaders.digests, loaders.shuffles = False, [], 0
        self._begin_work()
        return work

    def _begin_work(self) -> None:
        self._losses: List[float] = []
        self._updates: List[Update] = []
        self._outputs: List[Optional[Output]] = []
        self._frozen_layer, self._saves = "", 0
        self._validates = False  # and does not only act, or compute its own targets

    def _on_model(self, model: Any, call: Callable[[], Any]) -> Any:
        if id(model) not in self._models:
            self._models.add(id(model))
            self._kept.append(model)
            self._nudge(model.parameters())
            for name, weight in model.named_parameters():
                self._names.setdefault(id(weight), _WRAPPERS.sub("", name))
        with patching.replaced(self._ledger, "is_in_a_model", True):
            returned = call()
        with self._ledger.ours():
            self._note_call(model, [each for each in tensors(returned) if hasattr(each, "grad_fn")])
        return returned

    def _note_call(self, model: Any, outputs: List[Any]) -> None:
        """It counts as an evaluation, until a gradient reaches what it returned."""
        ledger, learning = self._ledger, [each for each in outputs if each.requires_grad]
        if _is_not_the_jobs_own_pass():
            return
        if not (learning and model.training):
            ledger.note(EVALUATIONS)
        # A frozen network's results may be cached, and the training is the same.
        if self._trained and self._trained.isdisjoint(map(id, model.parameters())):
            return
        main = next((each for each in outputs if each.dim()), next(iter(outputs), None))
        if main is None or main.is_nested:
            return
        amounts = {ROWS: len(main) if main.dim() else 1, NUMBERS: main.numel()}
        self._validates |= bool(self._loaders.uses) or not model.training
        listed, place = self._outputs, len(self._outputs)
        ledger.move(amounts)
        listed.append(Output(list(main.shape), sketch(main)) if place < 2 * MOST_OUTPUTS else None)
        layers = (m for m in model.modules() if _ACTS_BY_MODE.search(type(m).__name__))
        frozen = next((type(each).__name__ for each in layers if not each.training), "")

        def on_gradient(_: Any) -> None:
            ledger.move({key: -amounts.pop(key) for key in list(amounts)})
            listed[place], self._frozen_layer = None, self._frozen_layer or frozen

        for each in learning:
            if each.grad_fn is not None:
                each.register_hook(on_gradient)

    def _on_new_optimizer(self, construct: Any, made: Any, *rest: Any, **options: Any) -> None:
        construct(made, *rest, **options)
        if not self._trained:  # what ran until now prepared the data, whichever model it was
            self._outputs, self._evaluated = [], [self._ledger.tally[k] for k in (ROWS, NUMBERS)]
        self._trained.update(map(id, _weights(made)))
        self._nudge(_weights(made))

    def _on_backward(self, backward: Any, loss: Any, *rest: Any, **options: Any) -> Any:
        self._ledger.tally[BACKWARD_PASSES] += 1
        if not _is_not_the_jobs_own_pass():
            self._losses += [float(local(t).detach()) for t in tensors(loss) if t.numel() == 1]
        return backward(loss, *rest, **options)

    def _before_update(self, optimizer: Any) -> None:
        if updates.is_capturing():
            return
        with self._ledger.ours():
            for weight in _weights(optimizer):
                if id(weight) not in self._places:
                    self._places[id(weight)] = len(self.weights)
                    self._kept.append(weight)
                    self._latest.append(sketch(weight))
                    name = self._names.get(id(weight), "weight {}".format(len(self._latest)))
                    self.weights.append(Weight(name, list(weight.shape), self._latest[-1]))
            self._gradients, self._losses_before = _gradients(optimizer), len(self._losses)

    def _after_update(self, optimizer: Any) -> None:
        if updates.is_capturing():
            return
        with self._ledger.ours():
            has_closure = len(self._losses) > self._losses_before  # which made the gradients now
            gradients = _gradients(optimizer) if has_closure else self._gradients
            places, changes = [self._places[id(each)] for each in _weights(optimizer)], []
            for place, weight in zip(places, _weights(optimizer)):
                before, self._latest[place] = self._latest[place], sketch(weight)
                changes.append([new - old for new, old in zip(self._latest[place], before)])
            settings = [_settings(group) for group in optimizer.param_groups]
            self._updates.append(Update(settings, places, gradients, changes))

    def _on_save(self, save: Any, *arguments: Any, **options: Any) -> Any:
        if self._is_saving or not self._ledger.steps_run or identity.is_a_fork():
            return save(*arguments, **options)
        with self._ledger.ours():
            self._saves += 1
            self._ledger.counts["saves"] += 1
            with contextlib.suppress(Exception):  # anything at all may be saved
                saved = (
                    arguments[0].state_dict()
                    if hasattr(arguments[0], "state_dict")
                    else arguments[0]
                )
                floats = [
                    t
                    for t in tensors(saved)
                    if hasattr(t, "grad_fn") and t.dim() and t.is_floating_point()
                ]
                self.saved = [sum(each) for each in zip(*map(sketch, floats))] or self.saved
        timing: Any = self._ledger.spent_on(CHECKPOINT, stacks.caller(), True)
        if not identity.is_the_loop():  # another thread's time is not the job's
            timing = contextlib.ExitStack()
        with timing, patching.replaced(self, "_is_saving", True):
            return save(*arguments, **options)

    def _nudge(self, weights: Any) -> None:
        for weight in weights if self._is_nudged else ():
            nudge(weight)


def _is_not_the_jobs_own_pass() -> bool:
    """Checkpointing runs a step's layers twice, and a capture does not run them at all."""
    return "torch.utils.checkpoint" in stacks.modules() or updates.is_capturing()


def _weights(optimizer: Any) -> List[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _gradients(optimizer: Any) -> List[Sketch]:
    # A fused optimizer unscales them itself, and is called even after an overflow.
    if bool(getattr(optimizer, "found_inf", None)):
        return [sketch(None) for _ in _weights(optimizer)]
    scale = float(getattr(optimizer, "grad_scale", None) or 1)
    return [[each / scale for each in sketch(weight.grad)] for weight in _weights(optimizer)]


def _settings(group: Dict[str, Any]) -> Dict[str, str]:
    def shown(value: Any) -> str:
        return "{:.6g}".format(value) if isinstance(value, float) else repr(value)

    plain = (bool, int, float, tuple)
    return {n: shown(v) for n, v in group.items() if n not in _FORMS and isinstance(v, plain)}


def _compiling(compile_it: Any, *arguments: Any, **options: Any) -> Any:
    from torch._inductor import config

    config.fallback_random = True  # or it would draw other dropout masks
    return compile_it(*arguments, **options)
