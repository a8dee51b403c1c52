"""Put a diagnosis into words, as the fields of its finding."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from slowbook import redaction
from slowbook.diagnose.analysis import rows, thresholds
from slowbook.diagnose.analysis.cause import Found, all_causes
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.analysis.weighing import (
    COMPUTE,
    arithmetic_share,
    as_row,
    judged,
    leading_operator,
    sentence,
)
from slowbook.diagnose.fixes.candidate import Candidate
from slowbook.diagnose.reporting import levers
from slowbook.diagnose.reporting.examination import Analysis, Examination
from slowbook.diagnose.reporting.outcome import Tried, offered
from slowbook.diagnose.timeline import APART
from slowbook.diagnose.trying.fixing import Fixing
from slowbook.diagnose.trying.screening import WORTH_KEEPING, Screened
from slowbook.explain import training, whole_run, wording
from slowbook.measure.arm import Arm
from slowbook.measure.statistics import Estimate
from slowbook.records.findings import CauseRow, Lever, Named
from slowbook.traces.diagnosis import shares_of_the_gpu

_MENDED_BY_A_LEVER = ("threads", "optimizer", "allocator")  # whose remedy is just that lever


def account(fixing: Fixing) -> Named:
    """Return the finding's `gpu`, `time` and `lines`. Files are named from where the job runs."""
    folder = Path(fixing.target.folder).resolve()
    measured, traced = fixing.measured, fixing.measured.account.traced
    gpu = traced and shares_of_the_gpu(traced)
    return {"gpu": gpu, "time": rows.phases(measured), "lines": rows.lines(measured, folder)}


def first_words(examined: Analysis) -> list[str]:
    """Return the account and the causes, before any fix has been tried."""
    measured = examined.measured
    said = [sentence(c) for c in judged(measured, examined.found)] or [_what_is_known(measured)]
    return [*examined.lines(), *(each[0].upper() + each[1:] for each in said)]


def concluded(
    fixing: Fixing,
    examined: Examination,
    fixes: list[Candidate],
    screened: Screened,
    tried: list[Tried],
) -> Named:
    """Save the patch and note the caveats. Return the arguments for a run's `conclude`."""
    measured, bench = examined.measured, fixing.context.bench
    gain = 1 - math.prod(1 - each.gain for each in tried)
    mended = {kind for each in tried if each.gain for f in each.chosen.fixes for kind in f.mends}
    causes = judged(measured, examined.found, any(c.kind in mended for c in examined.found))
    conclusions = [f"Also, {sentence(cause)}" for cause in causes[1:]]
    kind = causes[0].kind if causes else None
    is_inflated = any(
        cause.kind == "debugging" for cause in examined.found
    )  # as every call then is
    if not is_inflated and (operator := leading_operator(measured)):
        conclusions.append(operator)
    elif kind == COMPUTE and (operators := [each["name"] for each in examined.gained()[:3]]):
        conclusions.append(f"Its top operators are {', '.join(operators)}.")
    conclusions += [each.in_words() for each in tried] + _too_small(screened, tried)
    if kind in (COMPUTE, None):
        conclusions.append(_not_looked_at(measured, screened))
    tried_rows = levers.rows(fixes, screened, tried)
    suggestions = [
        _suggestion(cause, fixing.job, [f for f in fixes if cause.kind in f.mends], screened)
        for cause in causes
        if kind != COMPUTE and cause.remedy
        if not (cause.kind in mended and gain > 0.7 * (cause.gain or cause.share))
        if not (cause.kind in mended and cause.kind in _MENDED_BY_A_LEVER)
        if not _is_refuted(cause, fixes, screened)
    ]
    offers = offered(fixing, screened)
    suggested = [suggestion for each in tried for suggestion in each.suggestions()]
    bench.run.patch_path.unlink(missing_ok=True)
    bench.run.fixed_notebook_path.unlink(missing_ok=True)
    patch = next(filter(None, (each.save_patch() for each in tried)), None)
    advice = [*(text for each in tried for text in each.advice()), *(text for _, text in offers)]
    for code, text in _caveats(examined, fixes).items():
        fixing.context.note(code, text)
    see_also = {cause.kind: cause.see_also for cause in all_causes()}
    details = examined.facts | {
        "listing": _listing(examined) | {_title(c): c.evidence for c in causes},
        "conclusions": conclusions,
        "candidates": [_candidate(fix, screened.results.get(fix.change)) for fix in fixes],
        "confirmation": tried[0].comparison.rows()[0] if tried else None,
        "same_order": tried[-1].check["same_order"] if tried else None,
        "flags": [flag for each in tried for flag in each.flags],
        "suggestions": suggestions,
        "suggested_fixes": suggested,
        "gain": next((each.in_words() for each in tried if each.is_advised), None),
        "applying": [text for each in tried for text in each.applying()],
        "see_also": see_also.get(kind or "", ["operator_rewrites"]),
    }
    fields = account(fixing) | {
        "fixes": [*(row for each in tried for row in each.fixes()), *(row for row, _ in offers)],
        "tried": tried_rows,
        "patch": patch,
        "operators": examined.gained(),
    }
    advice += _to_the_author(suggestions, said=" ".join(each["text"] for each in suggested))
    return {
        "headline": sentence(causes[0]) if causes else _what_is_known(measured),
        "causes": [_row(cause, tried) for cause in causes],
        "advice": "\n".join(
            dict.fromkeys(advice) if advice or suggested else [_next_step(measured, tried_rows)]
        ),
        "details": details,
        "fields": fields,
    }


