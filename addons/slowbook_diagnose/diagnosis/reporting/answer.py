"""The opening of a diagnosis: the slowest lines, what was observed at each, and the causes."""

from typing import NamedTuple

from slowbook_diagnose.causes.cause import Found
from slowbook_diagnose.diagnosis.reporting.explorer import SourceTexts
from slowbook_diagnose.pages.rows import SlowLine
from slowbook_diagnose.profile import line_facts, thresholds
from slowbook_diagnose.profile.measurements import Measurements

LINES_SHOWN = 3
LEAST_PART_OF_THE_SLOWEST = 0.25  # for a further line to be shown


class Answer(NamedTuple):
    headline: str
    lines: list[SlowLine]  # the first line's heading also serves as `headline`
    causes: list[str]  # a sentence for each cause that the headline does not give


def answer(measured: Measurements, causes: list[Found], texts: SourceTexts) -> Answer:
    """Return the opening of a diagnosis: its headline, up to three slow lines, and the causes.

    The main cause's source line comes first, followed by the slowest lines.
    """
    breakdown, first = measured.breakdown, causes[0].where if causes else None
    least = LEAST_PART_OF_THE_SLOWEST * breakdown.own_share(breakdown.hottest())
    slowest = [
        line
        for line in line_facts.slowest_lines(measured)
        if not 0 < breakdown.own_share(line) < least  # a worker's line has no share of its own
    ]
    if first and not line_facts.heading(measured, first):  # show where its time is spent
        slowest = [*filter(None, [breakdown.hottest(*causes[0].phases)]), *slowest]
    lines = [
        SlowLine(
            where=str(line),
            heading=line_facts.heading(measured, line),
            line=line.line,
            source="" if line.in_library else texts.source(line),
            facts=line_facts.facts(measured, line),
        )
        for line in list(dict.fromkeys(filter(None, [first, *slowest])))[:LINES_SHOWN]
    ]
    sentences = [cause.in_words(with_line=cause.where != first) for cause in causes]
    if first and not lines[0]["heading"]:  # the line only sets up the slow work
        lines[0]["heading"] = f"{first.short}: {sentences.pop(0)}"
    elif sentences:
        sentences[0] = f"The cause: {sentences[0]}"
    sentences = [text if text.startswith("The cause") else f"Also, {text}" for text in sentences]
    lines = [line for line in lines if line["heading"]]
    if not causes and measured.waiting >= thresholds.CLEAR_SHARE:
        sentences.append(
            f"No one rank is the straggler, but each waits for another {measured.waiting:.0%} of "
            "the time or more."
        )
    elif not causes:
        sentences.append("No known kind of cause was found.")
    return Answer(lines[0]["heading"] if lines else sentences.pop(0), lines, sentences)
