"""Steps get slower, or memory grows, as the job goes on."""

from __future__ import annotations

import collections
import math
import re
import statistics
import sys
from typing import Any, NamedTuple

from ..diagnose.account import APART
from ..diagnose.cause import Cause, Found
from ..diagnose.job import census, statements
from ..diagnose.job.lab import Lab
from ..diagnose.observation import Observation
from ..diagnose.records import Moment
from ..quantities import seconds, significant
from ..records.location import Location
from ..worker import patching, stacks
from ..worker.recorder import Routine

BLOCKS = 5
SURE = 4  # standard errors, by which a line's share of the samples must have grown
LEAST_SLOWDOWN, PLAIN_SLOWDOWN = 1.15, 1.8  # with such a line, and with none
COPYING_SLOWDOWN = 1.05  # with a line that is known to copy more in every step
FEWEST_PLAIN_STEPS, LARGE_SHARE = 60, 0.4
LEAST_BYTES_A_SECOND = 2 << 20
PROJECTED_STEPS = 10_000
_HOOKS = [
    f"torch.nn:Module.register_{kind}_hook" for kind in ("forward", "forward_pre", "backward")
]
_HOOKS += ["torch.nn:Module.register_full_backward_hook", "torch:Tensor.register_hook"]

_PATTERNS = {
    "hooks": "handle = tensor.register_hook(hook), and later handle.remove()",
    "graph": "total += loss.item(), or state = state.detach()",
    "values": "parts.append(new.detach()), with one torch.cat(parts) after the loop",
}


class Pile(NamedTuple):
    """Something that got larger with every step."""

    what: str
    where: Location | None
    a_step: float
    unit: str
    has_tensors: bool


class Piles(NamedTuple):
    piles: list[Pile]
    does_more: bool  # a list that is filled anew in each step has grown, as an episode's does
    memory: list[tuple[int, int]]  # a step's number, and the bytes in use after it


