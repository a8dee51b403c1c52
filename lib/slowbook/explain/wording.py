"""Put numbers and comparisons into words, for cells, headlines and pages."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

from slowbook.measure.statistics import Estimate
from slowbook.quantities import count as count
from slowbook.quantities import seconds as seconds
from slowbook.quantities import significant as significant
from slowbook.records.codec import from_stored
from slowbook.records.findings import (
    ComparisonRow,
    DeviceName,
    Finding,
    Fix,
    Named,
    Ratio,
    Reported,
)
from slowbook.records.machine import Build, Facts, Hardware

CAVEATS_SHOWN = 3
_AGAINST_A_THRESHOLD = ("reported", "analogue", "why")
ROLE_NAMES = {
    "reported": "The main comparison",
    "analogue": "A related case",
    "why": "A test of the cause",
    "fix": "A fix",
    "user": "A comparison",
}
CHECK_STATES = {"passed": "passed", "tripped": "failed", "undecided": "undecided"}
QUICKLY_TESTED = "in screening"  # the stored `measured` of a fix that had only a quick A/B test
R = TypeVar("R", bound=Ratio)


def listed(items: Sequence[str]) -> str:
    """Join items as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def is_from_an_issue(reported: Reported | None) -> bool:
    """Say whether a claim comes from someone's issue, and is not the notebook's own prediction."""
    return bool(reported and (reported["device"] or reported["url"] or reported["time_ratio"]))


def outcome(word: str, reported: Reported | None) -> str:
    """Return an outcome to display, with "confirmed" for "reproduced" if no issue made the claim.

    A slowdown from someone's issue is "reproduced", but the user's own prediction is "confirmed".
    """
    is_own = reported and not is_from_an_issue(reported)
    return word.replace("reproduced", "confirmed") if is_own else word


def role(name: str, reported: Reported | None) -> str:
    """Return the heading for a comparison's role, such as "A test of the cause" for "why"."""
    if name == "reported" and not is_from_an_issue(reported):
        return "The prediction"
    return ROLE_NAMES.get(name, name)


def ratio(value: float, row: Ratio | None = None) -> str:
    """Format a ratio, with enough digits that a bound which excludes 1 does not print as 1."""
    bounds = list(filter(None, (row["low"], row["high"]))) if row else [value]
    if value >= 10:
        return f"{value:.{1 if value < 100 else 0}f}"
    if value < 0.1:
        return f"{value:#.2g}"
    return f"{value:.{3 if any(abs(bound - 1) < 0.005 for bound in bounds) else 2}f}"


def interval(row: Ratio) -> str:
    """Format a time ratio's confidence interval, as in "1.27 to 1.35"."""
    if row["low"] is None or row["high"] is None:
        return "no interval"
    return f"{ratio(row['low'], row)} to {ratio(row['high'], row)}"


def ratio_with_interval(row: Ratio) -> str:
    """Format a time ratio with its confidence interval, as in "1.31× (1.27 to 1.35)"."""
    return f"{ratio(row['time_ratio'], row)}× ({interval(row)})"


def device(described: DeviceName, fell_back: bool = False) -> str:
    """Return a device's name, with a note if it is a CPU."""
    kind = " (CPU; no GPU was found)" if fell_back else " (CPU)"
    return described["name"] + (kind if described["type"] == "cpu" else "")


def device_name(hardware: Hardware) -> DeviceName:
    """Return a device's type and name, in the form that finding.json stores."""
    return {"type": hardware.type, "name": hardware.name}


def oriented(row: R) -> R:
    """Return a comparison for display, with a fix's time ratio inverted into a speed-up.

    Every ratio shown is then the time with the problem, over the time without it.
    """
    # An entry of a finding's `fixes` has no role.
    return _inverted(row) if row.get("role", "fix") == "fix" else row


def _inverted(row: R) -> R:
    """Return a copy of a comparison with the reciprocals of its time ratio and interval."""
    low, high = (end and 1 / end for end in (row["high"], row["low"]))
    return cast(R, {**row, "time_ratio": 1 / row["time_ratio"], "low": low, "high": high})


def speed_up(row: Ratio) -> str:
    """Format a time ratio as `1.60× faster (1.50 to 1.70)` or `1.20× slower (1.10 to 1.30)`."""
    gain = _inverted(row)
    shown, how = (gain, "faster") if gain["time_ratio"] >= 1 else (row, "slower")
    return f"{ratio(shown['time_ratio'], shown)}× {how} ({interval(shown)})"


def measured(row: ComparisonRow) -> str:
    """Format a comparison as `1.31× the time (1.27 to 1.35)`, or as a speed-up for a fix."""
    if row["role"] == "fix":
        return speed_up(row)
    per = "" if row["unit"] == "step" else f" per {row['unit']}"
    return f"{ratio(row['time_ratio'], row)}× the time{per} ({interval(row)})"


