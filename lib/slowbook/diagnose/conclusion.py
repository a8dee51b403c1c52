"""Put a diagnosis into words, and save it as the run's finding."""

import math
import re
import sys
from pathlib import Path

from slowbook import redaction
from slowbook.book.session import active
from slowbook.diagnose import stored
from slowbook.diagnose.account import APART
from slowbook.diagnose.cause import Candidate, Found, all_causes
from slowbook.diagnose.examination import Examination
from slowbook.diagnose.fixing import Fixing
from slowbook.diagnose.job.screen import Switched
from slowbook.diagnose.observation import Observation
from slowbook.diagnose.outcome import Tried, offered, risks
from slowbook.diagnose.screening import Screened
from slowbook.diagnose.weighing import (
    CLEAR_SHARE,
    account_in_words,
    arithmetic_share,
    as_row,
    judged,
    sentence,
)
from slowbook.explain import wording
from slowbook.explain.results import Shown
from slowbook.measure.arm import Arm
from slowbook.measure.progress import duration
from slowbook.records.findings import Named


def tell_early(job: Arm, examined: Examination) -> None:
    """Store and print the account and the causes, so that they outlast an interrupted run."""
    (state, _), seen = active(), examined.seen
    state.time = stored.phases(seen)
    state.lines = stored.lines(seen, Path(state.bench.locate(job).folder).resolve())
    said = [sentence(cause) for cause in judged(seen, examined.found)] or [_what_is_known(seen)]
    said = [*account_in_words(seen).splitlines(), *(each[0].upper() + each[1:] for each in said)]
    state.run.write("trace.json", stored.trace(seen))
    known = {"time": state.time, "lines": state.lines, "causes": examined.causes}
    state.run.amend_finding(**known, details={"ranks": stored.ranks(seen)}, why="\n".join(said))
    state.tell(said)


def conclude(
    fixing: Fixing, examined: Examination, screened: Screened, tried: list[Tried]
) -> Shown:
    (state, run), seen = active(), examined.seen
    gain = 1 - math.prod(1 - each.gain for each in tried)
    fixed = {fix.kind for each in tried if each.gain for fix in each.chosen.fixes}
    causes = judged(seen, examined.found, confirmed=any(c.kind in fixed for c in examined.found))
    conclusions = [f"Also, {sentence(cause)}" for cause in causes[1:]]
    kind = causes[0].kind if causes else None
    if kind == "compute" and (operators := [each["name"] for each in examined.gained()[:3]]):
        conclusions.append(f"Its top operators are {', '.join(operators)}.")
    conclusions += [each.in_words() for each in tried] + _too_small(screened)
    if kind in ("compute", None):
        conclusions.append(_not_looked_at(seen, screened))
    results = screened.results
    by_hand = {f.kind: results.get(f.change) for f in examined.fixes if f.is_for_author}
    suggestions = [
        _suggestion(cause, fixing.job, by_hand.get(cause.kind), examined.fixes)
        for cause in causes
        if kind != "compute" and not _is_mended(cause, fixed, gain)
    ]
    offers = offered(fixing, screened, examined.fixes)
    state.run.patch_path.unlink(missing_ok=True)
    state.patch = next(filter(None, (each.save_patch() for each in tried)), None)
    state.fixes = [*(row for each in tried for row in each.fixes()), *(row for row, _ in offers)]
    advice = [*(text for each in tried for text in each.advice()), *(text for _, text in offers)]
    _add_caveats(examined)
    see_also = {cause.kind: cause.see_also for cause in all_causes()}
    ratios = {change: each.time_ratio for change, each in results.items()}
    candidates = [
        c | {"screened_time_ratio": ratios.get(str(c["change"]))} for c in examined.candidates
    ]
    return run.conclude(
        headline=sentence(causes[0]) if causes else _what_is_known(seen),
        causes=[as_row(cause) for cause in causes],
        advice="\n".join(advice + _to_the_author(suggestions, said=" ".join(advice))),
        operators=examined,
        details=examined.facts
        | {
            "listing": _listing(examined) | {_title(c): c.evidence for c in causes},
            "conclusions": conclusions,
            "candidates": candidates,
            "confirmation": tried[0].comparison.rows()[0] if tried else None,
            "same_order": tried[-1].check["same_order"] if tried else None,
            "flags": [flag for each in tried for flag in each.flags],
            "suggestions": suggestions,
            "see_also": see_also.get(kind or "", ["operator_rewrites"]),
        },
    )


def _too_small(screened: Screened) -> list[str]:
    confirming = screened.worth_confirming(False) + screened.worth_confirming(True)
    small = [fix for fix in screened.winners if fix not in confirming]
    names, saved = " and ".join(fix.change for fix in small), screened.saved_by(small)
    return [f"{names} saved {saved:.0%} in screening, which is too little to confirm."] * bool(
        small
    )


def _not_looked_at(seen: Observation, screened: Screened) -> str:
    steps = 1 + len(seen.job.warmup) + len(seen.job.steps)
    tried = f"Changes tried: {'; '.join(screened.results) or 'none'}."
    return (
        f"{tried} Not looked at: whether the model's work is all needed, or is repeated from step "
        f"to step; another algorithm or batch size; start-up; and the job after step {steps:,}."
    )


def _is_mended(cause: Found, fixed: set[str], gain: float) -> bool:
    """Loader settings and threads are chosen together, so one fix answers for all three."""
    together = {"input", "restart", "threads"}
    has_its_fix = cause.kind in fixed or (cause.kind in together and bool(together & fixed))
    return has_its_fix and cause.kind != "shapes" and gain > 0.8 * (cause.gain or cause.share)


