"""What came of the fixes: the finding's `fixes`, the patch, and the words for them."""

import os
import shlex
from typing import NamedTuple

from slowbook import redaction
from slowbook.explain import wording
from slowbook.explain.comparison import Comparison
from slowbook.records.findings import Check, Fix, Named, Ratio
from slowbook.store import write_atomically
from slowbook_diagnose.diagnosis.reporting import cells
from slowbook_diagnose.fixes.proposal import CHANGES, COMPILING, LOADER, Proposal
from slowbook_diagnose.fixes.trying import memory
from slowbook_diagnose.fixes.trying.checking import CheckedFixes
from slowbook_diagnose.fixes.trying.fixing import Fixer
from slowbook_diagnose.fixes.trying.quick_tests import QuickResults
from slowbook_diagnose.profile.inside.timeline import APART, HELD_OUT
from slowbook_diagnose.training.inside.outline import STARTUP, STEPS
from slowbook_diagnose.training.whole_run import Seconds, outline_of

LEAST_PART = 0.02  # of the run, by which a part that was timed once must change to be believed
ONE_TIMING = 0.3  # the relative error assumed for a part that was timed once
CONFIRMED, QUICK_TEST_ONLY = "in fresh processes", wording.QUICKLY_TESTED
NOT_CONFIRMED = "There was too little time to confirm its gain in fresh processes."
_WHAT_CHANGES = {"precision": "the precision", "behaviour": "the training"}


