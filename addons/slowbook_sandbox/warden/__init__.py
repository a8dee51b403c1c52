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
from slowbook.records.messages import Attempt
from slowbook.worker.process import sockets
from slowbook.worker.process.channel import Channel
from slowbook_sandbox.inside import seccomp
from slowbook_sandbox.inside.messages import OUTSIDE, OWN, Held, LookUp, Program, Reaching, Variable
from slowbook_sandbox.inside.warden import SOCKET
from slowbook_sandbox.warden import addresses, files, held
from slowbook_sandbox.warden.family import Family


class Warden:
    """Answers a trial's requests and paused system calls, in threads of its own."""

    def __init__(self, trial: psutil.Process, folder: str) -> None:
        self.attempts: list[Attempt] = []
        self._family, self._folder = Family(trial, folder), folder
        self._reception = sockets.listen(folder, SOCKET)
        self._closed, self._closing = os.pipe()
        self._threads: list[threading.Thread] = []
        self._serve(self._reception.fileno(), self._admit)

    @property
    def stopped_for(self) -> Attempt | None:
        """The attempt to send at which the job is blocked, if any."""
        return next((each for each in self.attempts if each.stops), None)

    def close(self) -> None:
        """Stop the threads, and close the sockets."""
        os.close(self._closing)
        for thread in self._threads:
            thread.join()
        os.close(self._closed)
        self._reception.close()

    def _serve(self, descriptor: int, answer: Any, closes: bool = False) -> None:
        """Start a thread that calls `answer` whenever a descriptor is readable."""

        def serving() -> None:
            """Answer until the supervisor is closed."""
            waiting = select.poll()
            for each in (descriptor, self._closed):
                waiting.register(each, select.POLLIN)
            try:
                while waiting.poll() == [(descriptor, select.POLLIN)]:
                    with suppress(OSError):  # the asker has ended
                        answer()
            finally:
                if closes:  # whatever is held then fails, and is never made
                    os.close(descriptor)

        self._threads.append(threading.Thread(target=serving, daemon=True))
        self._threads[-1].start()

    def _admit(self) -> None:
        """Accept a connection from the job, and answer it in a new thread."""
        # One that is suspended as it asks must not keep the others waiting.
        connection = self._reception.accept()[0]
        threading.Thread(target=self._converse, args=[connection], daemon=True).start()

    def _converse(self, connection: socket.socket) -> None:
        """Read one request from a connection, and reply."""
        with connection, suppress(OSError):
            channel = Channel(connection)
            request = channel.receive()
            channel.send(self._answer(request, channel.received_descriptors))

    def _answer(self, request: Any, descriptors: list[int]) -> Any:
        """Carry out one request, and return the reply."""
        if isinstance(request, Reaching):
            is_own = self._family.listens_at(request.pid, request.address, request.is_stream)
            return OWN if is_own else OUTSIDE
        if isinstance(request, LookUp):
            with suppress(OSError, UnicodeError):
                return list({each[4][0]: 0 for each in socket.getaddrinfo(request.host, None)})
            return []
        if isinstance(request, Held) and descriptors:
            listener, protects = descriptors[0], request.protects_files
            self._serve(listener, lambda: self._judge(listener, protects), closes=True)
        elif isinstance(request, Held):
            return held.can_read(request.pid)
        elif isinstance(request, Attempt):
            self._note(request)
        elif isinstance(request, Variable):
            redaction.learn_variable(*request)
        elif isinstance(request, Program):
            self._family.started_at[request.pid] = request.line
        return True

    def _note(self, attempt: Attempt) -> None:
        """Record an attempt to send, once."""
        if attempt not in self.attempts:
            self.attempts.append(attempt)

    def _judge(self, listener: int, protects_files: bool) -> None:
        """Receive one paused system call, and allow it, refuse it or leave it blocked."""
        call = held.receive(listener)
        try:
            if call.kind in seccomp.SENDING:
                error = self._judge_sending(listener, call)
            else:
                error = files.judge(call, self._folder, protects_files)
        except (OSError, psutil.Error):  # what cannot be read cannot be allowed
            error = errno.EPERM
        if error is not None:
            held.answer(listener, call, error)

    def _judge_sending(self, listener: int, call: held.Call) -> int | None:
        """Return 0 to allow a send, an error number to refuse it, or None to leave it blocked."""
        for destination in addresses.of_call(call):
            error = addresses.judge(destination, call, self._family)
            if error is None and not self.stopped_for:
                what = "a connection" if destination.is_stream else "a datagram"
                program, line = self._family.origin(call.pid, lambda: held.repeat(listener, call))
                self._note(
                    Attempt(what + f", from {program}," * bool(program), str(destination), line)
                )
            if error != 0:
                return error
        return 0
