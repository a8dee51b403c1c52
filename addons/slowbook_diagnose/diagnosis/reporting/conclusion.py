"""Put a diagnosis into words, as the fields of its finding."""

import re
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from slowbook import redaction
from slowbook.explain import wording
from slowbook.explain.finding import Section
from slowbook.measure.statistics import Estimate
from slowbook.quantities import rough
from slowbook.records.findings import Named
from slowbook_diagnose.causes.cause import all_rules
from slowbook_diagnose.causes.weighing import with_compute_verdict
from slowbook_diagnose.diagnosis.reporting import tried_fixes
from slowbook_diagnose.diagnosis.reporting.answer import answer
from slowbook_diagnose.diagnosis.reporting.explorer import SourceTexts
from slowbook_diagnose.diagnosis.reporting.outcome import Benchmarked, precision_changes
from slowbook_diagnose.diagnosis.reporting.profiling_run import Analysis, ProfilingRun
from slowbook_diagnose.fixes.proposal import Proposal
from slowbook_diagnose.fixes.trying.fixing import Fixer
from slowbook_diagnose.fixes.trying.quick_tests import QuickResults
from slowbook_diagnose.profile import rows, thresholds
from slowbook_diagnose.profile.inside.sampler import TICK_SECONDS, WANTED_SAMPLES
from slowbook_diagnose.profile.inside.timeline import APART
from slowbook_diagnose.traces.diagnosis import shares_of_the_gpu
from slowbook_diagnose.training import verdicts, whole_run


def time_fields(fixing: Fixer) -> Named:
    """Return the job's time breakdown by GPU activity, phase and source line, for the finding.

    The keys are `gpu`, `time` and `lines`. Paths are relative to the job's folder.
    """
    folder = Path(fixing.target.folder).resolve()
    measured, traced = fixing.measured, fixing.measured.breakdown.traced
    gpu = traced and shares_of_the_gpu(traced)
    return {"gpu": gpu, "time": rows.phases(measured), "lines": rows.lines(measured, folder)}


def first_words(fixing: Fixer, profiled: Analysis) -> list[str]:
    """Return the early text on a job's slow lines and their causes, before any fix is tried."""
    measured = profiled.measured
    headline, lines, causes = answer(
        measured, with_compute_verdict(measured, profiled.found), SourceTexts(fixing)
    )
    return [headline, *wording.slow_lines(lines), *causes, *profiled.lines()]


