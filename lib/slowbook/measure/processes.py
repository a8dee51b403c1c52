"""Start, talk to, suspend and end a trial's processes."""

import os
import re
import selectors
import signal
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from slowbook import redaction
from slowbook.errors import BadInput, SendingRefused, WorkloadError, lack_of_temporary_room
from slowbook.measure.output import Output
from slowbook.measure.parents import Parent
from slowbook.records.location import with_cell_numbers
from slowbook.records.messages import (
    Alive,
    Attempting,
    End,
    Ended,
    Failure,
    Fork,
    Joined,
    Left,
    Progress,
    Start,
)
from slowbook.worker import stacks
from slowbook.worker.commands import Finish
from slowbook.worker.process import mps
from slowbook.worker.process.channel import Channel
from slowbook.worker.process.parent import signal_group
from slowbook_diagnose.scripts import piped_input, ranks
from slowbook_diagnose.scripts.ranks import Member
from slowbook_sandbox.inside.counter import StepCounter
from slowbook_sandbox.inside.messages import REFUSED, Attempt
from slowbook_sandbox.warden import Warden

POLL_SECONDS = 0.25
_NO_SHARED_MEMORY = re.compile(rb"</torch_\w+>: No space left|(out of|insufficient) shared memory")
# A job that sends after this much can be measured up to there.
ENOUGH_STEPS, ENOUGH_SLOW_STEPS, ENOUGH_SECONDS = 30, 8, 1.0
NOT_SENT = (
    "{}. That was refused, and nothing was sent: slowbook starts a job many times and stops it "
    "early, so it may only read from the network. Switch that line off, or add --allow-network "
    "(in a notebook, the parameter allow_network) to let every trial send what it likes."
)


@dataclass
class StartEnded(Exception):
    """The script has ended, or has come to send something, before a command was done."""

    steps: int
    marked_by: str | None = None
    made_progress: bool = False


