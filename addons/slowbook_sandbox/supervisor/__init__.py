"""The seccomp supervisor: allows or refuses the system calls of one trial. See docs/safety.md."""

import errno
import os
import select
import socket
import threading
from contextlib import suppress
from typing import Any

import psutil

from slowbook import redaction
from slowbook.records.messages import BlockedSend
from slowbook.worker.process import sockets
from slowbook.worker.process.channel import Channel
from slowbook_sandbox.inside import messages, seccomp
from slowbook_sandbox.inside.client import SOCKET
from slowbook_sandbox.supervisor import addresses, files, paused
from slowbook_sandbox.supervisor.family import Family


class Supervisor:
    """Allows or refuses a sandboxed job's paused system calls, and answers the job's requests.

    It serves one launch of the job, in background threads of slowbook's process.
    """

    def __init__(self, trial: psutil.Process, folder: str) -> None:
        self.attempts: list[BlockedSend] = []
        self._family, self._folder = Family(trial, folder), folder
        self._reception = sockets.listen(folder, SOCKET)
        self._closed, self._closing = os.pipe()
        self._threads: list[threading.Thread] = []
        self._serve(self._reception.fileno(), self._admit)

    @property
    def stopped_for(self) -> BlockedSend | None:
        """The attempt to send data over the network for which the job was blocked, or None."""
        return next((attempt for attempt in self.attempts if attempt.stops), None)

    def close(self) -> None:
        """Stop the supervisor's threads, and close its sockets."""
        os.close(self._closing)
        for thread in self._threads:
            thread.join()
        os.close(self._closed)
        self._reception.close()

    def _serve(self, descriptor: int, answer: Any, closes: bool = False) -> None:
        """Start a thread that calls `answer` whenever a descriptor is readable."""

        def serving() -> None:
            """Call `answer` whenever the descriptor is readable, until the supervisor closes."""
            waiting = select.poll()
            for file in (descriptor, self._closed):
                waiting.register(file, select.POLLIN)
            try:
                while waiting.poll() == [(descriptor, select.POLLIN)]:
                    with suppress(OSError):  # the requesting process has ended
                        answer()
            finally:
                if closes:  # any paused system call then fails, and is never carried out
                    os.close(descriptor)

        self._threads.append(threading.Thread(target=serving, daemon=True))
        self._threads[-1].start()

    def _admit(self) -> None:
        """Accept a connection from the job, and answer it in a new thread."""
        # A process that is suspended during its request must not keep the others waiting.
        connection = self._reception.accept()[0]
        threading.Thread(target=self._converse, args=[connection], daemon=True).start()

    def _converse(self, connection: socket.socket) -> None:
        """Read one request from a connection to the sandboxed job, and send the reply."""
        with connection, suppress(OSError):
            channel = Channel(connection)
            request = channel.receive()
            channel.send(self._answer(request, channel.received_descriptors))

    def _answer(self, request: Any, descriptors: list[int]) -> Any:
        """Carry out one request from the sandboxed job, such as a DNS look-up. Return the reply."""
        if isinstance(request, messages.AddressQuery):
            is_own = self._family.listens_at(request.pid, request.address, request.is_stream)
            return messages.OWN if is_own else messages.EXTERNAL
        if isinstance(request, messages.LookUp):
            with suppress(OSError, UnicodeError):
                return list({entry[4][0]: 0 for entry in socket.getaddrinfo(request.host, None)})
            return []
        if isinstance(request, messages.Listener) and descriptors:
            listener, protects = descriptors[0], request.protects_files
            self._serve(listener, lambda: self._judge(listener, protects), closes=True)
        elif isinstance(request, messages.Listener):
            return paused.can_read(request.pid)
        elif isinstance(request, BlockedSend):
            self._note(request)
        elif isinstance(request, messages.Variable):
            redaction.learn_variable(*request)
        elif isinstance(request, messages.Program):
            self._family.started_at[request.pid] = request.line
        return True

    def _note(self, attempt: BlockedSend) -> None:
        """Record the job's attempt to send data over the network, unless it is already recorded."""
        if attempt not in self.attempts:
            self.attempts.append(attempt)

    def _judge(self, listener: int, protects_files: bool) -> None:
        """Receive one paused system call, and allow it, refuse it or leave it blocked."""
        call = paused.receive(listener)
        try:
            if call.kind in seccomp.SENDING:
                error = self._judge_sending(listener, call)
            else:
                error = files.judge(call, self._folder, protects_files)
        except (OSError, psutil.Error):  # what cannot be read cannot be allowed
            error = errno.EPERM
        if error is not None:
            paused.answer(listener, call, error)

    def _judge_sending(self, listener: int, call: paused.PausedCall) -> int | None:
        """Decide on a paused system call that connects a socket or sends data.

        Return 0 to allow the call, an errno to refuse it, or None to leave it blocked. The first
        call that is left blocked is recorded, with the line of code that made it.
        """
        for destination in addresses.of_call(call):
            error = addresses.judge(destination, call, self._family)
            if error is None and not self.stopped_for:
                what = "a connection" if destination.is_stream else "a datagram"
                program, line = self._family.origin(call.pid, lambda: paused.repeat(listener, call))
                what += f", from {program}," if program else ""
                self._note(BlockedSend(what, str(destination), line))
            if error != 0:
                return error
        return 0