def conclude(
    fixing: Fixer,
    profiled: ProfilingRun,
    fixes: list[Proposal],
    quick_results: QuickResults,
    tried: list[Benchmarked],
) -> Named:
    """Assemble a diagnosis's headline, causes and advice, as arguments for the run's `conclude`.

    Also save the patch, and record the caveats.
    """
    measured, bench = profiled.measured, fixing.context.bench
    fixed_causes = {
        kind for outcome in tried if outcome.gain for f in outcome.chosen.fixes for kind in f.causes
    }
    causes = with_compute_verdict(
        measured, profiled.found, any(c.kind in fixed_causes for c in profiled.found)
    )
    headline, lines, conclusions = answer(measured, causes, SourceTexts(fixing))
    considered = tried_fixes.TriedFixes(fixes, quick_results, tried)
    offers = precision_changes(fixing, quick_results)
    suggested = [suggestion for outcome in tried for suggestion in outcome.suggestions()]
    bench.run.patch_path.unlink(missing_ok=True)
    bench.run.fixed_notebook_path.unlink(missing_ok=True)
    patch = next(filter(None, (outcome.save_patch() for outcome in tried)), None)
    advice = [
        *(text for outcome in tried for text in outcome.advice()),
        *(text for _, text in offers),
    ]
    for code, text in _caveats(profiled, fixes).items():
        fixing.context.note(code, text)
    flags = [flag for outcome in tried for flag in outcome.flags]
    checking = _how_to_check_an_edit(fixing)
    code_to_paste = "".join(outcome.code() for outcome in tried)
    if not any(outcome.is_advised for outcome in tried):
        conclusions.append(considered.why_no_patch(fixing.context.precision))
    elif not (patch or flags or code_to_paste):
        conclusions.append(tried_fixes.CANNOT_WRITE)
    conclusions += [outcome.in_words() for outcome in tried] + considered.other_gains()
    see_also = {rule.kind: rule.see_also for rule in all_rules().values()}
    evidence = {f"Evidence for {c.kind.replace('_', ' ')}": c.evidence for c in causes}
    details = profiled.facts | {
        "listing": _listing(profiled) | evidence,
        "slow_lines": lines,
        "conclusions": conclusions,
        "checking": checking,
        "candidates": [_fix_row(fix, quick_results.results.get(fix.change)) for fix in fixes],
        "confirmation": tried[0].comparison.rows()[0] if tried else None,
        "flags": flags,
        "suggested_fixes": suggested,
        "gain": next((outcome.in_words() for outcome in tried if outcome.is_advised), None),
        "code": code_to_paste,
        "applying": [text for outcome in tried for text in outcome.how_to_apply()],
        "see_also": see_also.get(causes[0].kind, ()) if causes else (),
    }
    fields = time_fields(fixing) | {
        "fixes": [
            *(row for outcome in tried for row in outcome.fixes()),
            *(row for row, _ in offers),
        ],
        "tried": considered.rows,
        "patch": patch,
        "operators": profiled.gained(),
    }
    return {
        "headline": headline,
        "causes": [cause.as_row() for cause in causes],
        "advice": "\n".join(dict.fromkeys([*advice, checking])),
        "details": details,
        "section": Section(fields),
    }


def _how_to_check_an_edit(fixing: Fixer) -> str:
    """Return the sentence with the command that checks the user's own edit."""
    job = fixing.job
    if fixing.target.copy:
        return "To time an edit of your own, call compare(old_step, new_step) on two functions."
    named = "train.py:build" if job.workload.isidentifier() else job.workload
    how, other = "commit the job as it is now, edit it,", ["--git", "HEAD,."]
    if not _is_in_git(Path(fixing.target.folder, fixing.target.path)):
        name = r"(-m (?!torch\.|accelerate\.)[\w.]+|\w(?=\.(py|ipynb)\b))"
        how, other = "make it in a copy", [re.sub(name, r"\1_new", named, count=1)]
    options = [word for name, v in job.settings.items() for word in ("--set", f"{name}={v}")]
    if job.python != sys.executable:
        options += ["--python", job.python]
    if not fixing.target.function:  # which has no end, and so no full run
        options.append("--require-same-training")
    command = redaction.command_line(["slowbook", "compare", named, *other, *options])
    return f"To check an edit of your own, {how} and run: {command}"


def _is_in_git(path: Path) -> bool:
    """Say whether git tracks this file."""
    listing = ["git", "-C", str(path.parent), "ls-files", "--error-unmatch", "--", path.name]
    return bool(shutil.which("git")) and not subprocess.run(listing, capture_output=True).returncode


def _fix_row(fix: Proposal, result: Estimate | None) -> Named:
    """Return a proposed fix and its quick A/B test's time ratio, for `details.candidates`."""
    return {
        "change": fix.change,
        "outside": fix.overrides,
        "share": fix.share,
        "screened_time_ratio": result.time_ratio if result else None,
    }


