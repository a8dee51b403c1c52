"""Work out a run's finding (its outcome, headline, fixes and caveats) from its results."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from slowbook.explain import caveats, wording
from slowbook.explain.passes import CheckResult
from slowbook.explain.results import Result, is_clear_gain
from slowbook.measure.arm import Arm
from slowbook.measure.statistics import Estimate
from slowbook.measure.trials import Experiment
from slowbook.records.findings import Caveat, Check, ComparisonRow, Finding, Fix, Named, Resources

Advice = str | tuple[str, str]  # words, or words and code

# The codes of the most important caveats, in order. A notebook's own caveats come after these.
_FIRST_CAVEATS = ["unsent", "quick", "edited_workload", "same_code", "unreached"]
_FIRST_CAVEATS += ["different_work", "different_devices", "measured_twice", "totals_disagree"]
_FIRST_CAVEATS += ["compiles_kernels", "no_interval", "inconclusive"]
_FIRST_CAVEATS += ["over_budget", "busy_machine", "throttled"]


class Section(NamedTuple):
    """The extra fields, files and figure that an add-on's result adds to a run's saved results."""

    fields: Mapping[str, Any] = {}  # these replace the finding's fields of the same name
    files: Mapping[str, Named] = {}  # stored as JSON beside finding.json
    figure: Any = None  # shown at the top of the report
    figure_alt: str = ""


NO_SECTION = Section()


def with_role(comparisons: Iterable[ComparisonRow], role: str) -> list[ComparisonRow]:
    """Return the comparisons that have the given role, such as "fix", slowest first.

    For the role "reported", keep only those in the same unit as the first one.
    """
    rows = [row for row in comparisons if row["role"] == role]
    if role == "reported":
        rows = [row for row in rows if row["unit"] == rows[0]["unit"]]
    return sorted(rows, key=lambda row: -row["time_ratio"])


def outcome(comparisons: Sequence[ComparisonRow], threshold: float) -> str:
    """Return whether the slowdown in the original GitHub issue was reproduced.

    The result is "reproduced", "not reproduced", "inconclusive" or "not run". Only the main
    comparison counts. One slow variant among several is enough.
    """
    outcomes = {
        Estimate(row["time_ratio"], row["low"], row["high"]).outcome(threshold)
        for row in with_role(comparisons, "reported")
    }
    ranked = ("reproduced", "inconclusive", "not reproduced")
    return next((word for word in ranked if word in outcomes), "not run")


def headline(
    finding: Finding, fell_back: bool, why_not_run: str = "", custom: str | None = None
) -> str:
    """Return a report's opening line: the outcome, the device and the main comparison's result.

    `custom`, if given, takes the place of the comparison's result.
    """
    where = wording.device(finding["device"], fell_back)
    result = finding["outcome"] and wording.outcome(finding["outcome"], finding["reported"])
    comparisons = finding["comparisons"]
    opening = f"{result.capitalize()} on {where}" if result else f"On {where}"
    leading = with_role(comparisons, "reported" if result else "user")
    if custom:
        text = f"{opening}: {custom}"
    elif leading:
        sentence = wording.sentence(leading[0], joint=", at " if result else ": ")
        text = f"{opening}: {sentence[0].lower()}{sentence[1:]}"
    else:
        text = f"{opening}: {why_not_run or 'nothing was compared'}."
    return f"Quick smoke run. {text}" if finding["quick"] else text


def fixes(results: Sequence[Result], least_gain: float = 0.0) -> list[Fix]:
    """Return the optimizations that were confirmed to be faster, best first.

    A fix is confirmed if its whole confidence interval is on the faster side, its gain is at least
    `least_gain`, and no check found that it changes the batches or outputs.
    """
    entries = [
        Fix(
            change=row["candidate"],
            baseline=row["baseline"],
            about=row["about"],
            predicted_time_ratio=None,
            time_ratio=row["time_ratio"],
            low=row["low"],
            high=row["high"],
            same_samples=check["same_samples"] if check else None,
            same_outputs=check["same_outputs"] if check else None,
        )
        for row, check in _checked_fixes(results)
        if is_clear_gain(row, 1 - least_gain) and not _changes_the_work(check)
    ]
    return sorted(entries, key=lambda fix: fix["time_ratio"])


def ruled_out(comparisons: Sequence[ComparisonRow]) -> str:
    """Return a sentence that gives the upper bound on the main comparison's slowdown."""
    row = with_role(comparisons, "reported")[0]
    change = row.get("subject") or f"“{row['candidate']}”"
    about = f"for {row['about']}, " if row.get("about") else ""
    most = wording.ratio(row["high"] or row["time_ratio"], row)
    return f"A larger cost is ruled out here: {about}{change} takes at most {most}× the time."


