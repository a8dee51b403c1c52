"""Describe how much of a job a regression check timed, and refuse to pass what it did not."""

import re
from collections.abc import Sequence

from slowbook import redaction
from slowbook.book.state import State
from slowbook.errors import Unmeasured
from slowbook.explain import wording
from slowbook.explain.comparison import Comparison
from slowbook.explain.finding import with_role
from slowbook.measure.arm import Arm
from slowbook.measure.trials import Experiment, Trial
from slowbook.records.findings import Finding
from slowbook.store import write_atomically
from slowbook_diagnose.comparing import code, regression_check
from slowbook_diagnose.git import copies
from slowbook_diagnose.git.arms import checkout_of

_DEPENDENCIES = re.compile(
    r"(^|/)(requirements[^/]*\.txt|environment\.ya?ml|pyproject\.toml|\w+\.lock)$"
)


def steps_reached(experiment: Experiment) -> int:
    """Return how many of the job's steps every trial ran, warm-up included."""
    trials = [trial for arm in experiment.arms for trial in experiment.counted(arm)]
    reached = min(trial.warmup_steps + trial.steps + 1 for trial in trials)
    return min(reached, experiment.most_steps or reached)


def in_words(experiment: Experiment, also_timed: str = "", has_ended: bool = False) -> str:
    """Describe which parts of the job a regression check timed, and which it left out.

    `also_timed` names a run that also timed validation, checkpoints and the work between epochs.
    """
    trials = [trial for arm in experiment.arms for trial in experiment.counted(arm)]
    text = f"It timed {wording.count(min(trial.steps for trial in trials), 'step')} in each run"
    later = f"the time of any step after step {steps_reached(experiment):,}"
    left_out = ["start-up", "validation", "checkpoints", later]
    if also_timed:
        text += f". It timed validation, checkpoints and the work between epochs in {also_timed}"
        left_out = [later] if has_ended else ["start-up", "the job's end", later]
    if not all(trial.is_sized for trial in trials):
        left_out.append("any change in the size of a batch, which could not be measured")
    return _with_left_out(text, left_out, experiment)


def of_whole_command(experiment: Experiment, pairs: int) -> str:
    """Return the sentence that says a regression check timed the whole command, in full runs."""
    text = f"It timed the whole command, in {wording.count(pairs, 'pair')} of full runs"
    return _with_left_out(text, [], experiment)


def _with_left_out(text: str, left_out: list[str], experiment: Experiment) -> str:
    """Append to `text` what a regression check did not time, including changed dependencies."""
    first, *others = map(checkout_of, experiment.arms)
    changed = [n for c in others if first and c for n in copies.changed_files(first, c)]
    if listed := sorted(set(filter(_DEPENDENCIES.search, changed))):
        left_out.append(f"any dependency changed in {', '.join(listed)}, as nothing is installed")
    return f"{text}. Left out: {'; '.join(left_out)}." if left_out else f"{text}."


def require_all_measured(experiment: Experiment, checked: Sequence[Trial] = ()) -> None:
    """Raise Unmeasured if part of a candidate's change was never timed.

    That happens if the candidate tried to send data that the baseline did not and was blocked, or
    if both imported the same copy of a file in which they differ.
    """

    def addresses(arm: Arm) -> dict[tuple[str, str], str]:
        """Return a variant's blocked attempts to send data, keyed by their kind and address."""
        trials = (trial for trial in (*experiment.trials, *checked) if trial.arm == arm.label)
        return {
            (attempt.what, attempt.address): str(attempt) for t in trials for attempt in t.unsent
        }

    baseline, *candidates = experiment.arms
    for arm in candidates:
        for new in addresses(arm).keys() - addresses(baseline).keys():
            raise Unmeasured(
                f"The regression check cannot pass “{arm.label}”. {addresses(arm)[new]}, which "
                f"“{baseline.label}” did not. That was refused, so its time was not measured. Add "
                "--allow-network, if every trial may send it."
            )
    for text in code.wrongly_shared(experiment):
        raise Unmeasured(f"The regression check cannot pass. {text}")


def add_summary(finding: Finding, state: State, markdown: str) -> None:
    """Add to a regression check's finding what it covered, and save its summary in Markdown."""
    details = finding["details"]
    if details.get("gate") not in regression_check.STATES or not with_role(
        finding["comparisons"], "user"
    ):
        return
    gated = [
        result
        for result in state.results.values()
        if isinstance(result, Comparison) and result.gate
    ]
    details.setdefault("scope", in_words(gated[-1].experiment) if gated else "")
    finding["advice"] = f"{finding['advice']} {details['scope']}".strip()
    details["markdown"] = redaction.redactor()(regression_check.markdown(finding, markdown))
    write_atomically(state.run.folder / "summary.md", details["markdown"])