def verdict(row: ComparisonRow, reported: Reported | None = None) -> str:
    """Return a comparison's verdict for a table, such as "slower" or "above 1.1×"."""
    if (threshold := row.get("threshold")) and row["role"] != "fix":
        word = _outcome(row, threshold)
        if row["role"] == "reported" or word == "inconclusive":
            return outcome(word, reported)
        return f"{'above' if word == 'reproduced' else 'below'} {threshold:g}×"
    if row["role"] == "reported" and row.get("same_trials_as"):
        return "not judged in this unit"
    return f"negligibly {row['verdict']}" if row.get("negligible") else row["verdict"]


def _outcome(row: Ratio, threshold: float) -> str:
    """Return "reproduced" if a time ratio's confidence interval lies above `threshold`.

    Return "not reproduced" if it lies below, and otherwise "inconclusive".
    """
    return Estimate(row["time_ratio"], row["low"], row["high"]).outcome(threshold)


def sentence(row: ComparisonRow, joint: str = ": ") -> str:
    """Return a sentence with a comparison's variants, verdict, time ratio and interval."""
    subject = row.get("subject") or f"“{row['candidate']}”, against “{row['baseline']}”,"
    about = f"for {row['about']}, " if row.get("about") else ""
    text = f"{about}{subject} {_verdict_phrase(row)}{joint}{measured(row)}."
    if row["role"] == "fix" and _verdict_phrase(row) == "was faster":
        text = f"{about}{subject} was {measured(row)}."
    return text[0].upper() + text[1:]


def related(row: ComparisonRow, reported: Reported) -> str:
    """Return sentences on whether a slowdown appears in a case related to the original issue's.

    The slowdown counts as appearing only if its ratio is above the threshold set for that issue.
    """
    opening = {
        "reproduced": "The effect appears in a related case.",
        "not reproduced": "A related case stayed under the threshold.",
        "inconclusive": "A related case was not decided.",
    }
    return f"{opening[_outcome(row, reported['threshold'])]} {sentence(row)}"


def _verdict_phrase(row: ComparisonRow) -> str:
    """Return the part of a sentence that gives a comparison's verdict, such as "was slower"."""
    if row["low"] is None:
        return f"was timed on {count(row['pairs'], 'pair')} of runs, too few to decide"
    if row["role"] == "fix" and row["verdict"] != "faster":
        undecided = row["verdict"] == "inconclusive"
        return "may or may not help" if undecided else "did not help"
    if row["role"] in _AGAINST_A_THRESHOLD and (threshold := row.get("threshold")):
        return _against_threshold(row, threshold)
    if row["verdict"] == "inconclusive":
        return "may be a little slower or a little faster"
    return f"was {'negligibly ' if row.get('negligible') else ''}{row['verdict']}"


def _against_threshold(row: ComparisonRow, threshold: float) -> str:
    """Return a phrase, such as "was slower", for how a time ratio compares with `threshold`."""
    outcome, bar = _outcome(row, threshold), f"the {threshold:g}× that we set"
    if outcome == "reproduced":
        return "was slower"
    if (row["low"] or 0) > 1:
        return (
            f"was slower, but {'perhaps ' if outcome == 'inconclusive' else ''}by less than {bar}"
        )
    if outcome == "inconclusive":
        return f"may cost nothing, or more than {bar}"
    return "was faster" if (row["high"] or 1) < 1 else f"had no clear cost, and stayed under {bar}"


def fix(row: Fix) -> str:
    """Return a sentence that says how much faster a fix was, and how that was checked."""
    if row.get("risk"):
        return f"“{row['change']}” was {speed_up(row)} over the first steps. It is only suggested."
    if row.get("measured") == QUICKLY_TESTED and (row["high"] or 1) >= 1:
        return f"“{row['change']}” is a part of that. Its own gain was not measured precisely."
    if row.get("measured") == QUICKLY_TESTED:
        changes = f"changes {row.get('changes')}"
        return f"“{row['change']}” was {speed_up(row)} in a quick test, and {changes}."
    checked = [name for name in ("samples", "outputs") if row.get(f"same_{name}")]
    same = f", with the same {' and '.join(checked)}" if checked else ""
    if "step_time_ratio" in row:
        same = " over the whole run" + same + (" as far as was run" if checked else "")
    else:
        same += " over the first steps" if checked or row.get("measured") else ""
    predicted = row["predicted_time_ratio"]
    expected = f" We predicted {ratio(1 / predicted)}×." if predicted else ""
    about = f" made {row['about']}" if row.get("about") else " was"
    return f"“{row['change']}”{about} {speed_up(row)}{same}.{expected}"


def mechanism(verdict: Named) -> str:
    """Return sentences that give a slowdown's suspected cause, and whether the run confirmed it."""
    phrase = {"reproduced": "That holds here", "not reproduced": "That does not hold here"}
    answer = phrase.get(verdict["outcome"], "This run did not decide that")
    return f"The suspected mechanism is that {verdict['claim']}. {answer}. {verdict['seen']}"


def headline_first(finding: Finding) -> list[str]:
    """Return the lines that summarize a run's results, with the headline moved to the top."""
    headline = finding["headline"]
    return [headline, *(line for line in summary(finding) if line != headline)]


