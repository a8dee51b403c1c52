"""A regression check's result in Markdown, short enough for a comment on a pull request."""

import html
import re
from collections.abc import Sequence

from slowbook import redaction
from slowbook.explain import wording
from slowbook.records.findings import Finding

# The caveats that bear on the verdict itself. The report has the rest.
CAVEATS = {"same_code", "quick", "no_interval", "inconclusive", "busy_machine", "different_devices"}
CAVEATS |= {"unsent", "unprotected", "batch_sizes"}
STATES = wording.CHECK_STATES | {"undecided": "is undecided"}


def markdown(finding: Finding, gained: str = "") -> str:
    """Return a regression check's summary in Markdown."""
    rows = [row for row in finding["comparisons"] if row["role"] == "user"]
    limit, device = 100 * ((rows[0]["threshold"] or 1) - 1), wording.device(finding["device"])
    state = STATES[finding["details"]["gate"]]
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
        f"### slowbook: the regression check at {limit:g}% slower {state}",
        table(["Candidate", "Against", "A step's time ratio (95% interval)", "Time"], cells),
        gained,
        *(
            f"> {text(caveat['text'])}"
            for caveat in finding["caveats"]
            if caveat["code"] in CAVEATS
        ),
        f"From {wording.count(rows[0]['pairs'], 'pair')} of runs, on {text(device)}.",
        text(finding["details"]["scope"]),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Format a Markdown table."""
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def text(words: str) -> str:
    """Escape a sentence for Markdown, and remove its secrets."""
    escaped = html.escape(" ".join(redaction.redactor()(words).split()), quote=False)
    return re.sub(r"[\\`*_\[\]~|$]", r"\\\g<0>", escaped)


def code(text: str) -> str:
    """Format the user's text as inline code for a Markdown table, without its secrets."""
    text = redaction.redactor()(text).replace("\n", " ")
    fence = "`" * (1 + text.count("`"))
    padding = " " if "`" in text else ""
    return fence + padding + text.replace("|", "\\|") + padding + fence