class Growth(Cause):
    kind = "growth"
    looks_first = True
    see_also = ("slower_every_step",)
    explains = ("small_operators", "bookkeeping", "input")
    least_share = 0.0  # growing memory costs no time until it runs out

    def watch(self, lab: Lab) -> None:
        self._handles: dict[Location | None, list[Any]] = collections.defaultdict(list)
        self._memory: list[tuple[int, int]] = []
        self._first: Any = None
        self._read_at = -math.inf
        for name in _HOOKS:
            patching.wrap(name, self._registering)
        lab.on_timed_step.append(lambda: self._after_step(lab))

    def look(self, lab: Lab) -> Routine:
        yield from ()
        number, before, hooks = self._first
        steps, piles, does_more = lab.recorder.count - number, [], False
        for line, live in self._live_hooks().items():
            if (added := live - hooks.get(line, 0)) >= steps / 2:
                piles.append(Pile("the list of hooks", line, added / steps, "hooks", False))
        for key, held in census.take(getattr(lab.job.runner, "step", None)).items():
            added = held.size - before[key].size if key in before else 0
            was_emptied = added > 0 and before[key].size and held.first is not before[key].first
            if was_emptied and lab.recorder.loader is None:
                does_more |= added > before[key].size / 2
            elif added >= max(steps / 10, 3):
                names = [name for name in reversed(key[1:]) if name.isidentifier()]
                lines = (statements.accumulating(held.path, name) for name in names)
                if where := next(filter(None, lines), None):
                    piles.append(Pile(held.name, where, added / steps, held.unit, held.has_tensors))
        return Piles(piles, does_more, self._memory)

    def weigh(self, seen: Observation, evidence: Piles | None) -> Found | None:
        if not evidence or len(seen.steps) < 2 * BLOCKS:
            return None
        in_time = None if evidence.does_more else self._in_time(seen, evidence.piles)
        return in_time or self._in_memory(seen, evidence) or self._in_hooks(seen, evidence.piles)

    def _in_time(self, seen: Observation, piles: list[Pile]) -> Found | None:
        times = [statistics.median(b) for b in _blocks([s.wait + s.step for s in seen.steps])]
        rises = sum(later > earlier for earlier, later in zip(times, times[1:]))
        line = _growing_line(seen.job.timeline.moments) or _line_full_of(piles, seen)
        if not times[0] or rises < BLOCKS - 2:
            return None
        # A machine's speed drifts too, but that slows every line alike.
        is_explained = (line and piles) or any(pile.unit == "hooks" for pile in piles)
        least = LEAST_SLOWDOWN if is_explained else PLAIN_SLOWDOWN
        if times[-1] / times[0] < (COPYING_SLOWDOWN if _copies_a_pile(line, piles) else least):
            return None
        is_backed = is_explained or any("graph" in pile.unit for pile in piles)
        if not is_backed and (rises < BLOCKS - 1 or len(seen.steps) < FEWEST_PLAIN_STEPS):
            return None
        steps = len(seen.steps)
        a_step = (times[-1] - times[0]) / (steps * (BLOCKS - 1) / BLOCKS)
        told = (
            f"Over {steps:,} steps, a step went from {seconds(times[0])} to {seconds(times[-1])}. "
            f"At that rate it would take {seconds(times[-1] + a_step * PROJECTED_STEPS)} after "
            f"{PROJECTED_STEPS:,} more."
        )
        pile = max(piles, key=lambda each: _suspicion(seen, each, line), default=None)
        told += f" The time is gained at {line}." if line else ""
        told += (
            f" {_in_words(pile)}"
            if pile
            else " Nothing that the job holds by name was seen to grow."
        )
        where = pile.where if pile else line
        if pile and line and pile.unit in ("items", "values") and _is_used_at(seen, pile, line):
            where = line  # the one that goes through all of it, every step
        first = times[0] - a_step * (steps / BLOCKS / 2 + seen.job.timeline.numbers[0])
        share = 1 - max(first, times[0] / 2) / times[-1]
        if where == line:
            share = max(share, seen.account.share_of(lambda place: place.location == line))
        sentence = f"every step is slower than the last, which by now takes {share:.0%} of the time"
        return self._found(share, where, told, pile, sentence)

    def _in_memory(self, seen: Observation, evidence: Piles) -> Found | None:
        piles = [each for each in evidence.piles if each.has_tensors]
        if not (piles and seen.job.timeline.trains) or len(evidence.memory) < 2 * BLOCKS:
            return None
        floors = [min(block, key=lambda reading: reading[1]) for block in _blocks(evidence.memory)]
        (first, before), (last, after) = floors[1], floors[-1]
        a_step = (after - before) / max(last - first, 1)
        is_steady = all(later[1] > earlier[1] for earlier, later in zip(floors[1:], floors[2:]))
        if not is_steady or a_step / seen.whole < LEAST_BYTES_A_SECOND:
            return None
        pile = max(piles, key=lambda each: _suspicion(seen, each, None))
        told = (
            f"It grew steadily over {len(seen.steps):,} steps. Unless the job lets go of it, as at "
            f"an epoch's end, that is {a_step * PROJECTED_STEPS / 2**30:,.1f} GiB more after "
            f"{PROJECTED_STEPS:,} steps. {_in_words(pile)}"
        )
        sentence = f"memory grows by {a_step / 1024:,.0f} KiB with every step"
        return self._found(0.0, pile.where, told, pile, sentence)

    def _in_hooks(self, seen: Observation, piles: list[Pile]) -> Found | None:
        """Every hook runs in every later step, so they are a fault before their cost shows."""
        pile = next((each for each in piles if each.unit == "hooks" and each.where), None)
        if pile is None:
            return None
        told = f"{_in_words(pile)} Over {len(seen.steps):,} steps, their cost did not show yet."
        sentence = "more hooks are added with every step, and never removed"
        return self._found(0.0, pile.where, told, pile, sentence)

    def _found(
        self, share: float, where: Location | None, told: str, pile: Pile | None, sentence: str
    ) -> Found:
        pattern = _PATTERNS.get(pile.unit.split()[-1], "") if pile else ""
        return Found(self.kind, share, where, "", told, _remedy(pile), None, sentence, pattern)

    def _after_step(self, lab: Lab) -> None:
        recorder = lab.recorder
        if self._first is None:
            held = census.take(getattr(lab.job.runner, "step", None))
            self._first = recorder.count, held, self._live_hooks()
        if recorder.clock() - self._read_at > lab.seconds / 100:
            self._read_at = recorder.clock()
            on_gpu = sys.modules["torch"].cuda.memory_allocated() if lab.on_gpu else 0
            self._memory.append((recorder.count, census.private_bytes() + on_gpu))

    def _registering(self, register: Any, *arguments: Any, **options: Any) -> Any:
        handle = register(*arguments, **options)
        self._handles[stacks.caller()].append(handle)
        return handle

    def _live_hooks(self) -> dict[Location | None, int]:
        return {
            line: sum(handle.id in (handle.hooks_dict_ref() or ()) for handle in handles)
            for line, handles in self._handles.items()
        }


