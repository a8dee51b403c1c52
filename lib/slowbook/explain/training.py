"""The result of a check of the training, and the words for how much it covered."""

from typing import NamedTuple

from slowbook.explain import wording
from slowbook.explain.judging import Verdict, has_same_samples
from slowbook.explain.passes import Checked
from slowbook.measure.trials import Experiment
from slowbook.records.findings import Check
from slowbook.records.rehearsal import FAILED, HELD_BACK, Branch, Rehearsal

BRANCHES_NAMED = 3


class Judged(NamedTuple):
    candidate: str
    verdict: Verdict
    original: Rehearsal
    changed: Rehearsal
    is_still: bool = False

    @property
    def is_whole(self) -> bool:
        return self.original.is_whole and self.changed.is_whole

    @property
    def unreached(self) -> list[Branch]:
        return list(
            {b.digest: b for r in (self.original, self.changed) for b in r.unreached}.values()
        )

    @property
    def changed_unreached(self) -> list[Branch]:
        """Those of them that the two do not share."""
        shared = set.intersection(
            *({b.digest for b in r.unreached} for r in (self.original, self.changed))
        )
        return [each for each in self.unreached if each.digest not in shared]


class SameTraining(Checked):
    def __init__(self, experiment: Experiment, baseline: str, judged: list[Judged]) -> None:
        super().__init__(experiment)
        self.baseline, self.judged = baseline, judged

    def checks(self) -> list[Check]:
        return list(map(self._check, self.judged))

    def lines(self) -> list[str]:
        return [in_words(check) for check in self.checks()]

    def _check(self, judged: Judged) -> Check:
        verdict, samples = judged.verdict, has_same_samples(judged.original, judged.changed)
        same, why = verdict.same, verdict.why
        if same and judged.changed_unreached:
            same = None
            why = f"it changes {_branches(judged.changed_unreached)}, which was not reached"
        elif same:
            why = f"the same over {covered(judged.changed)}: {why}{_limits(judged)}"
        changes = (
            "sample order" if judged.is_still else "nothing" if verdict.is_exact else "rounding"
        )
        samples = False if verdict.what == "samples" else samples
        return Check(
            baseline=self.baseline,
            candidate=judged.candidate,
            same_samples=samples,
            same_outputs=same,
            same_order=not judged.is_still if samples else None,
            changes="behaviour" if same is False else changes if same else None,
            why=why,
            is_whole=judged.is_whole,
            differs_in=verdict.what or None,
            step=verdict.step,
            unreached=[str(each.where) for each in judged.unreached],
        )


def covered(rehearsal: Rehearsal) -> str:
    """Return what it went through, such as "12 steps in 3 shortened epochs, and 2 validations"."""
    steps, counts = len(rehearsal.steps), rehearsal.counts
    if rehearsal.steps[-1].number == steps and not rehearsal.is_whole:
        return f"the first {wording.count(steps, 'step')}"
    is_cut = bool(rehearsal.after and rehearsal.after.number > steps) or rehearsal.is_endless
    parts = [
        f"{steps} of its {rehearsal.after.number:,} steps"
        if rehearsal.after and is_cut and rehearsal.is_whole and not rehearsal.is_endless
        else wording.count(steps, "step")
    ]
    if counts.get("epochs", 0) > 1:
        parts[0] += f", in {counts['epochs']} {'shortened ' * is_cut}epochs"
    has_final_save = bool(rehearsal.is_whole and rehearsal.after and rehearsal.after.saves)
    trains = any(each.losses or each.updates for each in rehearsal.steps)
    for name, count in (
        ("validation", counts.get("validations", 0) * trains),
        ("save", sum(bool(each.saves) for each in rehearsal.steps)),  # each may write many files
    ):
        parts += [wording.count(count, name)] if count else []
    parts += ["the final save"] * has_final_save
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])} and {parts[-1]}"


def not_covered(rehearsal: Rehearsal) -> str:
    """Return a sentence on what it did not come to, or nothing."""
    if rehearsal.ending == HELD_BACK:
        return f"It was stopped after its last step, where {rehearsal.why}."
    if rehearsal.ending == FAILED:
        return f"The rest was not checked: cut short, it fails with {rehearsal.why}."
    because = f", as {rehearsal.why}" if rehearsal.why else ""
    return "" if rehearsal.is_whole else f"Later steps were not checked{because}."


def in_words(check: Check) -> str:
    opening = f"“{check['candidate']}”"
    if check["changes"] == "behaviour":
        return f"{opening} does NOT train like “{check['baseline']}”: {check['why']}."
    if check["changes"] is None:
        return f"The training of {opening} could not be checked: {check['why']}."
    return f"{opening} is {check['why']}."


def _limits(judged: Judged) -> str:
    said = [not_covered(judged.original) or not_covered(judged.changed)]
    if judged.is_still:
        said.insert(
            0,
            "The two draw other random numbers, so dropout, noise and the samples' order were "
            "held still.",
        )
    if steady := judged.verdict.steady_steps:
        said.append(
            f"After {steady} of those steps, rounding alone moves the original too far to compare "
            "its numbers, so only samples, settings, evaluations and saves were."
        )
    if judged.unreached:
        said.append(f"Not reached: {_branches(judged.unreached)}.")
    text = " ".join(filter(None, said))
    return f". {text[:-1]}" if text else ""


def _branches(branches: list[Branch]) -> str:
    places = list(dict.fromkeys(str(each.where) for each in branches))
    more = f", and {len(places) - BRANCHES_NAMED} more" if places[BRANCHES_NAMED:] else ""
    return f"the branch{'es' * (len(places) > 1)} at {', '.join(places[:BRANCHES_NAMED])}{more}"
