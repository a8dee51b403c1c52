"""Profile a job, and store the recording."""

from collections.abc import Callable, Mapping

from slowbook import redaction
from slowbook.errors import BadInput
from slowbook.measure import machine
from slowbook.measure.arm import Arm
from slowbook.measure.bench import Bench
from slowbook.measure.trials import Experiment
from slowbook_diagnose.profile import storage
from slowbook_diagnose.profile.context import InterventionFailed, ask
from slowbook_diagnose.profile.inside.record import RecordProfile
from slowbook_diagnose.profile.inside.recording import Recording
from slowbook_diagnose.traces import recorded


def record(
    bench: Bench,
    name: str,
    job: Arm,
    asked: RecordProfile,
    on_timed: Callable[[list[Recording]], None] | None = None,
) -> tuple[Experiment, list[Recording]]:
    """Profile a job, and return the stored experiment and a recording of each rank.

    If a probe (one extra measurement) fails, the job is relaunched without that probe. `on_timed`
    is given the recordings as soon as the job has been timed, before any probe.
    """
    with bench.opened(name, "examine", job, asked, 3 * asked.seconds) as (experiment, running):
        while True:
            try:
                if on_timed:
                    on_timed(ask(running, asked.replace(pauses_after_timing=True)))
                    on_timed = None
                recordings = [
                    _without_secrets(_with_its_trace(reply)) for reply in ask(running, asked)
                ]
                break
            except InterventionFailed as failure:
                asked = asked.replace(failed=asked.failed | {failure.name: failure.why})
                running.relaunch(asked)
        free = machine.available_bytes() // len(recordings)
        recordings = [
            recording._replace(free_bytes=recording.evidence.calls.gpu_free_bytes or free)
            for recording in recordings
        ]
        storage.save(bench.run, experiment.folder, recordings)
    return experiment, recordings


def _with_its_trace(recording: Recording) -> Recording:
    """Return the recording with its GPU trace read in, or with the reason why that failed.

    The trace's file is deleted.
    """
    if not (path := recording.evidence.gpu_trace):
        return recording
    recording = recording._replace(evidence=recording.evidence._replace(gpu_trace=""))
    try:
        traced = recorded.read_and_delete(path)
    except BadInput as error:
        return recording._replace(left_out=recording.left_out | {"gpu_trace": str(error)})
    if not traced.device:
        why = "this build's profiler records no kernels, so only the host's time is shown"
        return recording._replace(left_out=recording.left_out | {"gpu_trace": why})
    return recording._replace(traced=traced)


def _without_secrets(recording: Recording) -> Recording:
    """Remove secrets from a recording's source lines, before anything escapes or shortens them.

    Its paths and settings stay as they are, since a patch is made from them.
    """
    timeline = recording.timeline
    return recording._replace(
        timeline=timeline._replace(sources=_redacted(timeline.sources)),
        left_out=_redacted(recording.left_out),
    )


def _redacted(texts: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of a mapping, with secrets removed from its text values."""
    redact = redaction.redactor()
    return {name: redact(text) for name, text in texts.items()}
