"""The result of a training check, and the words for how much it covered."""

import math
from typing import NamedTuple

from slowbook.explain import wording
from slowbook.explain.passes import CheckResult
from slowbook.measure.trials import Experiment
from slowbook.records.findings import Check
from slowbook_diagnose.training import coverage
from slowbook_diagnose.training.inside.records import (
    DRY_RUN,
    FAILED,
    FIRST_STEPS,
    FULL_RUN,
    OUR_FAILURE,
    TrainingRun,
)
from slowbook_diagnose.training.judging import Verdict, percent


class RunPair(NamedTuple):
    """The runs of a variant and of its baseline, and the verdict on whether they train the same."""

    candidate: str
    verdict: Verdict
    original: TrainingRun
    changed: TrainingRun
    has_fixed_randomness: bool = False

    @property
    def kind(self) -> str:
        """The kind of the less complete of two runs: "dry run", "first steps" or "full run"."""
        kinds = self.original.kind, self.changed.kind
        return next(kind for kind in (DRY_RUN, FIRST_STEPS, FULL_RUN) if kind in kinds)

    @property
    def is_proven(self) -> bool:
        """Whether both versions ran in full and agreed, which alone proves they train the same."""
        return bool(self.verdict.same) and self.kind == FULL_RUN

    @property
    def changed_but_not_run(self) -> list[coverage.Piece]:
        """The statements and branches that differ between the two versions, and never ran."""
        differing = coverage.differing(self.changed.coverage, self.original.coverage)
        return [piece for piece in differing if not piece.has_run]


class SameTraining(CheckResult):
    """The result of checking whether variants of a job train like its baseline.

    `stronger` is a sentence that tells the user how to get a check of the whole job.
    """

    def __init__(
        self, experiment: Experiment, baseline: str, judged: list[RunPair], stronger: str = ""
    ) -> None:
        super().__init__(experiment)
        self.baseline, self.judged, self._stronger = baseline, judged, stronger

    def checks(self) -> list[Check]:
        """Return each variant's training check result, for the report's `details.training`."""
        return list(map(self._check, self.judged))

    def lines(self) -> list[str]:
        """Return a sentence for each variant, on whether it trains the same as the baseline."""
        return [in_words(check) for check in self.checks()]

    def _check(self, judged: RunPair) -> Check:
        """Convert the verdict on whether a variant trains like the baseline to a stored record."""
        verdict, is_reordered = judged.verdict, judged.has_fixed_randomness
        changes = None if verdict.same is None else "behaviour"
        if verdict.same and is_reordered:
            changes = "sample order"
        elif verdict.same:
            changes = "nothing" if verdict.is_exact else "rounding"
        same_samples = False if verdict.what == "samples" else verdict.same or None
        unseen = [] if judged.kind == FULL_RUN else judged.changed_but_not_run
        return Check(
            baseline=self.baseline,
            candidate=judged.candidate,
            same_samples=same_samples,
            same_outputs=verdict.same,
            same_order=not is_reordered if same_samples else None,
            changes=changes,
            why=self._agreement(judged, unseen) if verdict.same else verdict.why,
            run=judged.kind,
            is_whole=judged.is_proven,
            differs_in=verdict.what or None,
            step=verdict.step,
            unreached=list(dict.fromkeys(str(piece.where) for piece in unseen)),
        )

    def _agreement(self, judged: RunPair, unseen: list[coverage.Piece]) -> str:
        """Describe what agreed between two runs, and how much of the job they covered."""
        verdict, outputs = judged.verdict, judged.original.outputs
        compared = ["the weights"] if outputs.weights else ["the batches and outputs"]
        if saves := sum(save.step < verdict.last_step for save in outputs.saves):
            compared.append(wording.count(saves, "save"))
        if any(step < verdict.last_step for step, _ in outputs.printed):
            compared.append("the printed numbers")
        how = "exactly" if verdict.is_exact else "up to rounding"
        if not verdict.is_exact:
            how += f" (the weights' changes are {percent(verdict.weights_apart)} apart, and a "
            how += f"rounding error gave {percent(verdict.noise)})"
        shorter = min(judged.changed, judged.original, key=lambda run: (run.reached_end, run.steps))
        where = covered(shorter, verdict.last_step)
        opening = f"it trains the same in {where}"
        if not judged.is_proven:
            opening = f"no difference was found in {where}"
        sentences = [f"{opening}: {wording.listed(compared)} agree {how}"]
        if judged.has_fixed_randomness:
            sentences.append(
                "The two draw different random numbers, so those were fixed for the check"
            )
        if verdict.chaotic_from:
            sentences.append(f"Rounding hides a small change from step {verdict.chaotic_from:,} on")
        if verdict.last_step < shorter.steps:
            sentences.append("After that, a dry run shortens the two differently")
        elif not shorter.reached_end:
            sentences.append(f"The job's end was not reached, because {why_it_ended(shorter)}")
        if unseen:
            sentences.append(f"Changed code that did not run: {coverage.in_words(unseen)}")
        if judged.kind != FULL_RUN and self._stronger:
            sentences.append(self._stronger)
        return ". ".join(sentences)


def covered(run: TrainingRun, last_step: float = math.inf) -> str:
    """Describe how much of the job a run covered, such as "a dry run of 36 steps"."""
    steps = int(min(run.steps, last_step))
    counted = f"{steps:,} step" + ("" if steps == 1 else "s")
    if run.kind == FULL_RUN and steps == run.steps:
        return f"a full run of {counted}"
    if run.kind != DRY_RUN or steps < run.shortening.cuts[0][0]:
        return f"the first {counted}"
    is_whole = run.reached_end and last_step == math.inf
    return f"a dry run of {counted}" + (", to the job's end" if is_whole else "")


def why_it_ended(run: TrainingRun) -> str:
    """Return a clause on why a run did not reach the script's end."""
    if run.ending == OUR_FAILURE:
        return f"slowbook's own code failed, with {run.why}"
    if run.ending == FAILED and run.kind == DRY_RUN:
        return f"slowbook's shortening of the job led to {run.why}"
    if run.ending == FAILED:
        return f"its run under slowbook's checks ended with {run.why}"
    return run.why


def in_words(check: Check) -> str:
    """Describe in a sentence whether a variant trains like its baseline, and on what evidence."""
    candidate, baseline = f"“{check['candidate']}”", f"“{check['baseline']}”"
    if check["changes"] == "behaviour":
        return f"{candidate} does NOT train like {baseline}: {check['why']}."
    if check["changes"] is None:
        return f"The training of {candidate} could not be checked: {check['why']}."
    return f"{candidate} against {baseline}: {check['why']}."
