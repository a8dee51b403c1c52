"""Add to a recording what a full or dry run shows of the rest of the job."""

import linecache
from collections import defaultdict

from slowbook import redaction
from slowbook_diagnose.profile.inside.recording import Recording
from slowbook_diagnose.profile.inside.timeline import IMPORTING, Moment, Place, Timeline
from slowbook_diagnose.training import whole_run
from slowbook_diagnose.training.inside.records import TrainingRun


def with_the_rest(recording: Recording, run: TrainingRun, has_an_end: bool) -> Recording:
    """Return the recording, plus the structure and stack samples of a full or dry run.

    They cover what the timed steps miss: start-up, validation and checkpoints.
    """
    is_changed = any(use.changed_by_the_job for use in run.loaders)
    recording = recording._replace(dataset_is_changed=is_changed)
    outline = whole_run.outline_of(run)
    timed_steps = len(recording.warmup) + len(recording.steps)
    if not (outline and has_an_end) or (outline.is_endless and outline.steps <= timed_steps):
        return recording
    seconds = defaultdict[Place, float](float)
    for moment in run.samples:
        seconds[moment.place] += moment.seconds
    lines = {place.location for place in seconds if place.phase != IMPORTING}
    linecache.checkcache()
    sources = {
        f"{at.path}:{at.line}": redaction.redactor()(linecache.getline(at.path, at.line).strip())
        for at in lines
        if at
    }
    moments = [Moment(0.0, total, 0, place) for place, total in seconds.items()]
    return recording._replace(outline=outline, rest=Timeline(moments, [], [], sources=sources))
