"""Start, talk to, suspend and end a trial's processes."""

import os
import re
import selectors
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from slowbook import redaction
from slowbook.errors import BadInput, WorkloadError, lack_of_temporary_room
from slowbook.measure.output import OutputPipe
from slowbook.measure.parents import Parent
from slowbook.records.location import with_cell_numbers
from slowbook.records.messages import (
    Alive,
    BlockedSend,
    EndTrial,
    Failure,
    InterventionBegun,
    JobEnded,
    SavedProgress,
    StartTrial,
)
from slowbook.worker import stacks
from slowbook.worker.process import mps
from slowbook.worker.process.channel import Channel
from slowbook.worker.process.job import Command, JobSpec
from slowbook.worker.process.parent import signal_group

POLL_SECONDS = 0.25
_NO_SHARED_MEMORY = re.compile(rb"</torch_\w+>: No space left|(out of|insufficient) shared memory")


@dataclass
class JobEndedEarly(Exception):
    """The job ended, or the sandbox stopped it for sending data, before a command was done."""

    steps: int
    marked_by: str | None = None
    made_progress: bool = False


@dataclass(eq=False)
class ConnectedProcess:
    """One of a trial's processes, with the socket through which it talks to slowbook."""

    channel: Channel
    process: psutil.Process | None = None
    place: int = 0  # its rank, which orders the replies of a distributed job

    @property
    def has_died(self) -> bool:
        """Whether the process has ended."""
        with suppress(psutil.Error):
            return bool(self.process and self.process.status() == psutil.STATUS_ZOMBIE)
        return True


class Observer:
    """A base class for add-ons that monitor a trial. Raising in an `on_` method stops the trial."""

    standard_input: int | None = None  # a descriptor to give the trial
    attempts: Sequence[BlockedSend] = ()

    def begin(self, trial: "TrialProcess", process: psutil.Process, folder: str) -> None:
        """Start monitoring a trial's process, before it is told what to run.

        `folder` is the trial's temporary folder.
        """

    def on_poll(self) -> None:
        """Called a few times a second while we wait for the trial."""

    def on_message(self) -> None:
        """Called before each message from the trial is read."""

    def on_failure(self, failure: Failure) -> None:
        """Called when the job has raised, so that a better error can be raised instead."""

    def remark(self) -> str:
        """Return extra text to append to the error message if the trial fails."""
        return ""

    def close(self) -> None:
        """Called when the trial has ended."""


