"""The set-up that puts a job into the sandbox before the user's code runs."""

import os
from typing import List

from slowbook.worker.process.failures import BadSetting
from slowbook.worker.process.job import Job, JobChange
from slowbook_sandbox.inside import NOT_CHOSEN, PYTHON, VARIABLE, Sandbox, trackers
from slowbook_sandbox.inside.counter import StepCounter


class Sandboxed(JobChange):
    def __init__(self, is_a_workload_cell: bool) -> None:
        self.is_a_workload_cell = is_a_workload_cell  # such a cell may run at any sandbox level

    def before_start(self, job: Job) -> None:
        """Start counting the job's steps, and switch off experiment trackers such as W&B."""
        job.events.after_step.append(StepCounter.open().note)
        trackers.switch_off()

    def before_users_code(self, job: Job, arguments: List[str]) -> None:
        """Enter the sandbox, and refuse the job at the weakest level unless that was accepted."""
        target = job.start.target
        job.sandbox = sandbox = Sandbox([target.path, target.source(), *arguments])
        is_accepted = self.is_a_workload_cell or os.environ.get(VARIABLE) == PYTHON
        if sandbox.level == PYTHON and not is_accepted:
            raise BadSetting(NOT_CHOSEN)
        sandbox.start_supervision(job.start.allow_network)