def _blocks(values: list[Any]) -> list[list[Any]]:
    return [
        values[n * len(values) // BLOCKS : (n + 1) * len(values) // BLOCKS] for n in range(BLOCKS)
    ]


def _growing_line(moments: list[Moment]) -> Location | None:
    """Return the line whose share of the time has grown most, if that is beyond chance."""
    own = [each for each in moments if each.place.phase not in (*APART, "unexplained")]
    if len(own) < 10 * BLOCKS:
        return None
    blocks = _blocks(own)
    shares = []
    for block in (blocks[0], blocks[-2] + blocks[-1]):
        by_line: Any = collections.Counter()
        total = sum(moment.seconds for moment in block)
        for moment in block:
            by_line[moment.place.location] += moment.seconds / total
        shares.append(by_line)
    line = max(shares[1], key=lambda each: shares[1][each] - shares[0][each])
    mean = (shares[0][line] + shares[1][line]) / 2
    error = math.sqrt(max(mean * (1 - mean), 1e-6) * 1.5 / len(blocks[0]))
    return line if shares[1][line] - shares[0][line] > SURE * error else None


def _line_full_of(piles: list[Pile], seen: Observation) -> Location | None:
    """Return a line that goes through a pile, and already takes too much for its share to grow."""
    for line, share in seen.account.shares_by(lambda place: place.location).items():
        if share >= LARGE_SHARE and any(_is_used_at(seen, pile, line) for pile in piles):
            return line
    return None


def _copies_a_pile(line: Location | None, piles: list[Pile]) -> bool:
    """An array is copied whole to grow. The longer it already is, the less a step seems to slow."""
    return any(pile.unit == "values" and _grows_at(pile, line) for pile in piles)


def _grows_at(pile: Pile, line: Location | None) -> bool:
    return bool(pile.where and line and pile.where[:2] == line[:2])


def _is_used_at(seen: Observation, pile: Pile, line: Location | None) -> bool:
    return _grows_at(pile, line) or pile.what in re.findall(r"\w+", seen.source(line))


def _suspicion(seen: Observation, pile: Pile, growing_line: Location | None) -> tuple[bool, ...]:
    is_used_there = _is_used_at(seen, pile, growing_line)
    return pile.unit == "hooks", is_used_there, "graph" in pile.unit, pile.has_tensors


def _in_words(pile: Pile) -> str:
    gained = f"{significant(pile.a_step)} {pile.unit}"
    return f"With each step, {pile.what} gains {gained}, at {pile.where}."


def _remedy(pile: Pile | None) -> str:
    if pile is None:
        return "look for what that line goes through, and keep it from growing"
    if pile.unit == "hooks":
        return "register the hooks once, before the loop, or call remove() on their handles"
    if "graph" in pile.unit:
        return f"detach what goes into {pile.what}, or take its .item(), so that the graph is freed"
    return f"keep a running figure or only the latest part of {pile.what}, with any tensor detached"