def advice(by_fix: Mapping[str, Advice], confirmed: Sequence[Fix]) -> tuple[str, str]:
    """Return the text and code of the advice for the fastest confirmed fix that has any."""
    if advised := [by_fix[fix["change"]] for fix in confirmed if fix["change"] in by_fix]:
        return words_and_code(advised[0])
    return "No fix was confirmed in this run, so none is advised.", ""


def words_and_code(given: Advice) -> tuple[str, str]:
    """Split advice into its text and its code, which may be empty."""
    words, code = (given, "") if isinstance(given, str) else given
    return words, textwrap.dedent(code).strip()


def most_important_first(caveats: Sequence[Caveat]) -> list[Caveat]:
    """Sort caveats so that those which most affect trust in a result come first."""
    ranks = {code: rank for rank, code in enumerate(_FIRST_CAVEATS)}
    return sorted(caveats, key=lambda caveat: ranks.get(caveat["code"], len(ranks)))


def gathered_caveats(results: Mapping[str, Result], named: bool) -> list[Caveat]:
    """Collect the caveats of all the results, without duplicates.

    If `named`, each caveat's text says which experiments it applies to.
    """
    names: dict[tuple[str, str], list[str]] = {}
    for name, result in results.items():
        for caveat in result.caveats():
            names.setdefault((caveat["code"], caveat["text"]), []).append(name)
    collected: list[Caveat] = [
        {"code": code, "text": f"{text} This is about {_experiments(where)}." if named else text}
        for (code, text), where in names.items()
    ]
    for row, check in _checked_fixes(list(results.values())):
        if _changes_the_work(check):
            text = f"“{row['candidate']}” changed the batches or outputs, so it is not a fix."
            collected.append({"code": "different_work", "text": text})
    return collected


def _experiments(names: list[str]) -> str:
    """Return a phrase that names these experiments."""
    kind = "experiments" if names[1:] else "experiment"
    return f"the {kind} {wording.listed([f'“{name}”' for name in names])}"


def resources(experiments: Iterable[Experiment]) -> list[Resources]:
    """Return each compared variant's threads, memory, page faults and GPU clocks."""
    return [_resources_of(e, arm) for e in experiments if e.kind == "compare" for arm in e.arms]


def _resources_of(experiment: Experiment, arm: Arm) -> Resources:
    """Return one variant's threads, memory, page faults and GPU clocks."""
    calibration = next(trial for trial in experiment.trials if trial.arm == arm.label)
    trials = experiment.counted(arm)
    windows = [window for trial in trials for window in trial.windows]
    clocks = [window.sensors.sm_mhz for window in windows if window.sensors.sm_mhz]
    steps = sum(trial.steps for trial in trials)
    return {
        "experiment": experiment.name,
        "arm": arm.label,
        "torch": calibration.facts.build.torch,
        "threads": calibration.facts.build.threads,
        "step_seconds": sum(trial.seconds for trial in trials) / steps,
        "page_faults_per_step": sum(window.page_faults for window in windows) / steps,
        "peak_bytes": max(trial.usage.peak_bytes for trial in trials),
        "gpu_peak_bytes": max(trial.usage.gpu_peak_bytes for trial in trials) or None,
        "gpu_busy_seconds": calibration.found.gpu_busy_seconds,
        "lowest_sm_mhz": min(clocks, default=None),
        "power_capped": any(window.sensors.power_capped for window in windows),
        "throttled": caveats.throttle_reasons(trials) if clocks else None,
    }


def _checked_fixes(results: Sequence[Result]) -> list[tuple[ComparisonRow, Check | None]]:
    """Return each fix's comparison, with the result of its `same_work` check if it had one."""
    checks = {
        (check["baseline"], check["candidate"]): check
        for result in results
        if isinstance(result, CheckResult)
        for check in result.checks()
    }
    rows = with_role((row for result in results for row in result.rows()), "fix")
    return [(row, checks.get((row["baseline"], row["candidate"]))) for row in rows]


def _changes_the_work(check: Check | None) -> bool:
    """Say whether a `same_work` check found that two variants' samples or outputs differ."""
    return check is not None and False in (check["same_samples"], check["same_outputs"])
