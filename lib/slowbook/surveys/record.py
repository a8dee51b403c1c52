"""The survey file: its fields, and how it is read. docs/survey.md describes it.

These files come from strangers, so every field has a type and a limit.
"""

from pathlib import Path
from typing import Annotated, Literal, Self

import pydantic
from pydantic import AwareDatetime, Field

from slowbook.errors import BadInput
from slowbook.measure.statistics import Estimate
from slowbook.records.findings import Ratio

NOTEBOOKS = (
    "queue_starvation",
    "missing_prefetch",
    "variable_size_convolution",
    "version_slowdown",
)
RELATED_CASE = "related case"
LARGEST_FILE_BYTES = 100_000
LONGEST_NAME, LONGEST_TEXT, LONGEST_ERROR = 120, 500, 8000
MOST_ITEMS = 12  # in any list
_HERE = Path(__file__).parent
# Inside the package in a wheel, and under reports/ in a checkout.
PUBLISHED = (_HERE if (_HERE / "machines").is_dir() else _HERE.parents[2] / "reports") / "machines"

# Control characters could rewrite a terminal's screen, or reverse the text around them.
Name = Annotated[str, Field(max_length=LONGEST_NAME, pattern=r"^\P{C}*$")]
Text = Annotated[str, Field(max_length=LONGEST_TEXT, pattern=r"^\P{C}*$")]
Traceback = Annotated[str, Field(max_length=LONGEST_ERROR, pattern=r"^[\P{C}\n]*$")]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{6,64}$")]
Positive = Annotated[float, Field(ge=1e-6, le=1e6)]


class SurveyModel(pydantic.BaseModel):
    """The base class of a survey's parts.

    Unknown fields are ignored, so later releases may add some.
    """

    model_config = pydantic.ConfigDict(strict=True, frozen=True)


class TimeRatio(SurveyModel):
    """One comparison: the candidate's time over the baseline's, with its 95% interval."""

    role: Literal["reported", "analogue", "why"]
    baseline: Name
    candidate: Name
    time_ratio: Positive
    low: Positive | None
    high: Positive | None
    threshold: Positive
    pairs: Annotated[int, Field(ge=1, le=10**6)]

    @pydantic.model_validator(mode="after")
    def check_interval(self) -> Self:
        """Raise ValueError if the confidence interval does not contain the time ratio."""
        if self.low is None and self.high is None:
            return self
        if self.low is None or self.high is None or not self.low <= self.time_ratio <= self.high:
            raise ValueError("the ratio must lie between low and high")
        return self

    @property
    def ratio(self) -> Ratio:
        """The time ratio with its confidence interval."""
        return Ratio(time_ratio=self.time_ratio, low=self.low, high=self.high)

    @property
    def verdict(self) -> str:
        """Whether the slowdown was "reproduced", "not reproduced" or "inconclusive".

        The confidence interval is compared with the threshold. A related case is not the original
        issue's comparison, so its verdict is always "related case".
        """
        if self.role == "analogue":
            return RELATED_CASE
        return Estimate(self.time_ratio, self.low, self.high).outcome(self.threshold)


class Mechanism(SurveyModel):
    claim: Text
    outcome: Literal["reproduced", "not reproduced", "inconclusive"]
    seen: Text


class NotebookResult(SurveyModel):
    status: Literal["finished", "failed", "interrupted"]
    error: Traceback | None
    workload_digest: Digest | None
    comparisons: Annotated[list[TimeRatio], Field(max_length=MOST_ITEMS)]
    mechanism: Mechanism | None
    sizes: Text
    caveats: Annotated[list[Text], Field(max_length=MOST_ITEMS)]

    @property
    def main(self) -> TimeRatio | None:
        """The comparison from the original GitHub issue, or else the notebook's related case."""
        by_role = {row.role: row for row in self.comparisons}
        return by_role.get("reported") or by_role.get("analogue")


class DoctorCheck(SurveyModel):
    check: Name
    result: Literal["passed", "FAILED", "undecided"]
    text: Text


class DoctorResult(SurveyModel):
    error: Traceback | None
    checks: Annotated[list[DoctorCheck], Field(max_length=MOST_ITEMS)]

    @property
    def problems(self) -> list[str]:
        """A phrase for each machine check of `slowbook doctor` that failed or was undecided."""
        if not self.checks:
            return ["it did not finish"]
        troubled = (check for check in self.checks if check.result != "passed")
        return [f"“{check.check}” {check.result.lower()}" for check in troubled]


class Machine(SurveyModel):
    id: Digest  # tells two hosts apart, and says nothing else about them
    device_type: Literal["cpu", "cuda"]
    device: Name
    cores: Positive
    torch: Name


class Survey(SurveyModel):
    slowbook_survey: Literal[1]  # the format
    started: AwareDatetime
    seconds: Annotated[float, Field(ge=0, le=1e6)]
    quick: bool
    machine: Machine
    environment: Annotated[dict[Name, Name], Field(max_length=40)]  # hardware and versions
    doctor: DoctorResult
    notebooks: Annotated[dict[Name, NotebookResult], Field(max_length=MOST_ITEMS)]

    def as_json(self) -> str:
        """Return the text of the survey's file."""
        return self.model_dump_json(indent=1) + "\n"


def read(path: Path) -> Survey:
    """Read a survey file. If it is not a valid one, raise BadInput with its first fault."""
    try:
        if not path.is_file():
            raise ValueError("there is no such file")
        if path.stat().st_size > LARGEST_FILE_BYTES:
            raise ValueError(f"it is larger than {LARGEST_FILE_BYTES:,} bytes")
        return Survey.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))[:LONGEST_NAME]
        problem = f"{field!a}: {first['msg']}" if field else first["msg"]
    except (OSError, ValueError) as error:
        problem = str(error)
    raise BadInput(
        f"{path} cannot be read as a survey ({problem}). Use the file just as `slowbook survey` "
        "wrote it. If a later release wrote it, upgrade slowbook."
    )


def read_all(paths: list[Path]) -> tuple[list[Survey], list[str]]:
    """Return the valid surveys among these files, and why each of the others was skipped."""
    surveys, problems = [], []
    for path in paths:
        try:
            surveys.append(read(path))
        except BadInput as error:
            problems.append(str(error))
    return surveys, problems


def files_in(folder: Path) -> list[Path]:
    """Return the JSON files in a folder."""
    return sorted(folder.glob("*.json"))
