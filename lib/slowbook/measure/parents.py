"""The long-lived parent processes that start trials."""

import os
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from slowbook import temporary, worker
from slowbook.errors import WorkloadError
from slowbook.records.messages import EndTrial, StartTrial
from slowbook.worker.process import scratch
from slowbook.worker.process.channel import Channel
from slowbook.worker.process.parent import signal_group

WORKER = Path(worker.__file__).with_name("__main__.py")
IMPORT_PATIENCE_SECONDS = 300  # torch on a cold network file system


def variables(changes: dict[str, str]) -> dict[str, str]:
    """Return a job's environment variables: those of this process, updated with `changes`."""
    inherited = dict(os.environ)
    if "inline" in inherited.get("MPLBACKEND", ""):  # that backend exists only in Jupyter
        del inherited["MPLBACKEND"]
    return inherited | changes


class Parent:
    """A handle on a process that launches trials. Its code is in worker/process/parent.py."""

    def __init__(self, python: str, env: dict[str, str], is_warm: bool) -> None:
        self.python, self.env, self.ready = python, env, False
        folder = temporary.folder()
        self.scratch = str(folder.path / "t")  # short, as socket paths have a length limit
        os.makedirs(self.scratch, exist_ok=True)
        option, kind = ("-u", "warm") if is_warm else ("-I", "bare")
        command = [python, option, "-B", str(WORKER), "slowbook.worker.process.parent:serve"]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the process
        ours, theirs = socket.socketpair()
        ours.settimeout(IMPORT_PATIENCE_SECONDS)
        self._control = Channel(ours)
        try:
            self.process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(folder.lease), kind],
                env=(env or os.environ) | {scratch.VARIABLE: self.scratch},
                pass_fds=[theirs.fileno(), folder.lease],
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
        """Wait until the parent process has started and can launch trials."""
        if not self.ready:
            self._reply()
            self.ready = True

    def ask(self, request: StartTrial | EndTrial, descriptors: tuple[int, ...] = ()) -> Any:
        """Ask the parent process to start or end a trial, and return its reply."""
        self.wait_until_ready()
        with suppress(ConnectionError):  # `_reply` raises a more helpful error
            self._control.send(request, descriptors)
        return self._reply()

    def close(self) -> None:
        """Disconnect from the parent process, which makes it end its trials and exit."""
        self._control.connection.close()
        try:
            self.process.wait(3 if self.ready else 0)
        except subprocess.TimeoutExpired:
            signal_group(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self._log.close()

    def _reply(self) -> Any:
        """Wait for the parent process's reply. If none comes, raise an error with its output."""
        with suppress(TimeoutError):
            if (reply := self._control.receive()) is not None:
                return reply
        self._log.seek(0)
        printed = self._log.read().decode(errors="replace")[-2000:]
        raise WorkloadError(
            f"{self.python} stopped answering. Check that it is Python 3.6 or later "
            f"and can import torch.\n{printed}".rstrip()
        )
