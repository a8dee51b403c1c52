"""Stop a trial that tries to send data over the network, and tell the user why."""

import time

import psutil

from slowbook import redaction
from slowbook.errors import SendingRefused
from slowbook.measure.processes import Observer, TrialProcess
from slowbook.records.messages import BlockedSend, Failure
from slowbook.worker.commands import Finish
from slowbook_sandbox.inside.counter import StepCounter
from slowbook_sandbox.inside.messages import REFUSED
from slowbook_sandbox.supervisor import Supervisor

# A job that runs this long before it tries to send data can be measured up to that point.
ENOUGH_STEPS, ENOUGH_SLOW_STEPS, ENOUGH_SECONDS = 30, 8, 1.0
NOT_SENT = (
    "{}. That was refused, and nothing was sent: slowbook starts a job many times and stops it "
    "early, so it may only read from the network. Switch that line off, or add --allow-network "
    "(in a notebook, the parameter allow_network) to let every trial send what it likes."
)


class SandboxObserver(Observer):
    _supervisor: Supervisor | None = None
    _told_during: object = ()  # the command during which the job was told that it is stopped

    def begin(self, trial: TrialProcess, process: psutil.Process, folder: str) -> None:
        """Start the supervisor, which allows or refuses system calls, for one launch of the job."""
        self._trial, self._counter = trial, StepCounter.open(folder)
        self._supervisor = Supervisor(process, folder)
        self.attempts = self._supervisor.attempts

    def on_poll(self) -> None:
        """Raise an error if the sandbox has blocked the job for sending data over the network.

        A job that is running its final command is told instead, so it can reply with its results.
        """
        attempt, command = self._supervisor and self._supervisor.stopped_for, self._trial.command
        # A job that has been measured can still report its usage while one thread is blocked.
        if not attempt or isinstance(command, Finish) or command is self._told_during:
            return
        if not self._counter.has_final_command:
            raise self._stopped(attempt)
        self._told_during = command
        self._trial.send(attempt)  # it then replies with what it has so far

    def on_failure(self, failure: Failure) -> None:
        """Raise a clearer error if the job failed because its connection was refused."""
        if self.attempts and REFUSED in failure.text:
            raise self._stopped(self.attempts[-1])

    def remark(self) -> str:
        """Return text to add to an error if the sandbox refused a connection, and otherwise ""."""
        return f"\n{NOT_SENT.format(self.attempts[-1])}" if self.attempts else ""

    def close(self) -> None:
        """Stop the supervisor, which allows or refuses the job's system calls."""
        if self._supervisor:
            self._supervisor.close()

    def _stopped(self, attempt: BlockedSend) -> Exception:
        """Return the exception for a job that the sandbox stopped for using the network.

        That is `JobEndedEarly` if enough steps ran to be measured, and otherwise `SendingRefused`.
        """
        steps, seconds = self._counter.steps, time.monotonic() - self._counter.first_step_time
        if steps >= ENOUGH_STEPS or (steps >= ENOUGH_SLOW_STEPS and seconds >= ENOUGH_SECONDS):
            return self._trial.ended_early(steps)
        return SendingRefused(redaction.redactor()(NOT_SENT.format(attempt)))
