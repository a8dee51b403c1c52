"""Where a job runs its model on one sample at a time, time that call on a batch of copies."""

from __future__ import annotations

import copy
import sys
from typing import Any, Iterator

from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside.evidence import BATCHED
from slowbook_diagnose.profile.inside.lab import Lab
from slowbook_diagnose.profile.inside.probes.probe import Probe

ROUNDS, DEEPEST = 7, 6


class Batching(Probe):
    def look(self, lab: Lab) -> Routine:
        models = list(lab.models)
        if lab.timeline.trains or len(models) != 1 or lab.is_slow:
            return None
        calls: list[Any] = []

        def noting(model: Any, arguments: Any, options: Any = None) -> None:
            """torch calls it once more, with no options, if it is removed within a call."""
            given = arguments, options
            sizes = {len(each) for each in _tensors_within(given) if each.dim() > 1}
            calls[:] = [_repeated(given, 1)] if sizes == {1} else []

        with models[0].register_forward_pre_hook(noting, with_kwargs=True):
            yield from lab.steps(2)
        if not calls or BATCHED * sum(t.nbytes for t in _tensors_within(calls)) > lab.spare_bytes:
            return None
        rounds: list[list[float]] = []
        try:
            while len(rounds) < ROUNDS and (len(rounds) < 4 or sum(map(sum, rounds)) < lab.seconds):
                rounds.append([_seconds(lab, models[0], calls[0], n) for n in (1, BATCHED)])
        except Exception:  # the model takes no batches
            return None
        return [batch / BATCHED / single for single, batch in rounds[1:] if single]


def _seconds(lab: Lab, model: Any, given: Any, times: int) -> float:
    arguments, options = _repeated(given, times)  # afresh, as the call may add to a cache in it
    with sys.modules["torch"].no_grad():  # and without the hook that would end a step
        return lab.seconds_of(lambda: model.forward(*arguments, **options))


def _repeated(given: Any, times: int) -> Any:
    copies = {
        id(each): each.detach().repeat_interleave(times if each.dim() > 1 else 1, 0)
        for each in _tensors_within(given)
        if each.dim()
    }
    return copy.deepcopy(given, copies)


def _tensors_within(value: Any, depth: int = 0) -> Iterator[Any]:
    """Unlike `tensors`, it looks into objects too, such as a cache of keys and values."""
    if isinstance(value, sys.modules["torch"].Tensor):
        yield value
    elif depth < DEEPEST and not callable(value):
        is_listed = isinstance(value, (list, tuple))
        named = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for part in value if is_listed else named.values():
            yield from _tensors_within(part, depth + 1)
