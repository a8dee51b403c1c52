"""The documents that a run stores and prints. docs/reference.md says what each field means.

They are plain dicts, since users read them as JSON. A field that is not required is absent from
earlier runs, or from one that did not finish.
"""

from typing import Any, NotRequired, TypedDict

Named = dict[str, Any]  # values whose names a user or a notebook chooses


class Ratio(TypedDict):
    time_ratio: float
    low: float | None
    high: float | None


class ComparisonRow(Ratio):
    id: str
    role: str
    baseline: str
    candidate: str
    method: str
    pairs: int
    unit: str
    baseline_seconds: float
    candidate_seconds: float
    verdict: str
    # A sweep's rows have none of the fields below.
    about: NotRequired[str]
    subject: NotRequired[str]
    threshold: NotRequired[float | None]
    negligible: NotRequired[bool]
    baseline_wait_share: NotRequired[float]
    candidate_wait_share: NotRequired[float]
    same_trials_as: NotRequired[str | None]  # the comparison whose trials it reuses


class Check(TypedDict):
    baseline: str
    candidate: str
    same_samples: bool | None
    same_outputs: bool | None
    same_order: NotRequired[bool | None]
    # The fields below come from a training check.
    changes: NotRequired[str | None]
    why: NotRequired[str]
    run: NotRequired[str]  # "full run", "dry run" or "first steps"
    is_whole: NotRequired[bool]  # whether full runs have shown that the two train the same
    differs_in: NotRequired[str | None]
    step: NotRequired[int | None]  # at which they first differ
    unreached: NotRequired[list[str]]  # the changed lines that did not run


class Fix(Ratio):
    change: str
    baseline: str
    about: str
    predicted_time_ratio: float | None
    same_samples: bool | None
    same_outputs: bool | None
    # A diagnosis adds the fields below.
    changes: NotRequired[str]
    in_patch: NotRequired[bool]
    measured: NotRequired[str]
    risk: NotRequired[str]  # why it is only suggested, though no difference was found
    diff: NotRequired[str]  # only for a fix that is not in the patch
    peak_bytes: NotRequired[int]
    baseline_peak_bytes: NotRequired[int]
    step_time_ratio: NotRequired[float]  # where `time_ratio` is that of the whole run


class CauseRow(TypedDict):
    kind: str
    share: float
    where: str | None
    evidence: NotRequired[str]
    rank: NotRequired[int]  # of a straggler
    ceiling: NotRequired[float | None]  # the lowest time ratio that fixing it could give


class OperatorRow(TypedDict):
    name: str
    added_seconds: float
    within: NotRequired[str]


class Resources(TypedDict):
    experiment: str
    arm: str
    torch: str | None
    threads: int | None
    step_seconds: float
    page_faults_per_step: float
    peak_bytes: int
    gpu_peak_bytes: int | None
    gpu_busy_seconds: float | None
    lowest_sm_mhz: int | None
    power_capped: bool
    throttled: list[str] | None


class Reported(TypedDict):
    time_ratio: float | None
    device: str | None  # a user's own question has no original ratio, device or URL
    url: str | None
    claim: str
    threshold: float
    on_gpu: NotRequired[bool]


class DeviceName(TypedDict):
    type: str
    name: str


class Caveat(TypedDict):
    code: str
    text: str


class AnswerRow(TypedDict):
    question: str
    answer: str


class NotRun(TypedDict):
    what: str
    why: str


class Edit(TypedDict):
    workload: str
    diff: str


class Finding(TypedDict):
    format: int
    notebook: str
    status: str
    error: str | None
    quick: bool
    parameters: Named
    outcome: str | None
    headline: str
    reported: Reported | None
    device: DeviceName
    comparisons: list[ComparisonRow]
    causes: list[CauseRow]
    fixes: list[Fix]
    operators: list[OperatorRow]
    details: Named
    caveats: list[Caveat]
    gpu: NotRequired[dict[str, float] | None]
    time: NotRequired[list[Named]]
    lines: NotRequired[list[Named]]
    tried: NotRequired[list[Named]]
    patch: NotRequired[str | None]
    why: NotRequired[str]
    advice: NotRequired[str]
    advice_code: NotRequired[str]
    answers: NotRequired[list[AnswerRow]]
    edits: NotRequired[list[Edit]]
    workloads_digest: NotRequired[str | None]
    not_run: NotRequired[list[NotRun]]
    resources: NotRequired[list[Resources]]
    guard: NotRequired[str | None]
    figure_alt: NotRequired[str | None]
    run: NotRequired[str]  # these two are printed, and never stored
    report: NotRequired[str | None]


class GridPlace(TypedDict):
    name: str
    key: str  # the same for every attempt at one grid
    points: int
    number: int
    point: Named


class RunHeader(TypedDict):
    """The contents of run.json."""

    name: str
    started: str
    grid: GridPlace | None
    private: dict[str, str]


class Summary(TypedDict):
    """The summary of a run that is embedded in its report, and used to build the index page."""

    notebook: str
    status: str
    quick: bool
    outcome: str | None
    headline: str
    reported: Reported | None
    device: DeviceName
    started: str
    leading: dict[str, ComparisonRow | None]  # by role, and as "main"
    parameters: Named
    grid: GridPlace | None
    fingerprint: str
    fix: NotRequired[Fix | None]
    edited: NotRequired[list[str]]
    workloads_digest: NotRequired[str | None]
    originals: NotRequired[Named]
    mechanism: NotRequired[Named | None]
    check: NotRequired[str | None]  # the state of a regression check
    machine: NotRequired[Named | None]  # its id, its cores and its torch
    main_workload_digest: NotRequired[str | None]
    link: NotRequired[str]
