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
OPENING_STEPS = 3  # of each start, before the first round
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
    step_seconds: float = 0.0  # the job's own pace
    # What earlier starts have done, if the script has ended.
    found: Sequence[Switched] = ()
    ratios: dict[str, list[float]] = {}  # of the first group
    spent: float = 0.0  # on it

    def prepare(self, job: Job) -> Screener:
        job.watch_loaders()
        return Screener(Lab(job, self.seconds))

    def run(self, job: Job) -> Routine:
        return job.prepared.run(self)


class Screener:
    def __init__(self, lab: Lab) -> None:
        self._lab, self._held = lab, contextlib.ExitStack()
        self._latest = ""  # the change that was last on

    def run(self, asked: Screen) -> Routine:
        lab, job = self._lab, self._lab.job
        winners, remaining, found = list(asked.winners), asked.remaining, list(asked.found)
        yield from job.first_step()
        lab.go_at(asked.step_seconds)
        with lab.noting_models():
            yield from lab.steps(OPENING_STEPS - 1)
        job.may_fail = job.recorder.team.size == 1  # other ranks would be left in a collective
        for winner in winners:
            self._held.enter_context(winner.on(lab))
        for number, group in enumerate(asked.groups):
            if number:
                asked = asked._replace(ratios={}, spent=0.0)
                rest = {"groups": asked.groups[number:], "winners": winners, "found": found}
                job.save_progress(remaining=remaining, ratios={}, spent=0.0, **rest)
            if 1 - group.saves / remaining > (1 + WORTH_KEEPING) / 2:
                continue
            try:
                results = yield from self._try(group, asked)
            except Exception as error:
                found.append(Switched(self._latest, error=f"{type(error).__name__}: {error}"))
                break
            found += results
            if group.is_kept and results[0].is_winner:
                winners.append(group.switches[results[0].change])
                self._held.enter_context(winners[-1].on(lab))
                remaining *= results[0].time_ratio
        return PassResult(screened=found)

    def _try(self, group: Group, asked: Screen) -> Routine:
        """Return a result for each switch, the best first."""
        ratios = {change: list(asked.ratios.get(change, ())) for change in group.switches}
        done, clock = max(map(len, ratios.values())), self._lab.recorder.clock
        running = [_ranked(ratios)[0].change] if done >= 2 else list(group.switches)
        agree = self._lab.recorder.team.agree  # so that every rank switches at the same step
        first, self._latest = next(iter(group.switches.values())), running[0]
        switches = {"": getattr(first, "counterpart", None), **group.switches}
        began = clock() - asked.spent
        deadline = began + asked.seconds * math.sqrt(len(ratios))
        for number in range(done + 1, MOST_ROUNDS + 1):
            if number > done + 1:
                self._lab.job.save_progress(ratios=ratios, spent=clock() - began)
            times = {}
            order = random.SystemRandom().sample(["", *running], len(running) + 1)
            for change in (yield from agree(order)):
                self._latest = change or self._latest
                times[change] = yield from self._block(group, switches[change])
            # Each further start of a short script would cost as much as many rounds.
            times, is_late = yield from agree([times, clock() > deadline or bool(done)])
            for change in running:
                ratios[change].append(times[change] / times[""])
            ranked = _ranked(ratios)
            if number == 2:
                running = [ranked[0].change]
            best = next(each for each in ranked if each.change in running)
            is_decided = best.is_winner or (best.low or 0) > WORTH_KEEPING
            if asked.is_quick or is_decided or number >= FEWEST_ROUNDS and is_late:
                break
        is_winner = best.is_winner or best.time_ratio < CLEAR_GAIN
        return [best._replace(is_winner=is_winner), *(each for each in ranked if each is not best)]

    def _block(self, group: Group, switch: Any) -> Routine:
        lab = self._lab
        with switch.on(lab) if switch is not None else contextlib.nullcontext():
            yield from lab.recorder.window(group.lead_in)
            steps, window = yield from lab.recorder.window(group.block)
        return max(window.seconds, 1e-9) / len(steps) / getattr(switch, "work", 1)


def _ranked(ratios: dict[str, list[float]]) -> list[Switched]:
    # Screening is too short to rank two similar fixes, so the earlier one is favoured.
    found = (summarized(change, each) for change, each in ratios.items())
    return sorted(found, key=lambda each: each.time_ratio * 1.07 ** list(ratios).index(each.change))


def summarized(change: str, ratios: list[float]) -> Switched:
    logs = [math.log(each) for each in ratios]
    mean = statistics.fmean(logs)
    if len(logs) < FEWEST_ROUNDS:
        return Switched(change, math.exp(mean))
    margin = _T[min(len(logs), max(_T))] * statistics.stdev(logs) / math.sqrt(len(logs))
    ratio, low, high = math.exp(mean), math.exp(mean - margin), math.exp(mean + margin)
    return Switched(change, ratio, low, high, is_winner=high < 1 and ratio < WORTH_KEEPING)