class TrialProcess:
    """One child of a parent, leading a process group that holds its workers and ranks too."""

    def __init__(self, parent: Parent, request: Fork, label: str, patience_seconds: float) -> None:
        self.parent, self.label, self.patience_seconds = parent, label, patience_seconds
        self._ended, self._was_full, self._is_a_cell = False, "", False
        ours, theirs = socket.socketpair()
        self._own = Member(Channel(ours))
        self._members, self._size = [self._own], 1
        self._helpers: list[Member] = []
        self._reception: ranks.Reception | None = None
        self._warden: Warden | None = None
        self._is_finishing = False
        self.progress: dict[int, list[dict[str, Any]]] = {}  # saved by each rank, in any start
        self._saved_before = 0
        self._attempting: dict[int | None, str] = {}
        self._input = piped_input.StandardInput()
        self._output = Output()
        try:
            self.pid: int = parent.ask(
                request, (theirs.fileno(), self._input.descriptor, self._output.write_end)
            ).pid
            self._process = self._own.process = psutil.Process(self.pid)
        except BaseException:
            self._close_descriptors()
            raise
        finally:
            theirs.close()
            os.close(self._output.write_end)

    @property
    def output(self) -> str:
        return self._output.data.decode(errors="replace")

    @property
    def attempts(self) -> list[Attempt]:
        return self._warden.attempts if self._warden else []

    @property
    def attempting(self) -> str:
        """The intervention of ours that any rank is in the middle of."""
        return next(filter(None, self._attempting.values()), "")

    @property
    def has_ranks(self) -> bool:
        return bool(self._ranks)

    @property
    def _ranks(self) -> list[Member]:
        return sorted((m for m in self._members if m.rank is not None), key=lambda m: m.rank or 0)

    def begin(self, start: Start) -> None:
        self._start, folder = start, os.path.join(self.parent.scratch, str(self.pid))
        self._is_a_cell = bool(start.target.copy and not start.target.function)
        try:
            os.makedirs(folder, exist_ok=True)
            self._counter, self._warden = StepCounter(folder), Warden(self._process, folder)
            if not start.target.function:
                self._reception = ranks.Reception(folder)
        except BaseException:
            self.end()
            raise
        with suppress(ConnectionError):  # `replies` says how it died
            self._own.channel.send(start)

    def ask(self, command: Any) -> Any:
        return ranks.merged(self.ask_each(command))

    def ask_each(self, command: Any, with_progress: bool = False) -> list[Any]:
        """`with_progress` has it go on from the last point that every rank has saved."""
        self._is_finishing, self._saved_before = isinstance(command, Finish), self._saved
        for member in self._ranks or [self._own]:
            saved = self.progress.setdefault(member.rank or 0, [])
            del saved[self._saved_before :]
            changes = {n: v for each in saved if with_progress for n, v in each.items()}
            with suppress(ConnectionError):
                member.channel.send(command._replace(**changes))
        return self.replies()

    @property
    def _saved(self) -> int:
        return min(map(len, self.progress.values()), default=0)

    def replies(self) -> list[Any]:
        """Wait for every rank's."""
        replies: dict[int, Any] = {}
        while len(replies) < self._size:
            member, message = self._next_message()
            if self._input.was_read:
                raise BadInput(piped_input.REFUSAL)
            if isinstance(message, Failure):
                raise self._reported(member, message)
            if isinstance(message, Ended):
                raise self._start_ended(message.steps, message.marked_by)
            if isinstance(message, Progress):
                self.progress[member.rank or 0].append(message.changes)
            elif isinstance(message, Attempting):
                self._attempting[member.rank] = message.name
            elif isinstance(message, Joined):
                self._admit(member, message)
            elif isinstance(message, Left):
                self._dismiss([member])
            elif not isinstance(message, Alive):
                if member.rank is None:  # the script trains by itself, whatever it has spawned
                    self._dismiss(self._members[1:])
                    replies, self._size = {}, 1
                replies[member.rank or 0] = message
        self._output.read()
        return [replies[rank] for rank in sorted(replies)]

    def suspend(self) -> None:
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def has_workers(self) -> bool:
        processes = [member.process for member in self._ranks or [self._own] if member.process]
        with suppress(psutil.Error):
            return any(child not in processes for each in processes for child in each.children())
        return False

    def end(self, grace_seconds: float = 0) -> int | None:
        """End the whole group, and return the exit code or minus the signal."""
        if self._ended:
            return None
        self._was_full = lack_of_temporary_room(self.parent.scratch)  # ending it frees the room
        offspring = []
        with suppress(psutil.Error):  # one may have left the group, for a session of its own
            offspring = self._process.children(recursive=True)
        if not (grace_seconds or mps.pipe_folder()):
            self._signal(signal.SIGKILL)  # directly, in case the parent is gone
        self._ended = True
        try:
            return self.parent.ask(End(self.pid, grace_seconds)).status
        except WorkloadError:
            return None
        finally:
            for process in offspring:
                with suppress(psutil.Error):
                    process.kill()
            self._output.read()
            self._close_descriptors()

    def _admit(self, member: Member, joined: Joined) -> None:
        member.rank, self._size = joined.rank, joined.size
        if member is not self._own:
            with suppress(psutil.Error, ConnectionError):
                member.process = psutil.Process(joined.pid)
                member.channel.send(self._start)

    def _dismiss(self, members: list[Member]) -> None:
        self._helpers += members  # closing their channels would end them
        self._members = [each for each in self._members if each not in members]

    def _signal(self, number: int) -> None:
        # psutil compares start times, so an id that has been reused is left alone.
        if not self._ended and self._process.is_running():
            signal_group(self.pid, number)

    def _next_message(self) -> tuple[Member, Any]:
        deadline = time.monotonic() + self.patience_seconds
        while True:
            for member in self._members:
                if (message := member.channel.pop()) is not None:
                    return member, message
            sources: list[Any] = [member.channel.connection for member in self._members]
            sources += [self._reception.listener] if self._reception else []
            sources += [self._output.read_end] if self._output.could_fill_up else []
            with selectors.PollSelector() as selector:
                for source in sources:
                    selector.register(source, selectors.EVENT_READ)
                ready = [key.fileobj for key, _ in selector.select(POLL_SECONDS)]
            self._output.read()
            speaking = [each for each in self._members if each.channel.connection in ready]
            for member in speaking:
                if not member.channel.fill():
                    raise self._death(member)
            if self._reception and self._reception.listener in ready:
                self._members.append(self._reception.admit())
            elif not speaking:
                self._check_progress(deadline)
            self._check_sending()

    def _check_sending(self) -> None:
        attempt = self._warden and self._warden.stopped_for
        # One that has been measured can still say what it used, though a thread of it stands.
        if not attempt or self._is_finishing:
            return
        if not self._counter.has_final_command:
            raise self._stopped(attempt)
        self._is_finishing = True
        for member in self._ranks or [self._own]:  # each then replies with what it has so far
            member.channel.send(attempt)

    def _stopped(self, attempt: Attempt) -> Exception:
        steps = self._counter.steps
        is_slow = steps >= ENOUGH_SLOW_STEPS and self._counter.seconds >= ENOUGH_SECONDS
        if steps >= ENOUGH_STEPS or is_slow:
            return self._start_ended(steps, None)
        return SendingRefused(redaction.redactor()(NOT_SENT.format(attempt)))

    def _start_ended(self, steps: int, marked_by: str | None) -> StartEnded:
        return StartEnded(steps, marked_by, self._saved > self._saved_before)

    def _check_progress(self, deadline: float) -> None:
        for member in self._members:
            if member.has_died:  # its loader workers keep the socket open
                raise self._death(member)
        if _NO_SHARED_MEMORY.search(self._output.data[-4000:]):
            self.end()  # its loader would wait for ever for the batch that was lost
            raise self._failure("lost a batch.")
        if time.monotonic() > deadline:
            raise self._hang()

    def _reported(self, member: Member, failure: Failure) -> Exception:
        self._output.read()
        if failure.bad_input:
            return BadInput(redaction.redactor()(failure.text + self._refusals()))
        if self.attempts and REFUSED in failure.text:
            return self._stopped(self.attempts[-1])
        if self.has_ranks:
            time.sleep(POLL_SECONDS)  # the others fail at once when a rank dies
            if dead := next((each for each in self._ranks if each.has_died), None):
                return self._death(dead)
        where = "" if member.rank is None else f" on rank {member.rank}"
        return self._failure(f"failed{where}.\n{failure.text}", crowded=failure.crowded)

    def _death(self, member: Member) -> WorkloadError:
        if member is not self._own:
            self.end()
            rank = "a rank" if member.rank is None else f"rank {member.rank}"
            return self._failure(
                f"lost {rank}, whose process ended, so the others were stopped. If it printed no "
                "traceback, it called os._exit, or was killed for lack of memory."
            )
        status = self.end(grace_seconds=1)
        if status == -signal.SIGKILL:
            return self._failure(
                "was killed, most likely for lack of memory. Try a smaller size.", crowded=True
            )
        if status is not None and status < 0:
            return self._failure(f"crashed: {signal.strsignal(-status)}.")
        return self._failure(f"exited with code {status}. It must not end its process.")

    def _hang(self) -> WorkloadError:
        places = ""
        for member in self._ranks or [self._own]:
            self._output.read()
            before = len(self._output.data)
            with suppress(psutil.Error):  # it prints where each thread is
                (member.process or self._process).send_signal(signal.SIGUSR1)
            time.sleep(POLL_SECONDS)
            if member.rank is not None:
                self._output.read()
                stack = ranks.main_stack(self._output.data[before:].decode(errors="replace"))
                places += f"\nRank {member.rank} was at, innermost first:\n{stack}"
                del self._output.data[before:]
        self.end()
        return self._failure(
            f"finished no step in {self.patience_seconds:.0f} s and was stopped. "
            f"If it is slow and not stuck, raise the budget.{places}"
        )

    def _failure(self, what: str, crowded: bool = False) -> WorkloadError:
        what = redaction.redactor()(what + self._refusals())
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
        subject = "The cell" if self._is_a_cell else f'The variant "{self.label}"'
        said = with_cell_numbers(f"{subject} {first}\n{printed}{rest}".rstrip())
        return WorkloadError(said, crowded=crowded)

    def _refusals(self) -> str:
        return f"\n{NOT_SENT.format(self.attempts[-1])}" if self.attempts else ""

    def _close_descriptors(self) -> None:
        if self._warden:
            self._warden.close()
        os.close(self._input.descriptor)
        for member in self._members + self._helpers:
            member.channel.connection.close()
        if self._reception:
            self._reception.listener.close()
        os.close(self._output.read_end)
