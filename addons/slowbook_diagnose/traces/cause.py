"""A cause of slowness, whether it was found in a running job or in a trace."""

from typing import NamedTuple

from slowbook.records.findings import CauseRow
from slowbook.records.location import Location

LEAST_LINE_SHARE = 0.03  # a line that takes less only sets up what takes the time
NOTABLE_DIFFERENCE = 0.05  # between a share of the steps and a share of the whole run


class Cause(NamedTuple):
    """One cause of slowness, with its share of the time, its line and its evidence."""

    share: float  # of the job's steady time
    where: Location | None
    what: str  # a sentence's subject, which "takes 40% of the time" can follow
    evidence: str
    sentence: str = ""  # in place of the usual one, which gives the share and the line
    kind: str = ""
    advice: str = ""  # only for a trace, on which no fix can be tried
    rank: int | None = None  # if the cause is specific to one rank
    is_clear: bool = False  # a fault whatever its share, so that the job is not called healthy
    part_of_run: float | None = None  # that `share` is of. By default, all but start-up and end
    phases: tuple[str, ...] = ()  # in which its time lies, where its rule cannot say
    is_traced: bool = False  # in a GPU's trace, whose causes never overlap one another
    line_share: float | None = None  # that `where` itself takes, if that is not all of `share`

    @property
    def share_of_run(self) -> float:
        """The cause's share of the whole run, including start-up and the end."""
        return self.share * (1.0 if self.part_of_run is None else self.part_of_run)

    def in_words(self, with_line: bool = True) -> str:
        """Describe this cause of slowness and its share of the time, for the user.

        With `with_line`, also name its source line.
        """
        text = self.sentence or f"{self.what} takes {self.share:.0%} of the time"
        if not (with_line and self.where):
            text += "."
        elif self.line_share is None:
            text += f", at {self.where}."
        elif self.line_share >= LEAST_LINE_SHARE:
            text += f". Start at {self.where}, which itself takes {self.line_share:.0%}."
        else:
            text += f". It is set up at {self.where}."
        if self.share - self.share_of_run >= NOTABLE_DIFFERENCE:
            text += f" With its start-up and its end, that is {self.share_of_run:.0%} of the run."
        return text

    def as_row(self) -> CauseRow:
        """Convert this cause of slowness to a row for the `causes` list in finding.json."""
        where = str(self.where) if self.where else None
        row = CauseRow(kind=self.kind, share=self.share_of_run, where=where, evidence=self.evidence)
        if self.rank is not None:
            row["rank"] = self.rank
        return row
