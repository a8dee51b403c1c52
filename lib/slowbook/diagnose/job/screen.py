"""Switch changes on and off in one running job, and keep each that gains on top of the others."""

from __future__ import annotations

import contextlib
import math
import random
import statistics
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

from ...records.passes import PassResult
from ...records.steps import Amount
from ...worker.recorder import Routine
from .lab import Lab

if TYPE_CHECKING:
    from ...worker.process.job import Job

WORTH_KEEPING = 0.95  # a time ratio
CLEAR_GAIN = 0.8  # kept even if time ran out before its interval was narrow: confirming decides
FEWEST_ROUNDS, MOST_ROUNDS = 3, 14
# Student's t by the number of pairs, at 1% on each side, since it is read after every pair.
_T = {3: 6.96, 4: 4.54, 5: 3.75, 6: 3.36, 7: 3.14, 8: 3.0, 9: 2.9, 10: 2.82, 11: 2.76}


class Group(NamedTuple):
    """Changes of which at most one can be made. A switch's `on(lab)` is a context manager."""

    switches: dict[str, Any]  # by the change, the most promising first
    saves: float  # the share of the original's time, as predicted
    lead_in: Amount
    block: Amount
    is_kept: bool = True  # whether a winner stays on for the groups after it


class Switched(NamedTuple):
    """A change's time over the time without it, with all earlier winners on."""

    change: str
    time_ratio: float = 1.0
    low: float | None = None
    high: float | None = None
    is_winner: bool = False
    error: str = ""  # the job failed with it, and so ended


class Screen(NamedTuple):
    groups: list[Group]
    seconds: float  # for each group
    winners: Sequence[Any] = ()  # the switches that an earlier process kept
    remaining: float = 1.0  # the share of the original's time that they left
    is_quick: bool = False

    def prepare(self, job: Job) -> Screener:
        job.watch_loaders()
        return Screener(Lab(job, self.seconds), self)

    def run(self, job: Job) -> Routine:
        return job.prepared.run()


class Screener:
    def __init__(self, lab: Lab, asked: Screen) -> None:
        self._lab, self._asked, self._winners = lab, asked, list(asked.winners)
        self._held, self._held_in_start = contextlib.ExitStack(), 0
        self._latest = ""  # the change that was last on

    def run(self) -> Routine:
        job, remaining, found = self._lab.job, self._asked.remaining, []
        yield from job.first_step()
        job.may_fail = job.recorder.team.size == 1  # other ranks would be left in a collective
        for group in self._asked.groups:
            if 1 - group.saves / remaining > (1 + WORTH_KEEPING) / 2:
                continue
            try:
                results = yield from self._try(group)
            except Exception as error:
                found.append(Switched(self._latest, error=f"{type(error).__name__}: {error}"))
                break
            found += results
            if group.is_kept and results[0].is_winner:
                self._winners.append(group.switches[results[0].change])
                self._held.enter_context(self._winners[-1].on(self._lab))
                remaining *= results[0].time_ratio
        return PassResult(screened=found)

    def _try(self, group: Group) -> Routine:
        """Return a result for each switch, the best first."""
        ratios: dict[str, list[float]] = {change: [] for change in group.switches}
        running, clock = list(group.switches), self._lab.recorder.clock
        agree = self._lab.recorder.team.agree  # so that every rank switches at the same step
        first, self._latest = group.switches[running[0]], running[0]
        switches = {"": getattr(first, "counterpart", None), **group.switches}
        deadline = clock() + self._asked.seconds * math.sqrt(len(running))
        for number in range(1, MOST_ROUNDS + 1):
            times = {}
            order = random.SystemRandom().sample(["", *running], len(running) + 1)
            for change in (yield from agree(order)):
                self._latest = change or self._latest
                times[change] = yield from self._block(group, switches[change])
            times, is_late = yield from agree([times, clock() > deadline])
            for change in running:
                ratios[change].append(times[change] / times[""])
            # Nothing tells close rivals apart so soon, so the earlier one has the benefit.
            ranked = sorted(
                (summarized(change, each) for change, each in ratios.items()),
                key=lambda each: each.time_ratio * 1.07 ** list(ratios).index(each.change),
            )
            if number == 2:
                running = [ranked[0].change]
            best = next(each for each in ranked if each.change in running)
            is_decided = best.is_winner or (best.low or 0) > WORTH_KEEPING
            if self._asked.is_quick or is_decided or number >= FEWEST_ROUNDS and is_late:
                break
        is_winner = best.is_winner or best.time_ratio < CLEAR_GAIN
        return [best._replace(is_winner=is_winner), *(each for each in ranked if each is not best)]

    def _block(self, group: Group, switch: Any) -> Routine:
        lab, runner = self._lab, self._lab.job.runner
        for _ in range(3):
            if self._held_in_start != runner.starts:  # a script that ended has new objects now
                self._held.close()
                self._held_in_start = runner.starts
                with lab.noting_models():
                    yield from lab.steps(2)
                for winner in self._winners:
                    self._held.enter_context(winner.on(lab))
            with switch.on(lab) if switch is not None else contextlib.nullcontext():
                yield from lab.recorder.window(group.lead_in)
                steps, window = yield from lab.recorder.window(group.block)
            if self._held_in_start == runner.starts:
                break
        return max(window.seconds, 1e-9) / len(steps) / getattr(switch, "work", 1)


def summarized(change: str, ratios: list[float]) -> Switched:
    logs = [math.log(each) for each in ratios]
    mean = statistics.fmean(logs)
    if len(logs) < FEWEST_ROUNDS:
        return Switched(change, math.exp(mean))
    margin = _T[min(len(logs), max(_T))] * statistics.stdev(logs) / math.sqrt(len(logs))
    ratio, low, high = math.exp(mean), math.exp(mean - margin), math.exp(mean + margin)
    return Switched(change, ratio, low, high, is_winner=high < 1 and ratio < WORTH_KEEPING)