class TrialProcess:
    """A handle on a trial's process, which leads a process group with its workers."""

    def __init__(
        self,
        parent: Parent,
        request: StartTrial,
        label: str,
        patience_seconds: float,
        observers: Sequence[Observer] = (),
    ) -> None:
        self.parent, self.label, self.patience_seconds = parent, label, patience_seconds
        self.command: Command | None = None  # the latest
        self.progress: dict[int, list[dict[str, Any]]] = {}  # saved by each process, in any launch
        self._ended, self._was_full, self._saved_before = False, "", 0
        self._subject, self._observers = f'The variant "{label}"', observers
        self._attempting: dict[int, str] = {}
        ours, theirs = socket.socketpair()
        self._own = ConnectedProcess(Channel(ours))
        self._members, self._size = [self._own], 1
        self._output = OutputPipe()
        nothing = os.open(os.devnull, os.O_RDONLY)
        given = next(filter(None, (observer.standard_input for observer in observers)), nothing)
        try:
            self.pid: int = parent.ask(
                request, (theirs.fileno(), given, self._output.write_end)
            ).pid
            self._process = self._own.process = psutil.Process(self.pid)
        except BaseException:
            self._close_descriptors()
            raise
        finally:
            theirs.close()
            os.close(nothing)
            os.close(self._output.write_end)

    @property
    def output(self) -> str:
        """The end of what the trial has printed."""
        return self._output.data.decode(errors="replace")

    @property
    def attempts(self) -> list[BlockedSend]:
        """The job's attempts to send data that the sandbox blocked."""
        return [attempt for observer in self._observers for attempt in observer.attempts]

    @property
    def attempting(self) -> str:
        """The name of the diagnostic test or fix that is being applied to the job, or ""."""
        return next(filter(None, self._attempting.values()), "")

    @property
    def exits_when_finished(self) -> bool:
        """Whether the process exits by itself after the last command."""
        return True

    def begin(self, start: JobSpec) -> None:
        """Start the add-ons that monitor the trial, and tell the trial's process what to run."""
        try:
            self._prepare(start, os.path.join(self.parent.scratch, str(self.pid)))
        except BaseException:
            self.end()
            raise
        self.send(start)

    def send(self, message: object) -> None:
        """Send a message to each of the trial's processes."""
        for member in self._replying():
            with suppress(ConnectionError):  # `replies` says how it died
                member.channel.send(message)

    def ask(self, command: Command) -> Any:
        """Send a command to the trial's processes, and return their replies merged into one."""
        return self.merged(self.ask_each(command))

    def merged(self, replies: list[Any]) -> Any:
        """Merge the replies of a trial's processes into one. This class has only one to return."""
        return replies[0]

    def ask_each(self, command: Command, with_progress: bool = False) -> list[Any]:
        """Send a command to the trial's processes, and return the reply of each.

        With `with_progress`, the command resumes from the last point that all the processes saved.
        """
        self.command, self._saved_before = command, self._saved
        for member in self._replying():
            saved = self.progress.setdefault(member.place, [])
            del saved[self._saved_before :]
            changes = {n: v for progress in saved if with_progress for n, v in progress.items()}
            with suppress(ConnectionError):
                member.channel.send(command.replace(**changes))
        return self.replies()

    def replies(self) -> list[Any]:
        """Wait for a reply from each process, and raise if the job fails or ends."""
        replies: dict[int, Any] = {}
        while len(replies) < self._size:
            member, message = self._next_message()
            for observer in self._observers:
                observer.on_message()
            if isinstance(message, Failure):
                raise self._error_for(member, message)
            if isinstance(message, JobEnded):
                raise self.ended_early(message.steps, message.marked_by)
            if isinstance(message, SavedProgress):
                self.progress[member.place].append(message.changes)
            elif isinstance(message, InterventionBegun):
                self._attempting[member.place] = message.name
            elif not isinstance(message, Alive):
                self._receive(member, message, replies)
        self._output.read()
        return [replies[place] for place in sorted(replies)]

    def ended_early(self, steps: int, marked_by: str | None = None) -> JobEndedEarly:
        """Return the exception for a job that ended after `steps` steps, during a command."""
        return JobEndedEarly(steps, marked_by, self._saved > self._saved_before)

    def suspend(self) -> None:
        """Pause the trial's process group with SIGSTOP."""
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        """Continue the trial's process group with SIGCONT."""
        self._signal(signal.SIGCONT)

    def has_workers(self) -> bool:
        """Say whether the job has child processes other than its ranks."""
        processes = [member.process for member in self._replying() if member.process]
        with suppress(psutil.Error):
            return any(
                child not in processes for process in processes for child in process.children()
            )
        return False

    def end(self, grace_seconds: float = 0) -> int | None:
        """Kill the trial's process group, and return its exit code, or minus the signal number.

        The trial first has `grace_seconds` to exit by itself. Returns None if it was already ended,
        or if its parent process does not answer.
        """
        if self._ended:
            return None
        self._was_full = lack_of_temporary_room(self.parent.scratch)  # before it is cleaned up
        offspring = []
        with suppress(psutil.Error):  # a child may have left the group, for a session of its own
            offspring = self._process.children(recursive=True)
        if not (grace_seconds or mps.pipe_folder()):
            self._signal(signal.SIGKILL)  # directly, in case the parent is gone
        self._ended = True
        try:
            return self.parent.ask(EndTrial(self.pid, grace_seconds)).status
        except WorkloadError:
            return None
        finally:
            for process in offspring:
                with suppress(psutil.Error):
                    process.kill()
            self._output.read()
            self._close_descriptors()

    @property
    def _saved(self) -> int:
        """The number of points for resuming a command that every process of the trial saved."""
        return min(map(len, self.progress.values()), default=0)

    def _replying(self) -> list[ConnectedProcess]:
        """Return the processes that answer commands."""
        return [self._own]

    def _prepare(self, start: JobSpec, folder: str) -> None:
        """Create the trial's temporary folder, and start the add-ons that monitor the trial."""
        os.makedirs(folder, exist_ok=True)
        for observer in self._observers:
            observer.begin(self, self._process, folder)

    def _receive(self, member: ConnectedProcess, message: object, replies: dict[int, Any]) -> None:
        """Store one process's reply."""
        replies[member.place] = message

    def _signal(self, number: int) -> None:
        """Send a signal to the trial's process group, if it is still running."""
        # psutil compares start times, so an id that has been reused is left alone.
        if not self._ended and self._process.is_running():
            signal_group(self.pid, number)

    def _next_message(self) -> tuple[ConnectedProcess, Any]:
        """Wait for a message from any process of the trial. Return the sender and the message."""
        deadline = time.monotonic() + self.patience_seconds
        while True:
            for member in self._members:
                if (message := member.channel.pop()) is not None:
                    return member, message
            if not self._wait([]):
                self._check_progress(deadline)
            for observer in self._observers:
                observer.on_poll()

    def _wait(self, more_sockets: list[socket.socket]) -> list[socket.socket]:
        """Wait briefly for data from the trial's processes, and read it along with their output.

        Returns the sockets that were readable, including any of `more_sockets`.
        """
        sockets = [member.channel.connection for member in self._members] + more_sockets
        with selectors.PollSelector() as selector:
            for connection in sockets:
                selector.register(connection, selectors.EVENT_READ)
            if self._output.could_fill_up:
                selector.register(self._output.read_end, selectors.EVENT_READ)
            ready = [key.fileobj for key, _ in selector.select(POLL_SECONDS)]
        self._output.read()
        for member in self._members:
            if member.channel.connection in ready and not member.channel.fill():
                raise self._death(member)
        return [connection for connection in sockets if connection in ready]

    def _check_progress(self, deadline: float) -> None:
        """Raise if a process has died, shared memory has run out, or the job seems stuck."""
        for member in self._members:
            if member.has_died:  # its loader workers keep the socket open
                raise self._death(member)
        if _NO_SHARED_MEMORY.search(self._output.data[-4000:]):
            self.end()  # its loader would wait for ever for the batch that was lost
            raise self._failure("lost a batch.")
        if time.monotonic() > deadline:
            places = "".join(map(self._ask_where_it_is, self._replying()))
            self.end()
            raise self._failure(
                f"finished no step in {self.patience_seconds:.0f} s and was stopped. "
                f"If it is slow and not stuck, raise the budget.{places}"
            )

    def _ask_where_it_is(self, member: ConnectedProcess) -> str:
        """Make a stuck process print its stack traces. Return any text to add to the error."""
        with suppress(psutil.Error):
            (member.process or self._process).send_signal(signal.SIGUSR1)
        time.sleep(POLL_SECONDS)
        return ""

    def _error_for(self, member: ConnectedProcess, failure: Failure) -> Exception:
        """Return the exception to raise for a failure that the job reported."""
        self._output.read()
        if failure.bad_input:
            return BadInput(redaction.redactor()(failure.text + self._remarks()))
        for observer in self._observers:
            observer.on_failure(failure)
        return self._failed(member, failure)

    def _failed(self, member: ConnectedProcess, failure: Failure) -> WorkloadError:
        """Return the error for a job that raised an exception."""
        return self._failure(f"failed.\n{failure.text}", crowded=failure.crowded)

    def _death(self, member: ConnectedProcess) -> WorkloadError:
        """End the trial, and return the error for a process that died."""
        status = self.end(grace_seconds=1)
        if status == -signal.SIGKILL:
            return self._failure(
                "was killed, most likely for lack of memory. Try a smaller size.", crowded=True
            )
        if status is not None and status < 0:
            return self._failure(f"crashed: {signal.strsignal(-status)}.")
        return self._failure(f"exited with code {status}. It must not end its process.")

    def _failure(self, what: str, crowded: bool = False) -> WorkloadError:
        """Return a WorkloadError that names the variant, says `what`, and shows its last output."""
        what = redaction.redactor()(what + self._remarks())
        output = redaction.tail(self.output, 4000)
        lines = [line for line in output.splitlines() if not stacks.OUR_FOLDER.search(line)]
        printed = "\n".join(lines[-30:])
        printed = f"Last output:\n{printed}\n" if printed else ""
        first, _, rest = what.partition("\n")
        if _NO_SHARED_MEMORY.search((printed + rest).encode()):
            first += (
                " Shared memory (/dev/shm) ran out. Enlarge it, as with Docker's --shm-size, or "
                "use fewer workers or smaller batches."
            )
        elif full := self._was_full or lack_of_temporary_room(self.parent.scratch):
            first += f" {full}"
        message = with_cell_numbers(f"{self._subject} {first}\n{printed}{rest}".rstrip())
        return WorkloadError(message, crowded=crowded)

    def _remarks(self) -> str:
        """Return the text that the add-ons monitoring the trial append to an error message."""
        return "".join(observer.remark() for observer in self._observers)

    def _close_descriptors(self) -> None:
        """Close the trial's sockets and output pipe, and stop the add-ons that monitor it."""
        for observer in self._observers:
            observer.close()
        for member in self._members:
            member.channel.connection.close()
        os.close(self._output.read_end)
