"""Rehearse a baseline and other arms, and check that they train alike."""

import math
from functools import cached_property
from typing import Any

from slowbook import redaction
from slowbook.errors import WorkloadError, last_line
from slowbook.explain.judging import Judge, Verdict
from slowbook.explain.training import Judged, SameTraining
from slowbook.guard import protection
from slowbook.guard.inside import PYTHON
from slowbook.launch import ranks
from slowbook.launch.inside.rehearsal.command import Rehearse
from slowbook.measure.arm import Arm
from slowbook.measure.bench import Bench
from slowbook.measure.trials import Experiment, Trial
from slowbook.records.rehearsal import FAILED, Rehearsal

FIRST_STEPS = 4  # that are checked where there can be no rehearsal
LEAST_SECONDS, BUDGET_SHARE = 15.0, 0.2  # that one rehearsal may take, after its first step
UNCUT_SECONDS = 8.0  # of a loop that cannot be shortened, whose end is most likely far away
_BY_NUMBERS = ("samples", "loss", "gradient", "update", "evaluation", "checkpoint")


def why_no_rehearsal(bench: Bench) -> str:
    """A rehearsal comes to a script's last lines, which may upload or overwrite its results."""
    if bench.allow_network:
        return "there is no rehearsal with --allow-network"
    is_unguarded = protection.level() == PYTHON
    return "there is no rehearsal where the kernel does not guard the job" * is_unguarded


class TrainingCheck:
    """Rehearses the baseline once, however many arms it checks. `first_steps` checks only those."""

    def __init__(
        self, bench: Bench, baseline: Arm, first_steps: int = 0, sampling: Any = None
    ) -> None:
        self._bench, self._baseline, self._sampling = bench, baseline, sampling
        self._obstacle = "" if first_steps else why_no_rehearsal(bench)
        seconds = max(LEAST_SECONDS, BUDGET_SHARE * bench.progress.budget)
        self._asked = Rehearse(
            seconds, FIRST_STEPS if self._obstacle else first_steps, uncut_seconds=UNCUT_SECONDS
        )
        self._done: dict[tuple[str, Rehearse], Rehearsal] = {}
        self._latest: Experiment
        self.trials: list[Trial] = []

    @cached_property
    def original(self) -> Rehearsal:
        """A script may count on seeing all of its evaluation, so it gets a second chance."""
        found = self.rehearse(self._baseline, sampling=self._sampling)
        if found.ending == FAILED and found.cut_evaluations:
            self._asked = self._asked._replace(cuts_evaluations=False)
            found = self.rehearse(self._baseline, sampling=self._sampling)
        if found.is_whole:  # so the others may well come to their ends too
            self._asked = self._asked._replace(uncut_seconds=math.inf)
        self._done[self._baseline.label, self._asked] = found
        return found

    def of(self, *arms: Arm) -> SameTraining:
        judged = list(map(self._judged, arms))
        return SameTraining(self._latest, self._baseline.label, judged)

    def rehearse(self, arm: Arm, asked: Rehearse | None = None, **changes: Any) -> Rehearsal:
        asked = (asked or self._asked)._replace(**changes)
        name = "what rounding does" if asked.is_nudged else f"rehearsal of {arm.label}"
        try:
            with self._bench.opened(name, "training", arm, asked, 3.0) as (experiment, running):
                found: Rehearsal = ranks.merged(running.ask(asked))
                self._store(experiment, found)
                experiment.set_up_seconds = running.startup_seconds
        except WorkloadError as error:
            if not hasattr(self, "_latest") and arm is self._baseline and asked.first_steps:
                raise
            return Rehearsal(FAILED, last_line(error))
        self._latest = experiment
        self.trials += experiment.trials
        return found._replace(why=self._obstacle or redaction.redactor()(found.why))

    def _once(self, arm: Arm, asked: Rehearse) -> Rehearsal:
        if (arm.label, asked) not in self._done:
            self._done[arm.label, asked] = self.rehearse(arm, asked)
        return self._done[arm.label, asked]

    def _judged(self, arm: Arm) -> Judged:
        self.original  # noqa: B018  # which may change what is asked
        asked, judged = self._asked, self._pair(arm, self._asked)
        while judged.verdict.same is False and (fairer := _fairer(asked, judged)):
            again = self._pair(arm, fairer)
            if judged.original.is_whole and not again.original.is_whole:
                break
            asked, judged = fairer, again
        if judged.verdict.what in _BY_NUMBERS[1:4] and _draw_otherwise(judged) and asked.is_still:
            why = f"the two draw other random numbers, and {judged.verdict.why}"
            return judged._replace(verdict=judged.verdict._replace(same=None, why=why))
        return judged

    def _pair(self, arm: Arm, asked: Rehearse) -> Judged:
        original, changed = self._once(self._baseline, asked), self._once(arm, asked)
        nudged = asked._replace(is_nudged=True)
        verdict = Judge(original, changed, lambda: self._once(self._baseline, nudged)).verdict()
        return Judged(arm.label, verdict, original, changed, asked.is_still)

    def _store(self, experiment: Experiment, found: Rehearsal) -> None:
        """Without the sums of every weight, which are large and mean nothing by themselves."""
        steps = [each._replace(updates=[], outputs=[]) for each in found.steps]
        loaders = [each._replace(stream=None) for each in found.loaders]
        brief = found._replace(
            steps=steps, after=None, weights=[], loaders=loaders, seeds=[], moments=[]
        )
        self._bench.run.write(f"{experiment.folder}/rehearsal.json", brief._asdict())


def _fairer(asked: Rehearse, judged: Judged) -> Rehearse | None:
    """Return another rehearsal for both, if the difference may have come from this one's form."""
    verdict: Verdict = judged.verdict
    both = judged.original, judged.changed
    has_a_stream = any(loader.stream for each in both for loader in each.loaders)
    may_be_random = verdict.step and verdict.what in (*_BY_NUMBERS, "steps")
    if may_be_random and not asked.is_still and (_draw_otherwise(judged) or has_a_stream):
        return asked._replace(is_still=True)
    route = tuple(sorted({work.number for each in both for work in each.steps}))
    if verdict.what == "steps" and not asked.route:
        return asked._replace(route=route)
    # What is evaluated may feed the training, as a teacher's targets or a rollout do.
    was_cut = any(each.cut_evaluations for each in both) and asked.cuts_evaluations
    if was_cut and verdict.step != 1 and verdict.what in (*_BY_NUMBERS, "ending", "setting"):
        return asked._replace(cuts_evaluations=False)
    return None


def _draw_otherwise(judged: Judged) -> bool:
    pairs = zip(judged.original.steps, judged.changed.steps, strict=False)
    step = judged.verdict.step or 0
    return any(
        ours.draws != theirs.draws
        for ours, theirs in pairs
        if ours.number <= step and ours.number == theirs.number
    )
