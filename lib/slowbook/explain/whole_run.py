"""From a rehearsal and the time of a step to the time of the whole run."""

import statistics
from collections import defaultdict

import numpy as np

from slowbook.quantities import duration
from slowbook.quantities import seconds as short_seconds
from slowbook.records.outline import BETWEEN_EPOCHS, END, STARTUP, STEPS, Outline, Part
from slowbook.records.rehearsal import (
    BRANCH,
    CHECKPOINT,
    OURS,
    VALIDATION,
    WORKERS,
    Rehearsal,
    Stretch,
)

# A rehearsed step is timed once, so a later one counts as dearer or cheaper only beyond these.
OTHER_PACE, LEAST_PACE_SECONDS = 1.5, 0.001
NAMES = {
    STARTUP: "start-up",
    STEPS: "steps",
    BETWEEN_EPOCHS: "between epochs",
    VALIDATION: "validation",
    CHECKPOINT: "checkpoints",
    BRANCH: "branches on the step's number",
    END: "the end",
}
Seconds = dict[str, float]  # by the kind of part


class Weighted:
    """A rehearsal's time, cut into pieces, each with how often the uncut run spends it."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        assert rehearsal.after
        self._works = [*rehearsal.steps, rehearsal.after]
        edges = [edge for each in rehearsal.stretches for edge in (each.start, each.end)]
        edges += [edge for each in rehearsal.repeats for edge in (each.start, each.end)]
        ends = [each.ended for each in self._works]
        self._cuts = np.unique(np.clip([rehearsal.began, *ends, *edges], rehearsal.began, ends[-1]))
        self._seconds = np.diff(self._cuts)
        self._work = np.searchsorted(ends, self._cuts[1:])
        self.weights = np.ones(len(self._seconds))
        self._by_steps = np.ones(len(self._seconds))  # the factor of those that skipped steps gave
        self._owners = np.full(len(self._seconds), -1)  # of each piece: a stretch's place, if any
        self._is_waiting = np.zeros(len(self._seconds), bool)
        self._stretches = list(rehearsal.stretches)
        self._weigh(rehearsal)

    def at(self, moment: float) -> tuple[float, Stretch | None, int]:
        """Return its weight, its stretch, and how many rehearsed steps had ended by then."""
        piece = int(np.clip(np.searchsorted(self._cuts, moment) - 1, 0, len(self._seconds) - 1))
        owner = self._stretches[self._owners[piece]] if self._owners[piece] >= 0 else None
        return float(self.weights[piece]), owner, int(self._work[piece])

    def outline(self, is_endless: bool) -> Outline:
        works, spent = self._works, self._seconds * self.weights
        is_plain = (self._owners < 0) & (self.weights > 0)
        own = np.bincount(self._work, self._seconds * is_plain * ~self._is_waiting, len(works))
        plain = np.bincount(self._work, spent * is_plain / self._by_steps, len(works))
        ordinary = [n for n in range(1, len(works) - 1) if not works[n].follows_a_loop]
        paces = [
            (works[n].number, statistics.median_low(own[ordinary[max(0, place - 2) : place + 1]]))
            for place, n in enumerate(ordinary)
        ]
        parts = [Part(STARTUP, None, float(spent[self._work == 0].sum()), 1, 0, True)]
        for n in (n for n in range(1, len(works) - 1) if works[n].follows_a_loop):
            times = float((self.weights / self._by_steps)[(self._work == n) & is_plain][-1:].sum())
            step = min((own[m] for m in ordinary if abs(m - n) < 3), default=0.0)
            seconds = max(0.0, float(plain[n] - step * times))
            parts.append(Part(BETWEEN_EPOCHS, None, seconds, times, works[n].number, False))
        for place in np.unique(self._owners[(self._owners >= 0) & (self._work > 0)]):
            stretch, pieces = self._stretches[place], (self._owners == place) & (self.weights > 0)
            if pieces.any():
                number, times = works[self._work[pieces][0]].number, self.weights[pieces].min()
                seconds = float(spent[pieces].sum())
                parts.append(
                    Part(
                        stretch.kind, stretch.where, seconds, float(times), number, stretch.is_apart
                    )
                )
        parts.append(Part(END, None, float(plain[-1]), 1, works[-1].number, True))
        return Outline(
            works[-1].number, _merged(parts), [(n, float(s)) for n, s in paces], is_endless
        )

    def _weigh(self, rehearsal: Rehearsal) -> None:
        skipped: dict[tuple[float, float], float] = defaultdict(float)
        for each in rehearsal.repeats:
            skipped[each.start, each.end] += each.skipped
        for start, end, *_ in (each for each in rehearsal.repeats if each.is_one_step):
            self._by_steps[self._pieces(start, end)] = 1 + skipped[start, end]
        counted = [(each.start, each.end, each.times) for each in self._stretches if each.times]
        # The outermost first. What comes on the step's number has a count of its own.
        spans = [(*span, 1 + n, False) for span, n in skipped.items()] + [
            (*c, True) for c in counted
        ]
        for start, end, times, is_own in sorted(spans, key=lambda span: span[0] - span[1]):
            pieces = self._pieces(start, end)
            self.weights[pieces] = times if is_own else times * self.weights[pieces]
        for kind in (BRANCH, VALIDATION, CHECKPOINT, WORKERS, OURS):
            # A stretch is noted as it ends, so an outer one comes later, and takes its inner ones'.
            for place, stretch in enumerate(self._stretches):
                pieces = (
                    self._pieces(stretch.start, stretch.end) if stretch.kind == kind else slice(0)
                )
                if kind == OURS:
                    self.weights[pieces] = 0
                elif kind == WORKERS:
                    self._is_waiting[pieces] = True
                else:
                    self._owners[pieces] = place

    def _pieces(self, start: float, end: float) -> slice:
        return slice(*np.searchsorted(self._cuts, [start, end]))


def outline_of(rehearsal: Rehearsal) -> Outline | None:
    return Weighted(rehearsal).outline(rehearsal.is_endless) if rehearsal.is_whole else None


def is_timed(outline: Outline, part: Part, reached: int) -> bool:
    """Say whether steps up to `reached` hold that part, at about its true rate."""
    return not part.is_apart and max(part.first_step, outline.steps / part.times) <= reached


def estimated(outline: Outline, step_seconds: float, reached: int) -> Seconds:
    """`step_seconds` was measured on the uncut job, in its steps up to `reached`."""
    found: Seconds = dict.fromkeys(NAMES, 0.0)
    found[STEPS] = steps_seconds(outline, step_seconds, reached, outline.steps)
    for part in outline.parts:
        # Beside a loop that has no end, what happens once counts for nothing.
        if not (is_timed(outline, part, reached) or (outline.is_endless and part.times <= 1)):
            found[part.kind] += part.seconds
    return found


def steps_seconds(outline: Outline, step_seconds: float, reached: int, steps: int) -> float:
    """Return the time of the run's first so many steps."""
    total, ends = steps * step_seconds, [number for number, _ in outline.paces[1:]] + [steps]
    early = min((pace for _, pace in outline.paces[:2]), default=0.0)
    for (number, pace), end in zip(outline.paces, ends, strict=False):
        if _differ(pace, early) and _differ(pace, step_seconds):
            changed = max(step_seconds + pace - early, pace / OTHER_PACE)
            total += max(0, min(end, steps) - max(number, reached)) * (changed - step_seconds)
    return total


def in_words(outline: Outline, parts: Seconds) -> str:
    total = sum(parts.values())
    names = NAMES | {STEPS: f"{outline.steps:,} steps"}
    if outline.is_endless:
        shares = [f"{NAMES[k]} {s / total:.0%}" for k, s in parts.items() if s >= total / 100]
        return f"Its loop has no end that could be told. While it runs: {', '.join(shares)}."
    listed = [f"{names[k]} {rough(s)}" for k, s in parts.items() if s >= total / 100 or k == STEPS]
    return f"About {rough(total)}: {', '.join(listed)}."


def rough(seconds: float) -> str:
    return duration(seconds) if seconds > 10 else short_seconds(seconds)


def _differ(first: float, second: float) -> bool:
    return max(first, second) > OTHER_PACE * min(first, second) + LEAST_PACE_SECONDS


def _merged(parts: list[Part]) -> list[Part]:
    merged: dict[tuple[object, ...], Part] = {}
    for part in parts:
        if earlier := merged.get((part.kind, part.where, part.is_apart)):
            part = earlier._replace(
                seconds=earlier.seconds + part.seconds, times=earlier.times + part.times
            )
        merged[part.kind, part.where, part.is_apart] = part
    return [part for part in merged.values() if part.times]
