"""Submit each run to Slurm as one job, through submitit, and wait for the jobs to end."""

import importlib.util
import math
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from slowbook import redaction
from slowbook.book import execute, preflight
from slowbook.book.planned_runs import PlannedRun
from slowbook.errors import BadInput, SlowbookError
from slowbook.measure import device_lock
from slowbook.records.findings import Finding
from slowbook.store import Run

POLL_SECONDS = (1.0, 30.0)  # at first, and at most
SILENCE_SECONDS = 300
SET_UP_MINUTES = 15
_BY_SLURM = {"CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "PREEMPTED", "DEADLINE"}
_ENDED = _BY_SLURM | {"COMPLETED", "FAILED", "BOOT_FAIL", "REVOKED", "SPECIAL_EXIT"}
# Reasons for pending that no amount of waiting removes.
_NEVER = re.compile(
    r"Partition(TimeLimit|Config|NodeLimit|Inactive)|Invalid\w+|BadConstraints|\w+PerJob\w*"
    r"|DependencyNeverSatisfied|launch failed.*"
)


@dataclass(frozen=True)
class SlurmResources:
    """What to request for each Slurm job."""

    partition: str | None = None
    gpus: int | None = None
    cpus: int | None = None
    time_limit: int | None = None  # minutes

    def check(self) -> None:
        """Raise BadInput if the request is invalid, or if Slurm cannot be used here."""
        # These values go into a shell script, so they are checked strictly.
        if self.partition and not re.fullmatch(r"\w[\w.,-]*", self.partition):
            raise BadInput(f"{self.partition!r} is not a partition's name. `sinfo` lists them.")
        if (self.gpus or 0) < 0 or min(self.cpus or 1, self.time_limit or 1) < 1:
            raise BadInput("--cpus and --time-limit must be above 0, and --gpus 0 or more.")
        try:
            import submitit  # noqa: F401
        except ImportError:
            raise BadInput("Slurm needs the `slurm` extra. Run `pip install submitit`.") from None
        if not all(map(shutil.which, ("sbatch", "srun", "squeue", "scancel"))):
            raise BadInput("Slurm's commands are not on the PATH. Run this on a login node.")


def run_all(
    jobs: Sequence[PlannedRun], asked: SlurmResources, say: Callable[[str], None]
) -> Iterator[Finding]:
    """Submit each run as a Slurm job, and yield its results (its finding) when the job ends.

    An interrupt cancels the remaining jobs.
    """
    if any(job.values["device"].startswith("cuda") for job in jobs) and _torch_is_cpu_only():
        raise BadInput(
            "The torch here is a CPU-only build, so a job could not use its node's GPU. In a "
            "clone, run `SLOWBOOK_CUDA=12.8 make setup`, with the CUDA version that nvidia-smi "
            "shows on a node; elsewhere, install a CUDA build of torch. No job was submitted."
        )
    waiting: dict[str, tuple[PlannedRun, Run]] = {}
    try:
        for job in jobs:
            run = job.create_run()
            try:
                number = _submit(job, run, asked)
            except BadInput as error:
                if not waiting:
                    shutil.rmtree(run.folder)
                    raise
                run.mark_stopped("failed", str(error))
                yield execute.publish_run(job, run, say)
                continue
            waiting[number] = job, run
            say(f"Slurm job {number}: {job.title}")
        for number, ending in _endings(list(waiting), say):
            job, run = waiting.pop(number)
            _drop_secrets(run)
            finding = run.finding()
            # Slurm signals every process at once, so a run may blame its Jupyter kernel instead.
            own_cause = finding["status"] == "failed" and ending not in _BY_SLURM
            if finding["status"] != "finished" and not own_cause:
                status = "interrupted" if ending == "CANCELLED" else "failed"
                run.mark_stopped(status, _early_end_message(number, ending, run))
            yield execute.publish_run(job, run, say)
    finally:
        if waiting:
            subprocess.run(["scancel", *waiting], capture_output=True)
        for number, (job, run) in waiting.items():
            _drop_secrets(run)
            if run.finding()["status"] == "interrupted":
                run.mark_stopped("interrupted", f"The command stopped, and cancelled job {number}.")
            execute.publish_run(job, run, say)


def _drop_secrets(run: Run) -> None:
    """Delete the file in which submitit stored the job's parameters, secrets included."""
    for path in run.folder.glob("slurm/*_submitted.pkl"):
        path.unlink(missing_ok=True)


def on_node(job: PlannedRun, run: Run) -> None:
    """Execute one notebook run on a compute node. This is the function that the Slurm job calls."""
    _drop_secrets(run)
    redaction.learn(job.values)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # which submitit would ignore
    with device_lock.hold(job.device, job.notebook.name, print):
        execute.execute(job, run, alone=False)


def _torch_is_cpu_only() -> bool:
    """Say whether the installed torch lacks GPU support.

    It reads torch's version file, because a login node has no GPU and importing torch is slow.
    """
    spec = importlib.util.find_spec("torch")
    if not (spec and spec.origin and (path := Path(spec.origin).with_name("version.py")).exists()):
        return False
    build = runpy.run_path(str(path))
    return not (build.get("cuda") or build.get("hip"))


def _default_minutes(job: PlannedRun) -> int:
    """Return a Slurm job's default minutes: twice its longest time budget, plus time to set up."""
    # The node's device is not known here, so the longest of the usual budgets counts.
    usual = max([preflight.DEFAULT_BUDGET_SECONDS, *job.notebook.budgets.values()])
    longest_seconds = job.values["budget"] or preflight.CEILING_FACTOR * usual
    return SET_UP_MINUTES + math.ceil(2 * longest_seconds / 60)


def _submit(job: PlannedRun, run: Run, asked: SlurmResources) -> str:
    """Submit one run to Slurm, and return the job's number."""
    import submitit

    gpus = int(job.values["device"].startswith("cuda")) if asked.gpus is None else asked.gpus
    executor = submitit.SlurmExecutor(run.folder / "slurm", python=shlex.quote(sys.executable))
    executor.update_parameters(
        job_name="slowbook-" + re.sub(r"\W", "_", job.notebook.name),
        partition=asked.partition,
        gpus_per_node=gpus or None,
        cpus_per_task=asked.cpus or 2,
        # From Slurm 22.05 until 23.11, srun does not inherit this option from the job.
        srun_args=[f"--cpus-per-task={asked.cpus or 2}"],
        time=asked.time_limit or _default_minutes(job),
        stderr_to_stdout=True,
        # A run is never made twice in one folder. And submitit's own warning of the time limit
        # would reach the Jupyter kernel too, and end it.
        additional_parameters={"no-requeue": True, "signal": "CONT"},
    )
    try:
        return executor.submit(on_node, job, run).job_id
    except submitit.core.utils.FailedJobError as error:
        raise BadInput(
            f"Slurm refused the job. Check --partition, --gpus, --cpus and --time-limit.\n{error}"
        ) from None


def _endings(numbers: list[str], say: Callable[[str], None]) -> Iterator[tuple[str, str]]:
    """Yield each Slurm job's number and final state as the job ends.

    This polls squeue. Without Slurm's accounting, submitit would wait for a dead job for ever.
    """
    pause, answered = POLL_SECONDS[0], time.monotonic()
    shown: dict[str, tuple[str, str]] = {}
    while numbers:
        time.sleep(pause)
        pause = min(1.05 * pause, POLL_SECONDS[1])
        if (states := _states(numbers)) is None:
            if time.monotonic() - answered > SILENCE_SECONDS:
                raise SlowbookError("Slurm has not answered for five minutes. Check `squeue`.")
            continue
        answered = time.monotonic()
        for number in list(numbers):
            state, reason = states.get(number, ("gone from the queue", ""))
            if state == "PENDING" and _NEVER.fullmatch(reason):
                subprocess.run(["scancel", number], capture_output=True)
                state = f"unable to start ({reason})"
            if state in _ENDED or not state.isupper():
                numbers.remove(number)
                yield number, state
            elif shown.get(number) != (state, reason):
                shown[number] = state, reason
                say(f"Slurm job {number}: {state.lower()} ({reason})".replace(" (None)", ""))


def _states(numbers: Sequence[str]) -> dict[str, tuple[str, str]] | None:
    """Return each job's state and reason from squeue, or None if Slurm does not answer."""
    ask = ["squeue", "--noheader", "--states=all", "--format=%i|%T|%r", "--jobs", ",".join(numbers)]
    try:
        done = subprocess.run(ask, capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        return None
    if done.returncode and "Invalid job id" not in done.stderr:
        return None
    rows = (line.strip().split("|", 2) for line in done.stdout.splitlines() if "|" in line)
    return {number: (state, reason) for number, state, reason in rows}


def _early_end_message(number: str, ending: str, run: Run) -> str:
    """Return the error message for a Slurm job that ended before its notebook had finished."""
    advice = (
        "Raise --time-limit." if "TIME" in ending.upper() else "Its log is in slurm/ in the run."
    )
    return f"Slurm job {number} ended before its run had: {ending}. {advice}"
