"""Of the fixes that won, keep those with which the job's rehearsal trains as it did."""

from typing import NamedTuple

from slowbook.book.training import TrainingCheck
from slowbook.diagnose.fixes.candidate import Candidate
from slowbook.diagnose.patching import Unwritable
from slowbook.diagnose.trying.fixing import Fixing
from slowbook.diagnose.trying.screening import WORTH_KEEPING, Screened
from slowbook.explain.judging import NOTHING_TO_COMPARE
from slowbook.explain.training import SameTraining


class Chosen(NamedTuple):
    fixes: list[Candidate]
    checked: SameTraining


class Checker:
    def __init__(self, fixing: Fixing, screened: Screened, check: TrainingCheck) -> None:
        self._fixing, self._screened, self._check = fixing, screened, check
        self._results: dict[tuple[str, ...], Chosen | str] = {}

    def choose(
        self, winners: list[Candidate], proposed: list[Candidate], on_top_of: list[Candidate]
    ) -> Chosen | None:
        """Mostly they pass together. If not, each is added in turn, or else its next rival."""
        if winners and isinstance(together := self._of(winners, on_top_of), Chosen):
            return together
        chosen = None
        for winner in winners:
            for fix in [winner, *_rivals(winner, self._screened, proposed)]:
                result = self._of([*(chosen.fixes if chosen else ()), fix], on_top_of)
                if isinstance(result, Chosen):
                    chosen = result
                    break
                self._screened.unsafe.append((fix, result))
                code = f"refused_{proposed.index(fix) + 1}"
                self._fixing.context.note(code, f"{fix.change} is not advised: {result}.")
        return chosen

    def _of(self, fixes: list[Candidate], on_top_of: list[Candidate]) -> Chosen | str:
        """Return the reason, if they do not pass."""
        key = tuple(fix.change for fix in fixes)
        if key not in self._results:
            try:
                self._results[key] = self._checked(fixes, on_top_of)
            except Unwritable as error:
                self._results[key] = str(error)
        return self._results[key]

    def _checked(self, fixes: list[Candidate], on_top_of: list[Candidate]) -> Chosen | str:
        checked = self._check.of(self._fixing.arm([*on_top_of, *fixes]))
        (check,) = checked.checks()
        if check["same_outputs"] is False:
            has_failed = check["differs_in"] == "ending"
            return check["why"] if has_failed else f"it changes the training: {check['why']}"
        if check["same_outputs"] is None and not _only_loads(fixes, check["why"]):
            return f"its training could not be checked, since {check['why']}"
        if check["same_samples"] is None and self._fixing.measured.loader and _loads(fixes):
            return "its samples could not be checked"
        (judged,) = checked.judged
        if judged.original.is_whole and not judged.is_whole:
            return f"its rehearsal could not finish, as {judged.changed.why}"
        self._fixing.context.keep(checked)
        return Chosen(fixes, checked)


def _only_loads(fixes: list[Candidate], why: str) -> bool:
    """A step with no model and no loss has no training to change, only its samples."""
    return why == NOTHING_TO_COMPARE and all(fix.outside for fix in fixes)


def _rivals(winner: Candidate, screened: Screened, proposed: list[Candidate]) -> list[Candidate]:
    ratios = {change: each.time_ratio for change, each in screened.results.items()}
    rivals = [fix for fix in proposed if fix.group == winner.group != "" and fix is not winner]
    rivals = [fix for fix in rivals if bool(fix.risk) == bool(winner.risk)]
    gaining = [fix for fix in rivals if ratios.get(fix.change, 1) < WORTH_KEEPING]
    return sorted(gaining, key=lambda fix: ratios[fix.change])


def _loads(fixes: list[Candidate]) -> bool:
    return any(fix.changes_loading for fix in fixes)
