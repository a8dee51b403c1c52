"""Run the training check on the faster fixes, and sort them into a patch and suggestions."""

import math
from typing import NamedTuple

from slowbook.explain import wording
from slowbook_diagnose.fixes.patching import Unwritable
from slowbook_diagnose.fixes.proposal import Proposal
from slowbook_diagnose.fixes.trying import memory, precondition_checks
from slowbook_diagnose.fixes.trying.fixing import Fixer
from slowbook_diagnose.fixes.trying.quick_tests import WORTH_KEEPING, QuickResults
from slowbook_diagnose.training import verdicts
from slowbook_diagnose.training.check import TrainingCheck
from slowbook_diagnose.training.verdicts import RunPair, SameTraining

# A check can take several full runs. After this share of the budget, no runner-up is checked.
RIVALS_SHARE = 0.5
NO_TIME = "the time ran out before its training was checked; raise the budget"


class CheckedFixes(NamedTuple):
    """Fixes that passed the training check together. Either all have a risk, or none has."""

    fixes: list[Proposal]
    on_top_of: list[Proposal]
    checked: SameTraining


class Checker:
    """Chooses the fixes for the patch and the suggestions, by training checks."""

    def __init__(
        self,
        fixing: Fixer,
        quick_results: QuickResults,
        check: TrainingCheck,
        proposed: list[Proposal],
    ) -> None:
        self._fixing, self._quick_results, self._check = fixing, quick_results, check
        self._proposed = proposed
        self._suggested: list[Proposal] = []
        bench = fixing.context.bench
        self._clock = bench.clock
        self._deadline = bench.clock() + RIVALS_SHARE * bench.progress.budget

    def choose(self) -> list[CheckedFixes]:
        """Check that the faster fixes train the same, and return the sets that pass.

        The set for the patch comes first, then the set that is only suggested. Either may be
        absent.
        """
        self._suggested = [fix for fix in self._quick_results.winners if fix.risk]
        patch = self._choose([fix for fix in self._quick_results.winners if not fix.risk], [])
        ratios = self._quick_results.results
        by_gain = sorted(self._suggested, key=lambda fix: -ratios[fix.change].time_ratio)
        best = {fix.group or fix.change: fix for fix in by_gain}  # of each group of alternatives
        on_top_of = [fix for fix in patch.fixes if fix.group not in best] if patch else []
        suggestions = self._choose(
            [fix for fix in self._suggested if fix in best.values()], on_top_of
        )
        return [chosen for chosen in (patch, suggestions) if chosen]

    def _choose(self, winners: list[Proposal], on_top_of: list[Proposal]) -> CheckedFixes | None:
        """Return the largest set of `winners` that passes the training check, or None.

        The fixes usually pass together. If not, each is added in turn, or its best alternative that
        passes.
        """
        if self._quick_results.saved_by(winners) < self._quick_results.precision:
            return None
        chosen, _, _ = self._checked(winners, on_top_of)
        for winner in () if chosen else winners:
            for fix in [winner, *self._runners_up(winner)]:
                if fix is not winner and self._clock() > self._deadline:
                    self._quick_results.untried[fix.change] = NO_TIME
                    continue
                passed, unsafe, risk = self._checked(
                    [*(chosen.fixes if chosen else ()), fix], on_top_of
                )
                if passed:
                    chosen = passed
                    break
                if risk:
                    self._suggested.append(fix._replace(risk=risk))
                else:
                    self._refuse(fix, unsafe)
        return chosen

    def _refuse(self, fix: Proposal, why: str) -> None:
        """Record that a fix is unsafe, and add a caveat that says why."""
        self._quick_results.unsafe.append((fix, why))
        gain = wording.speed_up(self._quick_results.ratio(fix))
        text = f"{fix.change} was {gain} in a quick test, but is not advised: {why}."
        self._fixing.context.note(f"refused_{len(self._quick_results.unsafe)}", text)

    def _checked(
        self, fixes: list[Proposal], on_top_of: list[Proposal]
    ) -> tuple[CheckedFixes | None, str, str]:
        """Run the training check on several fixes together, and return (passed, unsafe, risk).

        Only one of the three is set: the checked fixes, why they are unsafe, or a newly found risk
        that keeps them out of the patch.
        """
        try:
            checked = self._check.of(self._fixing.arm([*on_top_of, *fixes]))
        except Unwritable as error:
            return None, str(error), ""
        (judged,) = checked.judged
        if judged.verdict.same is False:
            opening = "" if judged.verdict.what == "ending" else "it changes the training: "
            return None, opening + judged.verdict.why, ""
        if not fixes[0].risk and (risk := _risk(judged, fixes)):
            return None, "", risk
        self._fixing.context.keep(checked)
        return CheckedFixes(fixes, on_top_of, checked), "", ""

    def _runners_up(self, winner: Proposal) -> list[Proposal]:
        """Return the alternatives to a winning fix that also sped the job up, fastest first."""
        ratios = {
            change: result.time_ratio for change, result in self._quick_results.results.items()
        }
        rivals = [
            f for f in self._proposed if f.group == winner.group != "" and f.change != winner.change
        ]
        rivals = [fix for fix in rivals if bool(fix.risk) == bool(winner.risk)]
        gaining = [fix for fix in rivals if ratios.get(fix.change, 1) < WORTH_KEEPING]
        return sorted(gaining, key=lambda fix: ratios[fix.change])


def _risk(judged: RunPair, fixes: list[Proposal]) -> str:
    """Return why fixes must stay out of the patch though no change in training was seen, or ""."""
    original, changed = judged.original, judged.changed
    if too_much := original.outputs.peak_bytes and memory.risk(original, changed, len(fixes) == 1):
        return too_much
    if judged.verdict.same is None:
        return f"Its training could not be checked: {judged.verdict.why}."
    risks = [precondition.risk for fix in fixes for precondition in fix.preconditions]
    if original.reached_end and not changed.reached_end:
        ended = f"the patched job did not reach its end: {verdicts.why_it_ended(changed)}"
        return precondition_checks.unchecked(risks or ["in its last lines"], ended)
    if risks and judged.verdict.last_step < math.inf:
        return precondition_checks.unchecked(
            risks, "a dry run shortens the patched job differently"
        )
    return ""