class Benchmarked(NamedTuple):
    """Fixes that were checked together, and then benchmarked against the original."""

    fixing: Fixer
    quick_results: QuickResults
    chosen: CheckedFixes
    comparison: Comparison
    is_faster: bool  # over the steps that were timed

    @property
    def confirmed(self) -> bool:
        """Whether the benchmarked fixes save enough time, over the whole run if it is known.

        Start-up does not count, since a long job is often diagnosed on a short run.
        """
        if not self.is_faster:
            return False
        if not (runs := self._runs(self.comparison.rows()[0]["time_ratio"])):
            return True
        before, after = (sum(run.values()) - runs[0][STARTUP] for run in runs)
        return after <= before * (1 - self.fixing.context.precision)

    @property
    def over_the_run(self) -> Ratio | None:
        """The fixes' time ratio over the whole run, or None if its length is unknown."""

        def ratio(of_steps: float | None, error: float = 0.0) -> float | None:
            """Convert the fixes' time ratio for steps into their time ratio for the whole run."""
            runs = self._runs(of_steps, error) if of_steps else None
            return runs and sum(runs[1].values()) / sum(runs[0].values())

        row = self.comparison.rows()[0]
        whole = ratio(row["time_ratio"])
        low, high = ratio(row["low"], -ONE_TIMING), ratio(row["high"], ONE_TIMING)
        return Ratio(time_ratio=whole, low=low, high=high) if whole else None

    def _runs(self, step_ratio: float, error: float = 0.0) -> tuple[Seconds, Seconds] | None:
        """Estimate the whole run's seconds in start-up, steps and so on, without and with fixes.

        Return None if the run's length is unknown, or the fixes are only suggestions. A part whose
        change rests on a single timing is moved by `error`, as a share of its time.
        """
        measured, run = self.fixing.measured, self.chosen.checked.judged[0].changed
        before, known = measured.whole_run, measured.recording.outline
        if self.has_risk or not (before and known and run.reached_end) or known.is_endless:
            return None
        if not (outline := outline_of(run)):
            return None
        central = self.comparison.rows()[0]["time_ratio"]
        after = measured.run_of(outline, central)
        least = LEAST_PART * min(sum(before.values()), sum(after.values()))
        for kind, seconds in before.items():
            is_timed = kind == STEPS or (kind in APART and self.fixing.counts_everything)
            expected = seconds * central if is_timed else seconds
            noise = ONE_TIMING * max(after[kind], expected) + least
            if abs(after[kind] - expected) < noise:
                after[kind] = expected
            else:
                after[kind] = max(0.0, after[kind] + error * max(after[kind], expected))
            if is_timed:
                after[kind] *= step_ratio / central
        return before, after

    @property
    def has_risk(self) -> bool:
        """Whether the fixes carry a risk, and so are only suggested instead of being patched in."""
        return bool(self.chosen.fixes[0].risk)

    @property
    def check(self) -> Check:
        """The result of checking that the job trains the same with these fixes."""
        return self.chosen.checked.checks()[0]

    @property
    def gain(self) -> float:
        """The share of the steps' time that the fixes save, or 0 if that was not confirmed."""
        return 1 - self.comparison.rows()[0]["time_ratio"] if self.confirmed else 0.0

    @property
    def untimed_share(self) -> float:
        """The job's share of time in validation and checkpoints, if the benchmark left them out."""
        share = self.fixing.measured.breakdown.share(*APART, HELD_OUT)
        return 0.0 if self.fixing.counts_everything else share

    @property
    def flags(self) -> list[str]:
        """The command-line flags that the patch adds to the job."""
        return self.fixing.patch(self.chosen.fixes).flags if self.is_advised else []

    @property
    def is_advised(self) -> bool:
        """Whether the fixes have a confirmed speed-up and no risk, and so make up the patch."""
        return self.confirmed and not self.has_risk

    @property
    def is_undecided(self) -> bool:
        """Whether the final benchmark neither confirmed nor ruled out a speed-up."""
        return self.comparison.gate == "undecided" and not self.is_faster

    @property
    def may_gain(self) -> bool:
        """Whether the benchmark was undecided, but its best estimate is that the fixes help."""
        return self.is_undecided and self.comparison.rows()[0]["time_ratio"] < 1

    @property
    def suggested(self) -> list[Proposal]:
        """The fixes that seem faster but stay out of the patch, each with the reason as `risk`."""
        if self.may_gain:
            return [
                fix._replace(risk=f"{fix.risk} {NOT_CONFIRMED}".strip())
                for fix in self.chosen.fixes
            ]
        return self.chosen.fixes if self.confirmed and self.has_risk else []

    def fixes(self) -> list[Fix]:
        """Return the finding's entries for confirmed fixes: all together, and then each alone."""
        if not self.confirmed:
            return []
        fixes, row = self.chosen.fixes, self.comparison.rows()[0]
        parts = [self._row(fix.change, self.quick_results.ratio(fix), [fix]) for fix in fixes]
        together = self._row("; ".join(f.change for f in fixes), self.over_the_run or row, fixes)
        if self.over_the_run:
            together["step_time_ratio"] = row["time_ratio"]
        together["measured"], together["baseline"] = CONFIRMED, row["baseline"]
        return [together, *parts] if len(fixes) > 1 else [together]

    def suggestions(self) -> list[Named]:
        """Return the name, description and diff of each fix that is suggested but not patched."""
        rows = {row["change"]: row for row in self.fixes()}
        judged, sentences = self.chosen.checked.judged[0], []
        memory_use = memory.in_words(judged.original, judged.changed, judged.candidate)
        for fix in self.suggested:
            row = rows.get(fix.change) or self._row(
                fix.change, self.quick_results.ratio(fix), [fix]
            )
            flags = self.fixing.patch([fix]).flags
            how = "in a quick A/B test" if row["measured"] == QUICK_TEST_ONLY else row["measured"]
            gain = f"Steps were {wording.speed_up(row)} with it, {how}."
            parts = [f"Suggested, and not in the patch: {fix.change}.", gain, fix.risk]
            parts += [memory_use, "" if row.get("diff") else fix.advice]
            if flags:
                parts.append(f"Add to the job's own command: {shlex.join(flags)}")
            text = " ".join(filter(None, parts)).replace("\n", " ")
            sentences.append({"change": fix.change, "text": text, "diff": row.get("diff")})
        return sentences

    def save_patch(self) -> str | None:
        """Write fix.patch, and any patched notebook.

        Return the diff, or None if there is no patch.
        """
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
        """Return the new text of each notebook cell that the patch changes."""
        changed = self.fixing.patch(self.chosen.fixes).cells() if self.is_advised else {}
        return {number: text.strip("\n") for number, (_, text) in changed.items()}

    def code(self) -> str:
        """Return the patch as code for a running notebook, or "" if there is no patch."""
        return self.fixing.patch(self.chosen.fixes).code() if self.is_advised else ""

    def how_to_apply(self) -> list[str]:
        """Return the sentences that say how to apply the patch."""
        if not self.is_advised:
            return []
        patch, target = self.fixing.patch(self.chosen.fixes), self.fixing.target
        run = self.fixing.context.bench.run
        steps = cells.how_to_apply(target, patch.cells(), os.path.relpath(run.fixed_notebook_path))
        if patch.diff():
            path = os.path.relpath(run.patch_path, target.folder)
            folder = os.path.relpath(target.folder)
            command = ["git", *(["-C", folder] if folder != "." else []), "apply", path]
            steps.append(f"Apply it with: {shlex.join(command)}")
        if patch.diff() and target.copy:
            steps.append("This kernel keeps those files' old code until it reloads them.")
        if patch.flags:
            steps.append(f"Add to the job's own command: {shlex.join(patch.flags)}")
        return steps

    @property
    def whole_runs(self) -> tuple[Seconds, Seconds] | None:
        """The run's seconds in start-up, steps and so on, without the patch and with it."""
        return self._runs(self.comparison.rows()[0]["time_ratio"]) if self.is_advised else None

    def in_words(self) -> str:
        """Describe the benchmark's result, and what the training check found."""
        context, fixes, row = self.fixing.context, self.chosen.fixes, self.comparison.rows()[0]
        names = row["candidate"].replace("; ", " and ")
        words = f"Over the job's first steps, with {names}: {wording.speed_up(row)}."
        if whole := self.over_the_run:
            words = f"With {names}: {wording.speed_up(whole)} over the whole run"
            words += f", and {wording.speed_up(row)} over the timed steps."
        if not self.is_faster:
            took = wording.ratio_with_interval(row)
            words = f"With {names}, the job's first steps took {took} the time."
        if self.is_undecided:
            amount = "One pair" if context.bench.quick else "That"
            return f"{words} {amount} is too little to confirm or reject it."
        if not self.confirmed:
            least = f"{100 * context.precision:g}%"
            return f"{words} No gain of {least} or more was shown, so it is not advised."
        if self.untimed_share >= LEAST_PART and not whole:
            gain = 1 / (1 - (1 - self.untimed_share) * self.gain)
            words += (
                " Validation and checkpoints were not timed with it. If they stay as they are, "
                f"the gain is {gain:.2f}×."
            )
        if self.check["same_outputs"]:
            words += f" {self.check['why'][0].upper()}{self.check['why'][1:]}."
        if self._changes(fixes) == "sample order" and self.check["changes"] != "sample order":
            words += " Its samples come in another order, or with other random numbers."
        compiles = any(fix.group == COMPILING for fix in fixes)
        return f"{words} {self.quick_results.compiling}" if compiles else words

    def advice(self) -> list[str]:
        """Return advice for the user: how to apply the fixes, or how to confirm their speed-up."""
        if self.may_gain:
            is_quick = self.fixing.context.bench.quick
            how = "run this again without quick" if is_quick else "raise the budget"
            return [f"To have a suggestion's gain confirmed, {how}."]
        if not self.is_advised:
            return []
        advice = []
        for fix in self.chosen.fixes:
            obstacle = self.fixing.obstacle(fix)
            advice.append(
                fix.advice + (f" It is not in the patch: {obstacle}." if obstacle else "")
            )
        return advice + self.how_to_apply()

    def _changes(self, fixes: list[Proposal]) -> str:
        """Return the most serious effect of these fixes on training, such as "rounding".

        Both what each fix declares and what the training check observed are considered.
        """
        seen, declared = self.check["changes"] or "nothing", [fix.changes for fix in fixes]
        if seen == "nothing":
            declared = [change for change in declared if change != "rounding"]
        is_of_loader = any(fix.group == LOADER for fix in fixes)
        if len(fixes) == len(self.chosen.fixes) or (is_of_loader and seen == "sample order"):
            declared.append(seen)
        return max(declared, key=CHANGES.index, default="nothing")

    def _row(self, change: str, ratio: Ratio, fixes: list[Proposal]) -> Fix:
        """Return the finding's entry for some fixes: their time ratio, checks, memory and diff."""
        row = _fix(self.fixing, change, ratio, self._changes(fixes))
        row["same_samples"] = self.check["same_samples"]
        row["same_outputs"] = self.check["same_outputs"]
        patch, judged = self.fixing.patch(fixes), self.chosen.checked.judged[0]
        row["in_patch"] = self.is_advised and bool(patch.sources())
        if len(fixes) == len(self.chosen.fixes):
            row["peak_bytes"] = judged.changed.outputs.peak_bytes
            row["baseline_peak_bytes"] = judged.original.outputs.peak_bytes
        if not self.is_advised:
            row["risk"] = risks(fixes)
        if patch.sources() and not self.is_advised:
            diff = patch.diff().decode(errors="replace")
            row["diff"] = cells.diff(self.fixing.target, patch.cells()) + diff
        return row