def _row(cause: Found, tried: list[Tried]) -> CauseRow:
    """A ceiling comes from a share, which is rough. A fix that has beaten it knows better."""
    row = as_row(cause)
    for each in tried:
        if each.confirmed and all(cause.kind in fix.mends for fix in each.chosen.fixes):
            row["ceiling"] = min(row["ceiling"] or 0.0, each.fixes()[0]["time_ratio"])
    return row


def _is_refuted(cause: Found, fixes: list[Candidate], screened: Screened) -> bool:
    """Say whether its remedy is the very lever that was tried, and gained nothing."""
    own = [screened.results.get(fix.change) for fix in fixes if cause.kind in fix.mends]
    is_a_lever = cause.kind in _MENDED_BY_A_LEVER
    return is_a_lever and bool(own) and all(r and r.time_ratio >= WORTH_KEEPING for r in own)


def _next_step(measured: Measurements, tried: list[Lever]) -> str:
    """Where there is no patch, and no cause with a remedy."""
    for row in tried:
        if row["outcome"].startswith(("unsafe", "not tried: the time")):
            return f"{row['change']} might gain, but was {row['outcome']}."
    line = measured.account.hottest()
    if line is None:
        return "No line of yours was seen to take time, so there is none to edit."
    share = measured.account.own_share(line)
    return (
        f"No lever was confirmed, so a gain needs less work. The line that costs most is {line}, "
        f"with {share:.0%}.{measured.account.within(line, 'forward', 'other', 'data')}"
    )


def _candidate(fix: Candidate, result: Estimate | None) -> Named:
    return {
        "change": fix.change,
        "outside": fix.outside,
        "share": fix.share,
        "screened_time_ratio": result.time_ratio if result else None,
    }


def _too_small(screened: Screened, tried: list[Tried]) -> list[str]:
    settled = [fix for each in tried for fix in each.chosen.fixes] + [f for f, _ in screened.unsafe]
    changes = {fix.change for fix in settled}
    return [
        f"{fix.change} was {wording.speed_up(screened.ratio(fix))} in a quick test, and was not "
        "measured further."
        for fix in screened.winners
        if fix.change not in changes
    ]


def _not_looked_at(measured: Measurements, screened: Screened) -> str:
    outline = measured.recording.outline
    later = f"; start-up; the job after step {outline.steps if outline else measured.reached:,}"
    if outline and not outline.is_endless:
        later = ""
    return (
        f"Changes tried: {'; '.join(screened.results) or 'none'}. Not looked at: whether a "
        f"smaller model would do{later}; and another algorithm or batch size."
    )


def _what_is_known(measured: Measurements) -> str:
    if measured.waiting >= thresholds.CLEAR_SHARE:
        return (
            f"no one rank is the straggler, but each waits for another {measured.waiting:.0%} of "
            "the time or more. Look for batches that differ in cost from rank to rank."
        )
    hottest = measured.account.hottest()
    share = measured.account.share_of(lambda place: place.location == hottest)
    return (
        "no cause was established. The model's own arithmetic takes only "
        f"{arithmetic_share(measured):.0%} of the time."
        + (f" Its busiest line is {hottest}, with {share:.0%}." if hottest else "")
    )


def _title(cause: Found) -> str:
    return f"Evidence for {cause.kind.replace('_', ' ')}"


def _suggestion(cause: Found, job: Arm, fixes: list[Candidate], screened: Screened) -> Named:
    imitations = [
        {"change": fix.change, "time_ratio": screened.results[fix.change].time_ratio}
        for fix in fixes
        if fix.is_for_author and fix.change in screened.results
        if (screened.results[fix.change].high or 1) < 1
    ]
    named = "train.py:build" if job.workload.isidentifier() else job.workload
    by_functions = "compare(old_step, new_step), where each is a function that takes one step"
    changed = re.sub(
        r"(-m (?!torch\.|accelerate\.)[\w.]+|\w(?=\.(py|ipynb)\b))", r"\1_new", named, count=1
    )
    unsafe = [
        f"Mind that {fix.change} would change this job, as the caveats say."
        for fix, _ in screened.unsafe
        if cause.kind in fix.mends
    ]
    options = [word for name, v in job.settings.items() for word in ("--set", f"{name}={v}")]
    options += ["--python", job.python] if job.python != sys.executable else []
    return {
        "kind": cause.kind,
        "where": as_row(cause)["where"],
        "change": cause.remedy,
        "pattern": cause.pattern,
        "risk": " ".join(unsafe[:1]),
        "best_time_ratio": max(1 - (cause.gain or cause.share), 0.01),
        "measured": next(iter(imitations), None),
        "command": by_functions
        if job.copying
        else redaction.command_line(["slowbook", "compare", named, changed, *options]),
    }


