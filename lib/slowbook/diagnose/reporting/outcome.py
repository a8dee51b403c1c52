"""What came of the fixes: the finding's `fixes`, the patch, and the words for them."""

import os
import shlex
from typing import NamedTuple

from slowbook import redaction
from slowbook.diagnose.fixes.candidate import CHANGES, COMPILING, LOADER, Candidate
from slowbook.diagnose.reporting import cells
from slowbook.diagnose.timeline import (
    APART,
    HELD_OUT,
)
from slowbook.diagnose.trying.checking import Chosen
from slowbook.diagnose.trying.fixing import Fixing
from slowbook.diagnose.trying.screening import Screened
from slowbook.explain import wording
from slowbook.explain.comparison import Comparison
from slowbook.explain.ruling import ONE_TIMING
from slowbook.explain.whole_run import Seconds, outline_of
from slowbook.records.findings import Check, Fix, Ratio
from slowbook.records.outline import STARTUP, STEPS
from slowbook.store import write_atomically

LEAST_PART = 0.02  # of the run, by which a part that was timed once must change to be believed
CONFIRMED, SCREENED = "in fresh processes", "in screening"
_WHAT_CHANGES = {"precision": "the precision", "behaviour": "the training"}


class Tried(NamedTuple):
    """The fixes that were checked together, and then measured against the original."""

    fixing: Fixing
    screened: Screened
    chosen: Chosen
    comparison: Comparison
    is_faster: bool  # over the steps that were timed

    @property
    def confirmed(self) -> bool:
        """The start-up is set aside here: a job is often diagnosed on a short run of a long one."""
        runs = self._runs(self.comparison.rows()[0]["time_ratio"])
        if not (runs and self.is_faster):
            return self.is_faster
        before, after = (sum(each.values()) - runs[0][STARTUP] for each in runs)
        return after <= before * (1 - self.fixing.context.precision)

    @property
    def over_the_run(self) -> Ratio | None:
        def ratio(of_steps: float | None) -> float | None:
            runs = self._runs(of_steps) if of_steps else None
            return runs and sum(runs[1].values()) / sum(runs[0].values())

        row = self.comparison.rows()[0]
        whole = ratio(row["time_ratio"])
        return (
            Ratio(time_ratio=whole, low=ratio(row["low"]), high=ratio(row["high"]))
            if whole
            else None
        )

    def _runs(self, step_ratio: float) -> tuple[Seconds, Seconds] | None:
        """Return the parts of the run without the fixes, and with them."""
        measured, rehearsal = self.fixing.measured, self.chosen.checked.judged[0].changed
        before, outline = measured.whole_run, outline_of(rehearsal)
        if not (before and outline) or self.has_risk:
            return None
        central = self.comparison.rows()[0]["time_ratio"]
        after = measured.run_of(outline, central)
        after[STEPS] *= step_ratio / central
        for kind in before.keys() - {STEPS}:
            if kind in APART and self.fixing.counts_everything:
                after[kind] = before[kind] * step_ratio
            elif abs(after[kind] - before[kind]) < ONE_TIMING * max(
                after[kind], before[kind]
            ) + LEAST_PART * sum(before.values()):
                after[kind] = before[kind]
        return before, after

    @property
    def has_risk(self) -> bool:
        return bool(self.chosen.fixes[0].risk)

    @property
    def check(self) -> Check:
        return self.chosen.checked.checks()[0]

    @property
    def gain(self) -> float:
        """The share of the time that is confirmed to be saved."""
        return 1 - self.comparison.rows()[0]["time_ratio"] if self.confirmed else 0.0

    @property
    def untimed_share(self) -> float:
        """Of validation and checkpoints that came too rarely to be timed with the steps."""
        share = self.fixing.measured.account.share(*APART, HELD_OUT)
        return 0.0 if self.fixing.counts_everything else share

    @property
    def flags(self) -> list[str]:
        return self.fixing.patch(self.chosen.fixes).flags if self.is_advised else []

    @property
    def is_advised(self) -> bool:
        return self.confirmed and not self.has_risk

    def fixes(self) -> list[Fix]:
        """All of them together, and then, if there are several, each one's part."""
        if not self.confirmed:
            return []
        fixes, row = self.chosen.fixes, self.comparison.rows()[0]
        parts = [self._row(fix.change, _ratio(self.screened, fix), [fix]) for fix in fixes]
        together = self._row("; ".join(f.change for f in fixes), self.over_the_run or row, fixes)
        if self.over_the_run:
            together["step_time_ratio"] = row["time_ratio"]
        together["measured"], together["baseline"] = CONFIRMED, row["baseline"]
        return [together, *parts] if len(fixes) > 1 else [together]

    def save_patch(self) -> str | None:
        patch = self.fixing.patch(self.chosen.fixes) if self.is_advised else None
        if not (patch and patch.sources()):
            return None
        # The lines around a change may hold a secret, so as few are shown as that takes.
        for context in (3, 1):
            diff = patch.diff(context)
            text = diff.decode(errors="replace")
            if redaction.redactor()(text) == text:
                break
        run = self.fixing.context.bench.run
        if diff:
            write_atomically(run.patch_path, diff)
        if redaction.redactor()(text) != text:
            run.patch_path.chmod(0o600)
        changed = patch.cells()
        cells.save_copy(self.fixing.target, changed, run)
        return cells.diff(self.fixing.target, changed) + text

    def changed_cells(self) -> dict[int, str]:
        changed = self.fixing.patch(self.chosen.fixes).cells() if self.is_advised else {}
        return {number: text.strip("\n") for number, (_, text) in changed.items()}

    def applying(self) -> list[str]:
        if not self.is_advised:
            return []
        patch, target = self.fixing.patch(self.chosen.fixes), self.fixing.target
        run = self.fixing.context.bench.run
        steps = cells.applying(target, patch.cells(), os.path.relpath(run.fixed_notebook_path))
        if patch.diff():
            path, folder = (
                os.path.relpath(run.patch_path, target.folder),
                os.path.relpath(target.folder),
            )
            command = ["git", *(["-C", folder] if folder != "." else []), "apply", path]
            steps.append(f"Apply it with: {shlex.join(command)}")
        if patch.flags:
            steps.append(f"Add to the job's own command: {shlex.join(patch.flags)}")
        return steps

    @property
    def whole_runs(self) -> tuple[Seconds, Seconds] | None:
        """The parts of the run without the patch, and with it."""
        return self._runs(self.comparison.rows()[0]["time_ratio"]) if self.is_advised else None

    def in_words(self) -> str:
        context, fixes, row = self.fixing.context, self.chosen.fixes, self.comparison.rows()[0]
        names = row["candidate"].replace("; ", " and ")
        words = f"Over the job's first steps, with {names}: {wording.speed_up(row)}."
        if whole := self.over_the_run:
            words = f"With {names}: {wording.speed_up(whole)} over the whole run"
            is_alike = abs(whole["time_ratio"] / row["time_ratio"] - 1) < LEAST_PART
            words += "." if is_alike else f", and {wording.speed_up(row)} over the timed steps."
        if not self.is_faster:
            took = wording.ratio_with_interval(row)
            words = f"With {names}, the job's first steps took {took} the time."
        if self.comparison.gate == "undecided" and not self.is_faster:
            amount = "One pair" if context.bench.quick else "That"
            return f"{words} {amount} is too little to confirm or reject it."
        if not self.confirmed:
            return f"{words} It gains less than {100 * context.precision:g}%, so it is not advised."
        if self.untimed_share >= LEAST_PART and not whole:
            gain = 1 / (1 - (1 - self.untimed_share) * self.gain)
            words += f" With validation and checkpoints, which it leaves alone, {gain:.2f}×."
        if self.check["same_outputs"]:
            words += f" It is {self.check['why']}."
        if self._changes(fixes) == "sample order" and self.check["changes"] != "sample order":
            words += " Its samples come in another order, or with other random numbers."
        compiles = any(fix.group == COMPILING for fix in fixes)
        return f"{words} {self.screened.compiling}" if compiles else words

    def advice(self) -> list[str]:
        bench, fixes = self.fixing.context.bench, self.chosen.fixes
        if not self.confirmed:
            how = "run this again without quick" if bench.quick else "raise the budget"
            names = wording.listed([fix.change for fix in fixes])
            worth_it = f"{names} is worth trying. To have it confirmed, {how}."
            worth_it += f" {risks(fixes)}" * self.has_risk
            return [worth_it] if self.comparison.gate == "undecided" and not self.is_faster else []
        if self.has_risk:
            opening = f"Not in the patch. {risks(fixes)} If that is not so of your job, do this."
            patch = self.fixing.patch(fixes)
            by_flags = f"Or add to the job's own command: {shlex.join(patch.flags)}"
            flags_do_it_all = bool(patch.flags) and not patch.sources()
            return [opening, *(fix.advice for fix in fixes), *[by_flags] * flags_do_it_all]
        advice = []
        for fix in fixes:
            obstacle = self.fixing.obstacle(fix)
            advice.append(fix.advice + f" It is not in the patch: {obstacle}." * bool(obstacle))
        return advice + self.applying()

    def _changes(self, fixes: list[Candidate]) -> str:
        """What a fix was said to change, unless the check saw more, or no rounding at all."""
        seen, declared = self.check["changes"] or "nothing", [fix.changes for fix in fixes]
        if seen == "nothing":
            declared = [each for each in declared if each != "rounding"]
        is_of_loader = any(fix.group == LOADER for fix in fixes)
        if len(fixes) == len(self.chosen.fixes) or (is_of_loader and seen == "sample order"):
            declared.append(seen)
        return max(declared, key=CHANGES.index, default="nothing")

    def _row(self, change: str, ratio: Ratio, fixes: list[Candidate]) -> Fix:
        row = _fix(self.fixing, change, ratio, self._changes(fixes))
        row["same_samples"], row["same_outputs"] = (
            self.check["same_samples"],
            self.check["same_outputs"],
        )
        row["in_patch"] = not self.has_risk and bool(self.fixing.patch(fixes).sources())
        if self.has_risk:
            row["risk"] = risks(fixes)
        return row


