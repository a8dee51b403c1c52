"""Drive one trial. If its script ends or is stopped, launch it again to finish the command."""

import time
from collections.abc import Callable
from typing import Any

from slowbook.errors import WorkloadError
from slowbook.measure import planning
from slowbook.measure.processes import JobEndedEarly, TrialProcess
from slowbook.records.messages import BlockedSend, JobLength, RunReply
from slowbook.records.steps import Amount, Window
from slowbook.worker import commands
from slowbook.worker.process.job import Command

TOO_SHORT = (
    'The variant "{}" ends after {} steps, which is too few for this. Give it more epochs or steps.'
)
MOST_FRUITLESS_LAUNCHES = 3  # launches in a row with no progress, after which we give up
Launch = Callable[[JobLength, Command | None], TrialProcess]


class RunningTrial:
    """A trial in progress, which is launched again if its script ends too soon.

    `launch` starts the process, given the script's known length and the command to prepare for.
    """

    def __init__(self, launch: Launch, span: JobLength, planned: Command | None = None) -> None:
        self._launch, self.span, self._planned = launch, span, planned
        self.startup_seconds = 0.0  # of the latest launch
        self.warmup: Window | None = None
        self.windows: list[Window] = []
        self._earlier_attempts: list[BlockedSend] = []
        self._lead_in: Amount | None = None  # the warm-up that a later launch needs
        self._in_vain = 0
        self._start()

    @property
    def attempts(self) -> list[BlockedSend]:
        """The job's attempts to send data that the sandbox blocked, in all of its launches."""
        return list(dict.fromkeys([*self._earlier_attempts, *self.process.attempts]))

    def await_launch(self) -> None:
        """Wait until the job is ready for commands."""
        while True:
            try:
                self.process.replies()
                break
            except JobEndedEarly as ended:
                self._learn(ended)
                self._start()
        self.startup_seconds = time.monotonic() - self._launched

    def run(self, warmup: Amount | None, timed: Amount | None) -> None:
        """Run warm-up steps and then timed steps, and store their times on this trial.

        If the script ends first, it is launched again to complete a requested number of steps, but
        not to complete a requested duration.
        """
        while warmup or timed:
            if self._steps_left < 1:
                self.relaunch()
            lead_in = warmup or (self._lead_in if self._taken == 1 else None)
            if lead_in and self.span.most_steps:
                lead_in = _within(lead_in, planning.longest_warmup(self.span.most_steps))
            room = self._steps_left - (
                lead_in.most_steps if lead_in and self.span.most_steps else 0
            )
            try:
                reply: RunReply = self.process.ask(commands.RunSteps(lead_in, _within(timed, room)))
            except JobEndedEarly as ended:
                self._learn(ended)
                self.relaunch()
                continue
            self._in_vain = 0
            self._taken += sum(len(window.start) for window in reply if window)
            if warmup and reply.warmup:
                self.warmup, self._lead_in = reply.warmup, Amount(len(reply.warmup.start))
            self.windows += [reply.timed] if reply.timed else []
            owed = timed.steps - room if timed and not timed.seconds else 0
            warmup, timed = None, Amount(int(owed)) if owed > 0 else None

    def run_slice(self, warmup: Amount | None, timed: Amount | None) -> None:
        """Resume the suspended job, run the given warm-up and timed steps, and suspend it again."""
        self.process.resume()
        self.run(warmup, timed)
        self.process.suspend()

    def ask(self, command: Command) -> list[Any]:
        """Send an untimed command to the job, and return each rank's reply.

        If the job ends early, it is launched again, and the command resumes from its last saved
        progress.
        """
        while True:
            try:
                replies = self.process.ask_each(self.fitted(command), with_progress=True)
            except JobEndedEarly as ended:
                self._learn(ended)
                self.relaunch()
            else:
                self._in_vain = 0
                return replies

    def relaunch(self, planned: Command | None = None) -> None:
        """End the trial's process, launch a new one, and wait until it is ready.

        `planned`, if given, replaces the command that the new process prepares for as it starts.
        """
        self._planned = planned or self._planned
        self._earlier_attempts = self.attempts
        progress = self.process.progress
        self.process.end()
        self._start()
        self.process.progress = progress
        self.await_launch()

    @property
    def _steps_left(self) -> float:
        """How many more steps this launch can take before the script ends."""
        return (self.span.most_steps or float("inf")) - self._taken

    def fitted(self, command: Command) -> Command:
        """Return a command shortened to fit the script's number of steps, if that is known."""
        return command.within(self.span.most_steps) if self.span.most_steps else command

    def _start(self) -> None:
        """Launch the job's process."""
        self._launched, self._taken = time.monotonic(), 1
        self.process = self._launch(self.span, self._planned)

    def _learn(self, ended: JobEndedEarly) -> None:
        """Record how many steps the job ran before it ended early, and clean up its process.

        Raises if the job has only one step, or if it keeps ending before it makes progress.
        """
        self._earlier_attempts = self.attempts
        self.process.end()
        self._in_vain = 0 if ended.made_progress else self._in_vain + 1
        most = min(filter(None, [ended.steps, self.span.most_steps]), default=None)
        self.span = JobLength(most, ended.marked_by or self.span.marked_by)
        if self._in_vain > MOST_FRUITLESS_LAUNCHES or most == 1:
            raise WorkloadError(TOO_SHORT.format(self.process.label, most))


def _within(amount: Amount | None, most_steps: float) -> Amount | None:
    """Return `amount` capped at `most_steps` steps, or None if there is no step to run."""
    return amount._replace(most_steps=most_steps) if amount and most_steps >= 1 else None
