"""Control a script's trial from slowbook's process.

Only running the script shows whether it starts ranks.
"""

import re
import socket
import time
from contextlib import suppress
from typing import Any

import psutil

from slowbook.errors import WorkloadError
from slowbook.measure.processes import POLL_SECONDS, ConnectedProcess, TrialProcess
from slowbook.records.messages import Failure, RunReply, TrialSummary
from slowbook.worker import stacks
from slowbook.worker.process import sockets
from slowbook.worker.process.channel import Channel
from slowbook.worker.process.job import JobSpec
from slowbook_diagnose.scripts.inside.ranks.messages import Joined, Left
from slowbook_diagnose.scripts.inside.target import JobTarget

FRAMES_SHOWN = 5


class ScriptProcess(TrialProcess):
    """A handle on one launch (a trial) of the user's script, and on any ranks that it starts.

    Each rank connects to a socket in the trial's folder.
    """

    def __init__(self, *arguments: Any) -> None:
        self._joined: set[ConnectedProcess] = set()  # a process's `place` is then its rank
        self._helpers: list[ConnectedProcess] = []
        self._listeners: list[socket.socket] = []
        super().__init__(*arguments)

    @property
    def exits_when_finished(self) -> bool:
        """Whether the script's process exits by itself after slowbook's last command.

        Ranks do not, since their launcher would take that for a failure.
        """
        return not self._ranks  # whose launcher would take that for a failure

    def merged(self, replies: list[Any]) -> Any:
        """Merge the replies of all ranks into one.

        The times are the first rank's. Sample counts and peak memory are summed over the ranks.
        """
        first, *others = replies
        if others and isinstance(first, RunReply):
            return RunReply(*map(_with_all_samples, zip(*replies, strict=True)))
        if others and isinstance(first, TrialSummary):
            peak_bytes = sum(reply.usage.peak_bytes for reply in replies)
            return first._replace(
                usage=first.usage._replace(peak_bytes=peak_bytes),
                background=any(reply.background for reply in replies),
                is_sized=all(reply.is_sized for reply in replies),
                code={path: digest for reply in replies for path, digest in reply.code.items()},
            )
        return first

    @property
    def _ranks(self) -> list[ConnectedProcess]:
        """The rank processes that are connected to slowbook, sorted by rank."""
        return sorted(self._joined.intersection(self._members), key=lambda member: member.place)

    def _replying(self) -> list[ConnectedProcess]:
        """Return the processes that answer commands: the ranks, or else the script's process."""
        return self._ranks or [self._own]

    def _prepare(self, start: JobSpec, folder: str) -> None:
        """Set up the script's launch, and open the socket to which its ranks will connect."""
        super()._prepare(start, folder)
        self._start = start
        self._listeners.append(sockets.listen(folder, sockets.TO_SLOWBOOK))
        if JobTarget.of(start.target).copy:
            self._subject = "The cell"

    def _wait(self, more_sockets: list[socket.socket]) -> list[socket.socket]:
        """Wait briefly for messages, accept any new rank, and return the ready sockets."""
        ready = super()._wait(more_sockets + self._listeners)
        for listener in set(self._listeners).intersection(ready):
            self._members.append(ConnectedProcess(Channel(listener.accept()[0])))
        return ready

    def _receive(self, member: ConnectedProcess, message: object, replies: dict[int, Any]) -> None:
        """Handle a message from one of the job's processes.

        The message announces a new rank, says that a helper process has ended without training, or
        replies to a command. A reply is stored in `replies`, by rank.
        """
        if isinstance(message, Joined):
            self._admit(member, message)
        elif isinstance(message, Left):
            self._dismiss([member])
        else:
            if member not in self._joined:  # the script trains by itself, whatever it has spawned
                self._dismiss(self._members[1:])
                self._size = 1
                replies.clear()
            replies[member.place] = message

    def _admit(self, member: ConnectedProcess, joined: Joined) -> None:
        """Register a rank, and send it the job."""
        member.place, self._size = joined.rank, joined.size
        self._joined.add(member)
        if member is not self._own:
            with suppress(psutil.Error, ConnectionError):
                member.process = psutil.Process(joined.pid)
                member.channel.send(self._start)

    def _dismiss(self, members: list[ConnectedProcess]) -> None:
        """Stop expecting replies from `members`, which are helper processes that do not train."""
        self._helpers += members  # closing their channels would end them
        self._members = [member for member in self._members if member not in members]

    def _ask_where_it_is(self, member: ConnectedProcess) -> str:
        """Have a stuck process print its stack traces, and return text for the error message.

        The text is the main thread's stack if the process is a rank, and is otherwise empty.
        """
        self._output.read()
        before = len(self._output.data)
        super()._ask_where_it_is(member)
        if member not in self._joined:
            return ""
        self._output.read()
        stack = _main_stack(self._output.data[before:].decode(errors="replace"))
        del self._output.data[before:]
        return f"\nRank {member.place} was at, innermost first:\n{stack}"

    def _failed(self, member: ConnectedProcess, failure: Failure) -> WorkloadError:
        """Return the error for a failure that the job reported, naming the rank that failed.

        If a rank has died, return the error for that death instead, since it is the likely cause.
        """
        if self._ranks:
            time.sleep(POLL_SECONDS)  # the others fail at once when a rank dies
            if dead := next((rank for rank in self._ranks if rank.has_died), None):
                return self._death(dead)
        where = f" on rank {member.place}" if member in self._joined else ""
        return self._failure(f"failed{where}.\n{failure.text}", crowded=failure.crowded)

    def _death(self, member: ConnectedProcess) -> WorkloadError:
        """End the trial, and return the error for a process or rank that died."""
        if member is self._own:
            return super()._death(member)
        self.end()
        rank = f"rank {member.place}" if member in self._joined else "a rank"
        return self._failure(
            f"lost {rank}, whose process ended, so the others were stopped. If it printed no "
            "traceback, it called os._exit, or was killed for lack of memory."
        )

    def _close_descriptors(self) -> None:
        """Close the sockets to the script, its ranks and its launcher."""
        super()._close_descriptors()
        for connection in [
            *(helper.channel.connection for helper in self._helpers),
            *self._listeners,
        ]:
            connection.close()


def _main_stack(dump: str) -> str:
    """Return a short stack trace of the main thread, from faulthandler's dump of all threads.

    It has the two innermost frames and those in the user's files, but none of slowbook's own.
    """
    lines = re.split(r"(?m)^.*most recent call first.*$", dump)[-1].splitlines()
    frames = [(m[1], m[0]) for line in lines if (m := re.fullmatch(r'  File "(.*)", .*', line))]
    frames = [(path, line) for path, line in frames if not path.startswith((*stacks.OURS, "<"))]
    shown = [line for n, (path, line) in enumerate(frames) if n < 2 or stacks.is_users_file(path)]
    return "\n".join(shown[:FRAMES_SHOWN]) or "  the end of the script"


def _with_all_samples(windows: Any) -> Any:
    """Return the first rank's record of timed steps, with batch sizes summed over all ranks."""
    if windows[0] is None:
        return None
    sizes = zip(*(window.size for window in windows), strict=True)
    return windows[0]._replace(size=list(map(sum, sizes)))