def risks(fixes: list[Candidate]) -> str:
    listed = "; or ".join(dict.fromkeys(fix.risk for fix in fixes if fix.risk))
    return listed and f"It could change the job {listed}."


def offered(fixing: Fixing, screened: Screened) -> list[tuple[Fix, str]]:
    """Return the gains that would change the training, each with its sentence."""
    offers = []
    for fix in screened.gaining_apart:
        result = screened.results[fix.change]
        if fix.changes in _WHAT_CHANGES and (result.high or 1) < 1:
            row = _fix(fixing, fix.change, _ratio(screened, fix), fix.changes)
            on_top = ", on top of the others" * bool(screened.winners and not fix.ratios)
            gains = f"with {fix.change}, its first steps are {wording.speed_up(row)}{on_top}"
            but = f"That changes {fix.instead_of or _WHAT_CHANGES[fix.changes]}"
            offers.append((row, f"Not in the patch: {gains}. {but}. {fix.advice}".strip()))
    return offers


def _ratio(screened: Screened, fix: Candidate) -> Ratio:
    result = screened.results[fix.change]
    return Ratio(time_ratio=result.time_ratio, low=result.low, high=result.high)


def _fix(fixing: Fixing, change: str, ratio: Ratio, changes: str) -> Fix:
    return Fix(
        change=change,
        baseline=fixing.job.label,
        about="",
        predicted_time_ratio=None,
        time_ratio=ratio["time_ratio"],
        low=ratio["low"],
        high=ratio["high"],
        same_samples=None,
        same_outputs=False,
        changes=changes,
        in_patch=False,
        measured=SCREENED,
    )
