"""The interpreters from which trials are forked."""

import os
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from slowbook import worker
from slowbook.errors import WorkloadError
from slowbook.records.messages import Dismiss, End, Fork, Preload
from slowbook.worker.process import scratch
from slowbook.worker.process.channel import Channel
from slowbook.worker.process.parent import signal_group

WORKER = Path(worker.__file__).with_name("__main__.py")
IMPORT_PATIENCE_SECONDS = 300  # torch on a cold network file system


class Parent:
    """An interpreter that has imported torch and forks a new process for each trial."""

    def __init__(self, python: str, env: dict[str, str]) -> None:
        self.python, self.ready, self.scratch = python, False, env[scratch.VARIABLE]
        self._preloaded: set[str] = set()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the process
        ours, theirs = socket.socketpair()
        ours.settimeout(IMPORT_PATIENCE_SECONDS)
        self._control = Channel(ours)
        inherited = dict(os.environ)
        inherited.pop("MPLBACKEND", None)  # the kernel's backend exists only in the kernel
        try:
            self.process = subprocess.Popen(
                [python, "-u", "-B", str(WORKER), str(theirs.fileno())],
                env={**inherited, **env},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
            )
        except OSError as error:
            ours.close()
            self._log.close()
            raise WorkloadError(
                f"Cannot start {python}: {error.strerror}. Give the path of a Python interpreter."
            ) from error
        finally:
            theirs.close()

    def wait_until_ready(self) -> None:
        if not self.ready:
            self._reply()
            self.ready = True

    def preload(self, modules: list[str]) -> None:
        if new := [name for name in modules if name not in self._preloaded]:
            self.ask(Preload(new))
            self._preloaded.update(new)

    def ask(self, request: Fork | Preload | End, descriptors: tuple[int, ...] = ()) -> Any:
        self.wait_until_ready()
        with suppress(ConnectionError):  # the missing reply explains more
            self._control.send(request, descriptors)
        return self._reply()

    def close(self) -> None:
        """Have it end every trial and exit, as it also does if the socket just closes."""
        with suppress(OSError):
            self._control.send(Dismiss())
        self._control.connection.close()
        try:
            self.process.wait(3 if self.ready else 0)
        except subprocess.TimeoutExpired:
            signal_group(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self._log.close()

    def _reply(self) -> Any:
        with suppress(TimeoutError):
            if (reply := self._control.receive()) is not None:
                return reply
        self._log.seek(0)
        said = self._log.read().decode(errors="replace")[-2000:]
        raise WorkloadError(
            f"{self.python} stopped answering. Check that it is Python 3.6 or later "
            f"and can import torch.\n{said}".rstrip()
        )
