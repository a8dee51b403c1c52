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
    """Lets a thread or a fork take over as the job, if that is where it trains.

    A script that waits in `join`, with no step of its own, creates a file as an offer. The first
    fork to end a step removes the file, and is the job from then on.
    """

    def __init__(self, job: Job, member: RankMembership, run_to_end: Callable[..., None]) -> None:
        self._member, self._to_its_end = member, run_to_end
        self._job, self._offer = job, os.path.join(scratch.trial_folder(), "offer")
        self._thread_error: Any = None

    def watch(self) -> None:
        """Wrap the starting and joining of processes, and the errors of threads."""
        patching.wrap("multiprocessing.process:BaseProcess.join", self._joining)
        patching.wrap("multiprocessing.process:BaseProcess._bootstrap", self._starting_a_fork)
        patching.wrap("threading:excepthook", self._failing_in_a_thread)

    def take_over(self) -> bool:
        """Handle a step that ended in another thread or fork. Return whether it is now the job."""
        if identity.is_a_fork() and (identity.is_a_worker() or not self._take_offer()):
            return False
        # On a GPU, an update within a backward pass runs in a native thread of autograd's.
        if type(threading.current_thread()).__name__ != "_DummyThread":
            identity.claim()
        return True

    def wait(self) -> None:
        """Wait for the script's threads and children at its end, unless this thread trained."""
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
        """Whether no process has taken a step or become a rank yet."""
        return not (self._job.recorder.count or self._member.has_ranks)

    def _take_offer(self) -> bool:
        """Remove the offer file. Return whether it was still there."""
        try:
            os.remove(self._offer)
        except FileNotFoundError:
            return False
        return True

    def _joining(self, join: Any, child: Any, *arguments: Any, **options: Any) -> None:
        """Join a child process. If it took over the job, exit when the children have ended."""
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
        """Start a fork, so that its errors and its end are reported if it trains."""
        run = child.run

        def running() -> None:
            """Run the fork's own function, and report how it ends."""
            with reported_to(self._job.channel):
                self._to_its_end(run, may_be_a_helper=True)

        if identity.is_a_fork() and not child.daemon and self._is_unclaimed:
            child.run = running
        return bootstrap(child, *arguments, **options)

    def _failing_in_a_thread(self, report: Any, failure: Any) -> None:
        """Report a thread's uncaught error, and keep it if that thread trains."""
        if identity.is_training_thread():
            self._thread_error = failure.exc_value
        report(failure)
