"""The entry point of a rank that the job's own launcher has started."""

from slowbook.worker.process import failures, imports, serving
from slowbook.worker.process.job import Job
from slowbook_diagnose.scripts.inside.ranks import member
from slowbook_diagnose.scripts.inside.script import Script


def serve(number: str, *command: str) -> None:
    """Connect to slowbook as rank `number`, and run the user's script under slowbook's control.

    `command` holds the arguments that the launcher gave to Python.
    """
    serving.take_charge()
    rank, launch = int(number), member.inherited_launch()
    channel = member.report(rank, launch)
    with failures.reported_to(channel):
        with imports.standard_only():
            start = channel.receive()
        job = Job(channel, start)
        job.runner = script = Script(job, list(command))
        script.member.become(rank, launch)
        serving.run(job)