def risks(fixes: list[Proposal]) -> str:
    """Return the fixes' distinct risks, as one text."""
    return " ".join(dict.fromkeys(fix.risk for fix in fixes if fix.risk))


def precision_changes(fixing: Fixer, quick_results: QuickResults) -> list[tuple[Fix, str]]:
    """Return the faster fixes that change the precision or training, each with a sentence on it."""
    offers = []
    for fix in quick_results.suggested:
        result = quick_results.results[fix.change]
        if fix.changes in _WHAT_CHANGES and (result.high or 1) < 1:
            row = _fix(fixing, fix.change, quick_results.ratio(fix), fix.changes)
            on_top = ", on top of the others" if quick_results.winners else ""
            gains = f"with {fix.change}, its first steps are {wording.speed_up(row)}{on_top}"
            but = f"That changes {_WHAT_CHANGES[fix.changes]}"
            offers.append((row, f"Not in the patch: {gains}. {but}. {fix.advice}".strip()))
    return offers


def _fix(fixing: Fixer, change: str, ratio: Ratio, changes: str) -> Fix:
    """Return a fix's entry for the finding, with only its name, time ratio and effect filled in.

    The entry is marked as measured only in a quick A/B test.
    """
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
        measured=QUICK_TEST_ONLY,
    )