def _to_the_author(suggestions: list[Named], said: str) -> list[str]:
    advice = []
    for each in suggestions:
        place = f"At {each['where']}" if each["where"] else "For that cause"
        text, ratio = f"{place}, {each['change']}.", each["best_time_ratio"]
        if each["measured"]:
            change, ratio = each["measured"]["change"], each["measured"]["time_ratio"]
            text += f" {change.capitalize()} made a step {1 / ratio:.1f}× as fast."
        elif ratio < 0.05:  # a share is not known finely enough to bound such a gain
            text += " That could save nearly all of the job's time."
        elif ratio < 1:
            text += f" That could make the job up to {1 / ratio:.1f}× faster."
        text += f" The pattern is: {each['pattern']}." * bool(each["pattern"])
        advice.append(text if each["risk"] in said else f"{text} {each['risk']}")
    how = "Confirm it on a copy, which also checks that it trains the same, with"
    how = how if all(e["command"].startswith("slowbook") for e in suggestions) else "Time it with"
    return advice + [f"{how}: {each['command']}" for each in suggestions[:1]]


def _caveats(examined: Examination, fixes: list[Candidate]) -> dict[str, str]:
    recording = examined.measured.recording
    caveats = {code: text for cause in examined.found for code, text in cause.caveats.items()}
    if not recording.timeline.trains and recording.marked_by != "build":
        caveats["inference"] = (
            "No optimizer or backward pass was seen, so the job was measured as inference. "
            "If it trains later, start it from there."
        )
    if recording.dataset_is_changed and any(fix.changes_loading for fix in fixes):
        changed = (use.changed_by_the_job for use in examined.run.loaders)
        caveats["dataset_changes"] = (
            f"The job changes {next(filter(None, changed), 'its dataset')} between epochs, which "
            "persistent workers would not see."
        )
    if recording.on_gpu and fixes:
        caveats["unverified_on_gpu"] = (
            "These fixes are unverified: slowbook's own tests of them have never run on a GPU. "
            "What this report says of them was measured on your job."
        )
    if recording.missing_hooks:
        caveats["missing_hooks"] = (
            f"The job's libraries lack {', '.join(recording.missing_hooks)}, which slowbook "
            "watches. A cause or a line that rests on one of them may be missed."
        )
    return caveats


def _listing(examined: Examination) -> dict[str, str]:
    measured, facts = examined.measured, examined.facts
    batches = wording.count(measured.recording.batches_a_step, "batch", "batches")
    steps, epoch = (
        wording.count(len(measured.recording.steps), "step"),
        measured.recording.epoch_steps,
    )
    has_batches = f", with {batches}" if measured.recording.loader else ""
    listing = {"A step": f"{wording.seconds(measured.whole)}{has_batches}. {steps} were timed."}
    if epoch and not measured.restarts_every_step:
        listing["An epoch"] = (
            f"About {whole_run.rough(epoch * measured.whole)}, for {wording.count(epoch, 'step')}."
        )
    outline, run = measured.recording.outline, examined.run
    if measured.recording.marked_by != "build":
        listing["The whole run"] = "Its length is not known."
        if outline and measured.whole_run:
            listing["The whole run"] = whole_run.in_words(outline, measured.whole_run)
        listing["The whole run"] += f" That is from {training.covered(run)}."
        if not run.reached_end:
            listing["The whole run"] += f" It ended there because {training.why_it_ended(run)}."
    listing["Start-up"] = (
        f"{wording.seconds(facts['startup_seconds'])} from the job's start to its first step."
    )
    for line in (facts["whole_run"] or {}).get("startup_lines", [])[:1]:
        listing["Start-up"] += (
            f" Its busiest line is {line['where']}, with {wording.seconds(line['seconds'])}."
        )
    absent = [phase for phase in APART if phase not in measured.account.periods]
    if (
        absent
        and not outline
        and measured.recording.marked_by != "build"
        and measured.recording.timeline.trains
    ):
        listing["Not seen"] = (
            f"No {' or '.join(absent)} in those steps. A larger budget looks further into the job."
        )
    if examined.left_out:
        listing["Not examined"] = left_out_in_words(examined.left_out)
    if measured.ranks[1:]:
        listing["Ranks"] = _ranks_in_words(examined)
    return listing


def _ranks_in_words(examined: Examination) -> str:
    measured = examined.measured
    waits = ", ".join(f"rank {each.recording.rank} {each.waiting:.0%}" for each in measured.ranks)
    text = f"Time spent waiting for the others: {waits}. The lines and causes are those of rank "
    text += f"{measured.recording.rank}, which waits least."
    if measured.waiting >= thresholds.CLEAR_SHARE:
        text += " Even it waits, so the ranks take turns at being late, as with uneven batches."
    return text


def left_out_in_words(left_out: Mapping[str, str]) -> str:
    names: dict[str, list[str]] = defaultdict(list)
    for name, why in left_out.items():
        names[why].append(name.replace("_", " "))
    return " ".join(f"Left out {', '.join(each)}, as {why}." for why, each in names.items())
