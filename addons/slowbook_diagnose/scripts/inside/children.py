"""Follow a script that trains in another thread, or in a fork that it waits for."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from typing import Any

from slowbook.worker import patching
from slowbook.worker.process import identity, scratch
from slowbook.worker.process.failures import Misuse, exit_now, reported_to
from slowbook.worker.process.job import Job
from slowbook_diagnose.scripts.inside.ranks.member import RankMembership

CHILD_ENDED = (
    "The process that trains ended with the code {}. If it printed no traceback, it called "
    "os._exit, or was killed for lack of memory."
)


class ChildFollower:
    """Measures a thread or forked process in place of the script, if the training runs there.

    A script that waits in `join`, with no step of its own, creates an "offer" file. The first fork
    to end a step removes the file, and is the measured process from then on.
    """

    def __init__(self, job: Job, member: RankMembership, run_to_end: Callable[..., None]) -> None:
        self._member, self._to_its_end = member, run_to_end
        self._job, self._offer = job, os.path.join(scratch.trial_folder(), "offer")
        self._thread_error: Any = None

    def watch(self) -> None:
        """Hook multiprocessing and threading, to follow training that runs in a fork or thread."""
        patching.wrap("multiprocessing.process:BaseProcess.join", self._joining)
        patching.wrap("multiprocessing.process:BaseProcess._bootstrap", self._starting_a_fork)
        patching.wrap("threading:excepthook", self._failing_in_a_thread)

    def take_over(self) -> bool:
        """Make the calling thread or fork, which has just ended a step, the one that is measured.

        Return False if it is a DataLoader or pool worker, or a fork that the script is not waiting
        for, or if another fork has taken over.
        """
        if identity.is_a_fork() and (identity.is_a_worker() or not self._take_offer()):
            return False
        # On a GPU, an update within a backward pass runs in a native thread of autograd's.
        if type(threading.current_thread()).__name__ != "_DummyThread":
            identity.claim()
        return True

    def wait(self) -> None:
        """Wait for the script's threads and child processes once its main code has ended.

        Do nothing in a fork, or if the calling thread ran the training itself.
        """
        if identity.is_a_fork() or (self._job.recorder.count and identity.is_training_thread()):
            return
        threading._shutdown()  # type: ignore[attr-defined]  # noqa: SLF001
        if self._thread_error:
            raise self._thread_error
        for child in multiprocessing.active_children():
            if not child.daemon:
                child.join()

    @property
    def _is_unclaimed(self) -> bool:
        """Whether this process has not yet taken a step, started ranks or become a rank."""
        return not (self._job.recorder.count or self._member.has_ranks)

    def _take_offer(self) -> bool:
        """Remove the file that lets one fork take over as the measured process.

        Return whether the file was still there, which means that no fork had taken over.
        """
        try:
            os.remove(self._offer)
        except FileNotFoundError:
            return False
        return True

    def _joining(self, join: Any, child: Any, *arguments: Any, **options: Any) -> None:
        """Wrap `Process.join`, so that a child that trains can become the measured process.

        If a child does take over, this process waits for its non-daemon children and then exits.
        """
        if child.daemon or identity.is_a_fork() or not self._is_unclaimed:
            return join(child, *arguments, **options)
        open(self._offer, "w").close()
        join(child, *arguments, **options)
        if self._take_offer():
            return
        children = [
            child,
            *(child for child in multiprocessing.active_children() if not child.daemon),
        ]
        for process in children:
            join(process)
            if process.exitcode:
                self._job.fail(Misuse(CHILD_ENDED.format(process.exitcode)))
        exit_now()

    def _starting_a_fork(self, bootstrap: Any, child: Any, *arguments: Any, **options: Any) -> Any:
        """Start a forked process, wrapped to report its errors and its end if it trains."""
        run = child.run

        def running() -> None:
            """Call the forked process's `run` method, and tell slowbook how it ends."""
            with reported_to(self._job.channel):
                self._to_its_end(run, may_be_a_helper=True)

        if identity.is_a_fork() and not child.daemon and self._is_unclaimed:
            child.run = running
        return bootstrap(child, *arguments, **options)

    def _failing_in_a_thread(self, report: Any, failure: Any) -> None:
        """Wrap `threading.excepthook`, to save the training thread's error for raising later."""
        if identity.is_training_thread():
            self._thread_error = failure.exc_value
        report(failure)
