"""A gate's result in Markdown, short enough for a comment on a pull request."""

from collections.abc import Sequence

from slowbook.explain import wording
from slowbook.records.findings import Finding

# Those that bear on the verdict itself. The report has the rest.
CAVEATS = ("same_code", "quick", "no_interval", "inconclusive", "busy_machine", "different_devices")
STATES = {"passed": "passed", "tripped": "tripped", "undecided": "is undecided"}


def markdown(finding: Finding, gained: str = "") -> str:
    rows = [row for row in finding["comparisons"] if row["role"] == "user"]
    limit, device = 100 * ((rows[0]["threshold"] or 1) - 1), wording.device(finding["device"])
    cells = [
        [
            code(row["candidate"]),
            code(row["baseline"]),
            wording.ratio_with_interval(row),
            f"{wording.seconds(row['baseline_seconds'])} to "
            f"{wording.seconds(row['candidate_seconds'])} a {row['unit']}",
        ]
        for row in rows
    ]
    parts = [
        f"### slowbook: the gate at {limit:g}% slower {STATES[finding['details']['gate']]}",
        table(["Candidate", "Against", "Time ratio (95% interval)", "Time"], cells),
        gained,
        *(f"> {caveat['text']}" for caveat in finding["caveats"] if caveat["code"] in CAVEATS),
        f"From {wording.count(rows[0]['pairs'], 'pair')} of runs, on {device}.",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code(text: str) -> str:
    """Keep the user's text as text, within a cell."""
    fence = "`" * (1 + text.count("`"))
    padding = " " * ("`" in text)
    return fence + padding + text.replace("|", "\\|") + padding + fence