def slow_lines(lines: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return paragraphs that show each slow line of code, with the notes measured about it.

    Every line but the first gets a heading. The first line's heading is left out because the caller
    prints it as the run's headline.
    """
    paragraphs = []
    for number, line in enumerate(lines):
        paragraphs += [line["heading"]] if number else []
        rows = [f"{line['line']:>6}  {line['source']}"] if line["source"] else []
        rows += [f"        {fact}" for fact in line["facts"]]
        paragraphs += ["\n".join(rows)] if rows else []
    return paragraphs


def summary(finding: Finding) -> list[str]:
    """Return lines that summarize a run's results, fixes and caveats, for a terminal or a cell."""
    listing, patch = finding["details"].get("listing", {}), finding.get("patch")
    if "slow_lines" in finding["details"]:  # a diagnosis leaves its method to the report
        listing = {name: text for name, text in listing.items() if name == "Not checked"}
    method = [f"{name}: {text}" for name, text in listing.items()]
    before, after = ([], method) if "slow_lines" in finding["details"] else (method, [])
    compared = [row for row in finding["comparisons"] if row["role"] == "user"]
    compared = [] if "listing" in finding["details"] or finding["reported"] else compared
    cases = [row for row in finding["comparisons"] if row["role"] == "analogue"]
    code, reported = finding.get("advice_code"), finding["reported"]
    caveats = [f"Caveat: {caveat['text']}" for caveat in finding["caveats"]]
    if folded := caveats[CAVEATS_SHOWN:]:
        caveats[CAVEATS_SHOWN:] = [f"The report has {count(len(folded), 'more caveat')}."]
    return [
        *before,
        finding["headline"],
        *slow_lines(finding["details"].get("slow_lines", [])),
        *(sentence(row) for row in compared if len(compared) > 1),
        *(
            [related(max(cases, key=lambda r: r["time_ratio"]), reported)]
            if cases and reported
            else []
        ),
        *(mechanism(entry) for entry in [finding["details"].get("mechanism")] if entry),
        *(f"Why: {finding['why']}".splitlines() if finding.get("why") else []),
        *(finding["details"].get("conclusions", [f"Fix: {fix(f)}" for f in finding["fixes"]])),
        *([textwrap.indent(patch.rstrip("\n"), "    ")] if patch else []),
        *(
            line
            for fix in finding["details"].get("suggested_fixes", ())
            for line in _suggestion_lines(fix)
        ),
        *([finding["advice"]] if finding.get("advice") else []),
        *([textwrap.indent(code, "    ")] if code else []),
        *after,
        *caveats,
    ]


def _suggestion_lines(suggestion: Named) -> list[str]:
    """Return a suggested fix's text and diff, as lines to print."""
    diff = suggestion["diff"]
    return [suggestion["text"], *([textwrap.indent(diff.rstrip("\n"), "    ")] if diff else [])]


def facts(environment: Named) -> dict[str, str]:
    """Return a run's hardware and software details as display text, keyed by a readable label.

    Details that the run did not record are left out.
    """
    machine = from_stored(Facts, environment)
    card, build = (
        from_stored(Hardware, environment["device"]),
        from_stored(Build, environment["build"]),
    )
    # Variants in several interpreters have several builds, and each is named.
    builds = environment.get("builds") or [environment["build"]]

    def used(name: str) -> str:
        """Join the distinct values of one build field, such as "cuda", across the variants."""
        return ", ".join(dict.fromkeys(str(build[name]) for build in builds if build.get(name)))

    known = {
        "Device": device(environment["device"]),
        "GPU memory": _gibibytes(card.memory_bytes),
        "Compute capability": ".".join(map(str, card.capability or ())),
        "Driver": card.driver,
        "Power limit": card.power_limit_watts and f"{card.power_limit_watts:g} W",
        "One process at a time": card.exclusive,
        "Other processes on the GPU": card.other_processes,
        "Processor": f"{machine.processor}, {machine.system}",
        "Usable cores": f"{machine.usable_cores:g}",
        "Load at the start": f"{machine.load:.1f}",
        "Free shared memory": _gibibytes(machine.shared_memory_bytes),
        "Python": used("python"),
        "torch": used("torch"),
        "CUDA": used("cuda"),
        "cuDNN": used("cudnn"),
        "oneDNN": used("onednn"),
        "BLAS": used("blas"),
        "SIMD level": used("simd"),
        "Default threads": build.threads,
        "TF32 in convolutions": build.cuda and build.tf32_convolution,
        "TF32 in matrix products": build.cuda and build.tf32_matmul,
        **machine.variables,
        "slowbook": environment["slowbook"],
        "Machine id": environment.get("machine_id"),
    }
    return {name: str(yes_or_no(v)) for name, v in known.items() if v not in (None, "")}


def yes_or_no(value: object) -> object:
    """Convert a bool to "yes" or "no", and leave other values as they are."""
    return ("yes" if value else "no") if isinstance(value, bool) else value


def _gibibytes(count: int | None) -> str | None:
    """Format a number of bytes in GiB."""
    return None if count is None else f"{count / 2**30:.2f} GiB"
