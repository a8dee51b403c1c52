"""Run one job in this process, and carry out slowbook's commands between its steps."""

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import sys

from slowbook.records.messages import DescribeDevice, Ready
from slowbook.worker import patching
from slowbook.worker.commands import Finish
from slowbook.worker.function import BuildRunner
from slowbook.worker.machine import devices, facts
from slowbook.worker.process import failures, identity, imports, scratch
from slowbook.worker.process.channel import Channel
from slowbook.worker.process.job import Job
from slowbook.worker.recorder import Routine

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def serve(descriptor: str) -> None:
    """Run a trial's process: describe a device or run one job, as slowbook asks, and exit.

    `descriptor` is the file descriptor of the socket that is connected to slowbook.
    """
    take_charge()
    scratch.begin_trial()
    channel = Channel.over(int(descriptor))
    with failures.reported_to(channel):
        with imports.standard_only():
            request = channel.receive()
        if isinstance(request, DescribeDevice):
            choice = devices.choose_device(request.device)
            device = choice.device and devices.connect(choice.device, has_run=False)
            described = facts.describe(device) if device else None
            channel.send(choice._replace(facts=described))
        elif request is not None:
            job = Job(channel, request)
            job.runner = request.target.runner(job) or BuildRunner(job)
            run(job)
    sys.stdout.flush()
    os._exit(0)


def take_charge() -> None:
    """Mark this process as the training process, and have it dump stacks on a crash or SIGUSR1."""
    identity.claim()
    faulthandler.enable(file=2)
    faulthandler.register(signal.SIGUSR1, file=2)  # slowbook asks where a hang is


def keep_freed_memory() -> None:
    """Stop glibc's malloc from returning freed memory to the OS, here and in child processes."""
    os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**31 - 1))
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def run(job: Job) -> None:
    """Call the add-ons' start-up hooks, and run the job until slowbook tells it to finish."""
    if job.start.keeps_memory:
        keep_freed_memory()
    for change in job.changes:
        change.before_start(job)
    patching.after_import("torch", lambda: _prepare(job))
    job.runner.run(_serve_commands(job))
    # Dropping its batches lets a DataLoader stop its workers and remove its files.
    for holder in (job.runner, job.recorder, job):
        vars(holder).clear()


def _prepare(job: Job) -> None:
    """Set up overrides and call the add-ons' `prepare` hooks, once the job has imported torch."""
    # We end the job abruptly, so its sockets must be where they will be removed.
    vars(multiprocessing.current_process())["_config"]["tempdir"] = scratch.folder()
    if job.start.overrides:
        job.watch_loaders()
    for change in job.changes:
        change.prepare(job)


def _serve_commands(job: Job) -> Routine:
    """Receive commands and run them between the job's steps, until told to finish."""
    if job.runner.starts_with_a_step:
        job.first = yield
    try:
        # Starting may have queued work, which must not run into another variant's slice.
        job.recorder.device.synchronize()
        job.sandbox.keep_caches()  # now, in case the sandbox stops the job for sending data
        job.channel.send(Ready())
        for command in iter(job.channel.receive, None):
            if isinstance(command, Finish):
                job.channel.send(job.ending())
                if job.runner.is_a_rank:  # its launcher would treat an exit as a failure
                    break
                return
            reply = yield from command.run(job)
            yield from job.recorder.team.gather()
            job.channel.send(reply)
        job.channel.receive()
    except Exception as error:  # raised from here, it could be caught by a script
        job.fail(error)
    failures.exit_with_group()  # slowbook went away