def _what_is_known(seen: Observation) -> str:
    if seen.waiting >= CLEAR_SHARE:
        return (
            f"no one rank is the straggler, but each waits for another {seen.waiting:.0%} of the "
            "time or more. Look for batches that differ in cost from rank to rank."
        )
    hottest = seen.account.hottest()
    share = seen.account.share_of(lambda place: place.location == hottest)
    return (
        "no cause was established. The model's own arithmetic takes only "
        f"{arithmetic_share(seen):.0%} of the time."
        + (f" Its busiest line is {hottest}, with {share:.0%}." if hottest else "")
    )


def _rough(seconds: float) -> str:
    return duration(seconds) if seconds > 10 else wording.seconds(seconds)


def _title(cause: Found) -> str:
    return f"Evidence for {cause.kind.replace('_', ' ')}"


def _suggestion(cause: Found, job: Arm, measured: Switched | None, fixes: list[Candidate]) -> Named:
    named = "train.py:build" if job.workload.isidentifier() else job.workload
    changed = re.sub(
        r"(-m (?!torch\.|accelerate\.)[\w.]+|\w(?=\.(py|ipynb)\b))", r"\1_new", named, count=1
    )
    options = [word for name, v in job.settings.items() for word in ("--set", f"{name}={v}")]
    options += ["--python", job.python] if job.python != sys.executable else []
    return {
        "kind": cause.kind,
        "where": as_row(cause)["where"],
        "change": cause.remedy,
        "pattern": cause.pattern,
        "risk": risks([fix for fix in fixes if fix.kind == cause.kind]),
        "best_time_ratio": max(1 - (cause.gain or cause.share), 0.01),
        "measured": measured and {"change": measured.change, "time_ratio": measured.time_ratio},
        "command": redaction.command_line(["slowbook", "compare", named, changed, *options]),
    }


def _to_the_author(suggestions: list[Named], said: str) -> list[str]:
    advice = []
    for each in suggestions:
        text, ratio = (
            f"At {each['where'] or 'that place'}, {each['change']}.",
            each["best_time_ratio"],
        )
        if each["measured"]:
            change, ratio = each["measured"]["change"], each["measured"]["time_ratio"]
            text += f" {change.capitalize()} made a step {1 / ratio:.1f}× as fast."
        elif ratio < 0.05:  # a share is not known finely enough to bound such a gain
            text += " That could save nearly all of the job's time."
        elif ratio < 1:
            text += f" That could make the job up to {1 / ratio:.1f}× faster."
        text += f" The pattern is: {each['pattern']}." * bool(each["pattern"])
        advice.append(text if each["risk"] in said else f"{text} {each['risk']}")
    how = "Confirm it on a copy, which also checks its first steps, with"
    return advice + [f"{how}: {each['command']}" for each in suggestions[:1]]


def _add_caveats(examined: Examination) -> None:
    run, seen = active()[1], examined.seen
    if seen.recompiles and any(cause.kind == "shapes" for cause in examined.found):
        text = f"The share for shapes includes {seen.recompiles} recompiles, which end in time."
        run.note("recompiles", f"{text} Try torch.compile(dynamic=True).")
    if not seen.job.timeline.trains and seen.job.marked_by != "build":
        text = "No optimizer or backward pass was seen, so the job was measured as inference."
        run.note("inference", f"{text} If it trains later, start it from there.")
    if seen.job.dataset_is_changed and examined.fixes:
        text = "The job changes its dataset between epochs, which persistent workers would not see."
        run.note("dataset_changes", text)


def _listing(examined: Examination) -> dict[str, str]:
    seen, facts = examined.seen, examined.facts
    batches = wording.count(seen.job.batches_a_step, "batch", "batches")
    steps, epoch = wording.count(len(seen.job.steps), "step"), seen.job.epoch_steps
    has_batches = f", with {batches}" if seen.job.loader else ""
    listing = {"A step": f"{wording.seconds(seen.whole)}{has_batches}. {steps} were timed."}
    if epoch and not seen.restarts_every_step:
        listing["An epoch"] = (
            f"About {_rough(epoch * seen.whole)}, for {wording.count(epoch, 'step')}."
        )
    listing["Start-up"] = (
        f"{wording.seconds(facts['startup_seconds'])} from the job's start to its first step."
    )
    unseen = [phase for phase in APART if phase not in seen.account.periods]
    if unseen and seen.job.marked_by != "build" and seen.job.timeline.trains:
        listing["Not seen"] = (
            f"No {' or '.join(unseen)} in those steps. A larger budget looks further into the job."
        )
    if seen.job.left_out:
        listing["Not examined"] = (
            f"The job stops too soon for these experiments: {', '.join(seen.job.left_out)}. "
            "Give it more epochs or steps."
        )
    if seen.ranks[1:]:
        listing["Ranks"] = _ranks_in_words(examined)
    for cause in all_causes():
        listing |= cause.remarks(seen, seen.job.evidence.get(cause.kind))
    return listing


def _ranks_in_words(examined: Examination) -> str:
    seen = examined.seen
    waits = ", ".join(f"rank {each.job.rank} {each.waiting:.0%}" for each in seen.ranks)
    text = f"Time spent waiting for the others: {waits}. The lines and causes are those of rank "
    text += f"{seen.job.rank}, which waits least."
    if seen.waiting >= CLEAR_SHARE:
        text += " Even it waits, so the ranks take turns at being late, as with uneven batches."
    return text
