"""Execute notebooks with papermill, each into its own run folder, and write their reports."""

import json
import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from slowbook import addons, redaction, temporary
from slowbook.book import preflight
from slowbook.book.planned_runs import PlannedRun
from slowbook.book.watch import watching
from slowbook.errors import BadInput, describe_error, lack_of_temporary_room
from slowbook.measure import device_lock
from slowbook.measure.progress import duration, time_allowed
from slowbook.records.findings import Finding
from slowbook.store import RUN_VARIABLE, Run, write_atomically


def run_all(plans: Sequence[PlannedRun], say: Callable[[str], None]) -> Iterator[Finding]:
    """Execute the planned notebook runs in order, and yield each run's results (its finding).

    A failure does not stop the rest.
    """
    for prepare in addons.every("before_runs"):
        prepare(plans, say)
    for number, planned in enumerate(plans, start=1):
        later = sum(other.budget for other in plans[number:])
        then = f"; then about {duration(later)} for the rest" if later else ""
        with device_lock.hold(planned.device, planned.notebook.name, say):
            heading = f"[{number}/{len(plans)}] {planned.title}"
            ceiling = preflight.ceiling_seconds(planned.values, planned.budget)
            say(f"{heading}: measuring {time_allowed(planned.budget, ceiling)}{then}")
            run, interrupted = planned.create_run(), False
            try:
                with watching(run.progress_path, run.news_path):
                    execute(planned, run, alone=len(plans) == 1)
            except BadInput:
                shutil.rmtree(run.folder)
                raise
            except KeyboardInterrupt:
                run.mark_stopped("interrupted", "The command was interrupted.")
                interrupted = True
            finding = publish_run(planned, run, say)
        yield finding
        if interrupted:
            raise KeyboardInterrupt


def publish_run(planned: PlannedRun, run: Run, say: Callable[[str], None]) -> Finding:
    """Write a run's HTML report. Return its finding.json, plus the paths of the run and report."""
    from slowbook.publish import site

    try:
        report = str(site.publish(run, planned.reports_dir))
    except (OSError, BadInput) as error:
        report = None
        say(f"The report was not written. {describe_error(error)} Then run `slowbook report`.")
    return run.finding() | {"run": str(planned.runs_dir / run.name), "report": report}


def execute(planned: PlannedRun, run: Run, alone: bool, time_limit: float | None = None) -> None:
    """Execute one notebook with papermill, and mark its run as finished or failed.

    If the notebook is the only one (`alone`), bad input is raised instead. A notebook that is still
    running after `time_limit` seconds is stopped, and has failed.
    """
    import nbformat
    import papermill
    from nbclient.exceptions import CellTimeoutError

    began = time.monotonic()

    def seconds_for_cell(cell: object) -> int | None:
        """Return how long the next cell may run, or None if there is no limit."""
        return None if time_limit is None else max(1, int(began + time_limit - time.monotonic()))

    # Failures are reported below. After an interrupt, the task that waited for the cell may see
    # the kernel being shut down, and asyncio would print that as a traceback.
    for logger in ("papermill", "asyncio"):
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    problem = "The notebook ended without saving a finding. Its last cell must call run.conclude()."
    crashed = False
    # A socket's path is limited to about a hundred characters, so TMPDIR may be too long.
    with tempfile.TemporaryDirectory(dir=temporary.folder(_short_folder()).path) as scratch:
        # papermill rewrites its output in place, and reads braces in its path as a template.
        output = Path(scratch, "notebook.ipynb")
        os.environ[RUN_VARIABLE] = str(run.folder)
        try:
            papermill.execute_notebook(
                nbformat.read(planned.notebook.path, as_version=4),
                str(output),
                planned.given,
                kernel_name="python3",
                language="python",
                progress_bar=False,
                shutdown_kernel="graceful",
                kernel_manager_class=_kernel_manager(scratch),
                timeout_func=seconds_for_cell,
            )
        except CellTimeoutError:
            took = duration(time.monotonic() - began)
            crashed, problem = True, f"It ran out of time after {took}. Raise --budget."
        except papermill.PapermillExecutionError as error:
            # Only the measured process can check a job's settings. At most a calibration run has
            # been made by then.
            if error.ename == BadInput.__name__ and alone and not run.has_results():
                raise BadInput(error.evalue) from None
            crashed, problem = True, f"{error.ename}: {error.evalue}"
        except Exception as error:
            log = Path(scratch, "kernel.log")
            printed = log.read_text(errors="replace")[-1000:] if log.exists() else ""
            stopped = f"The kernel stopped: {error!r}\n{printed}".rstrip()
            crashed, problem = True, lack_of_temporary_room(scratch) or stopped
        finally:
            del os.environ[RUN_VARIABLE]
            try:
                # An interrupted papermill leaves half a file.
                executed = json.loads(output.read_bytes())
                write_atomically(
                    run.notebook_path, json.dumps(_redacted(executed, planned), indent=1)
                )
            except (FileNotFoundError, ValueError):
                pass
            except OSError as error:
                crashed, problem = True, describe_error(error)
    status = run.finding()["status"]
    if status != "failed" and (crashed or status != "finished"):
        run.mark_stopped("failed", problem)


def _redacted(executed: Any, planned: PlannedRun) -> Any:
    """Return the executed notebook with its secrets removed.

    The injected parameters are written again, because papermill's escaping can disguise a secret.
    """
    from papermill.translators import PythonTranslator

    for cell in executed["cells"]:
        if "injected-parameters" in cell["metadata"].get("tags", ()):
            cell["source"] = PythonTranslator.codify(redaction.redacted(planned.given))
    return redaction.redacted(executed)


def _short_folder() -> str:
    """Return a temporary folder whose path is short enough to hold a Unix socket."""
    usual = tempfile.gettempdir()
    return usual if len(usual) < 45 and not set("{}") & set(usual) else "/tmp"


def _kernel_manager(scratch: str) -> type:
    """Return the class with which papermill starts the Jupyter kernel."""
    from jupyter_client import AsyncKernelManager
    from jupyter_client.kernelspec import KernelSpec

    class OwnKernel(AsyncKernelManager):
        """Starts a Jupyter kernel in this Python, on sockets that no other user can reach."""

        def __init__(self, **options: object) -> None:
            super().__init__(**options, transport="ipc", ip=os.path.join(scratch, "kernel"))
            self.connection_file = os.path.join(scratch, "kernel.json")

        @property
        def kernel_spec(self) -> KernelSpec:
            """The command that starts a Jupyter kernel in this Python."""
            command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
            # Start importing torch in parallel with the notebook's first cell, not after it.
            early = "__import__('slowbook.measure.interpreters', fromlist='_').SHARED.start_own()"
            command.append(f"--IPKernelApp.code_to_run={early}")
            # Colab's system-wide settings name a kernel and extensions that only its Python has.
            command.append("--IPKernelApp.kernel_class=ipykernel.ipkernel.IPythonKernel")
            command.append("--IPKernelApp.reraise_ipython_extension_failures=False")
            # Send the kernel's output to a log, since our standard output is only for results.
            logged = ["sh", "-c", 'exec "$@" >"$0" 2>&1', os.path.join(scratch, "kernel.log")]
            return KernelSpec(argv=logged + command, language="python")

    return OwnKernel