def _caveats(profiled: ProfilingRun, fixes: list[Proposal]) -> dict[str, str]:
    """Return warnings about the diagnosis, such as that no training was seen, by caveat code."""
    recording = profiled.measured.recording
    caveats = {}
    if not recording.timeline.trains and recording.marked_by != "build":
        caveats["inference"] = (
            "No optimizer or backward pass was seen, so the job was measured as inference. "
            "If it trains later, start it from there."
        )
    if recording.dataset_is_changed and any(fix.changes_loading for fix in fixes):
        changed = (use.changed_by_the_job for use in profiled.run.loaders)
        caveats["dataset_changes"] = (
            f"The job changes {next(filter(None, changed), 'its dataset')} between epochs, which "
            "persistent workers would not see."
        )
    if recording.on_gpu and fixes:
        caveats["unverified_on_gpu"] = (
            "These fixes are unverified: slowbook's own tests of them have never run on a GPU. "
            "What this report says of them was measured on your job."
        )
    if len(recording.steps) * profiled.measured.total < WANTED_SAMPLES * TICK_SECONDS:
        caveats["short_job"] = (
            "The timed steps were too short in all to sample well, so the times and shares are "
            "rough. Give the job a few seconds of steps, such as with more epochs."
        )
    if recording.missing_hooks:
        caveats["missing_hooks"] = (
            f"The job's libraries lack {', '.join(recording.missing_hooks)}, which slowbook "
            "watches. A cause or a line that rests on one of them may be missed."
        )
    return caveats


def _listing(profiled: ProfilingRun) -> dict[str, str]:
    """Return labelled sentences about the job, such as how long a step and an epoch take."""
    measured, facts = profiled.measured, profiled.facts
    batches = wording.count(measured.recording.batches_a_step, "batch", "batches")
    steps = wording.count(len(measured.recording.steps), "step")
    epoch = measured.recording.epoch_steps
    has_batches = f", with {batches}" if measured.recording.loader else ""
    listing = {"A step": f"{wording.seconds(measured.whole)}{has_batches}. {steps} were timed."}
    gets_slower = measured.recording.outline and not measured.whole_run
    if epoch and not (measured.restarts_every_step or gets_slower):
        listing["An epoch"] = (
            f"About {rough(epoch * measured.whole)}, for {wording.count(epoch, 'step')}."
        )
    outline, run = measured.recording.outline, profiled.run
    if measured.recording.marked_by != "build":
        listing["The whole run"] = "Its length is not known."
        if outline and measured.whole_run:
            listing["The whole run"] = whole_run.in_words(outline, measured.whole_run)
        listing["The whole run"] += f" That is from {verdicts.covered(run)}."
        if not run.reached_end:
            listing["The whole run"] += f" It ended there because {verdicts.why_it_ended(run)}."
    listing["Start-up"] = (
        f"{wording.seconds(facts['startup_seconds'])} from the job's start to its first step."
    )
    for line in (facts["whole_run"] or {}).get("startup_lines", [])[:1]:
        listing["Start-up"] += (
            f" Its busiest line is {line['where']}, with {wording.seconds(line['seconds'])}."
        )
    absent = [phase for phase in APART if phase not in measured.breakdown.periods]
    if (
        absent
        and not outline
        and measured.recording.marked_by != "build"
        and measured.recording.timeline.trains
    ):
        listing["Not seen"] = (
            f"No {' or '.join(absent)} in those steps. A larger budget looks further into the job."
        )
    if profiled.left_out:
        listing["Not checked"] = left_out_in_words(profiled.left_out)
    if measured.ranks[1:]:
        listing["Ranks"] = _ranks_in_words(profiled)
    return listing


def _ranks_in_words(profiled: ProfilingRun) -> str:
    """Describe how long each rank waits for the others."""
    measured = profiled.measured
    waits = ", ".join(f"rank {rank.recording.rank} {rank.waiting:.0%}" for rank in measured.ranks)
    text = f"Time spent waiting for the others: {waits}. The lines and causes are those of rank "
    text += f"{measured.recording.rank}, which waits least."
    if measured.waiting >= thresholds.CLEAR_SHARE:
        text += " Even it waits, so a different rank is late each time, as with uneven batches."
    return text


def left_out_in_words(left_out: Mapping[str, str]) -> str:
    """Describe which of a diagnosis's measurements and checks were skipped, and why."""
    names: dict[str, list[str]] = defaultdict(list)
    for name, why in left_out.items():
        names[why].append(name.replace("_", " "))
    return " ".join(f"Left out {', '.join(changes)}, as {why}." for why, changes in names.items())
