"""Add to a recording what a rehearsal shows of the rest of the run."""

import linecache
from collections import defaultdict

from slowbook import redaction
from slowbook.diagnose.recording import Recording
from slowbook.diagnose.timeline import IMPORTING, Moment, Place, Timeline
from slowbook.explain.whole_run import Weighted
from slowbook.records.outline import STARTUP
from slowbook.records.rehearsal import Rehearsal


def with_the_rest(recording: Recording, rehearsal: Rehearsal, has_an_end: bool) -> Recording:
    is_changed = any(each.changed_between_epochs for each in rehearsal.loaders)
    recording = recording._replace(dataset_is_changed=recording.dataset_is_changed or is_changed)
    if not (rehearsal.is_whole and has_an_end):
        return recording
    weighted, seconds = Weighted(rehearsal), defaultdict[Place, float](float)
    for moment in rehearsal.moments:
        weight, stretch, steps = weighted.at(moment.start + moment.seconds / 2)
        if not steps:
            seconds[moment.place._replace(phase=moment.place.phase or STARTUP)] += (
                weight * moment.seconds
            )
        elif stretch:
            seconds[moment.place._replace(phase=stretch.kind)] += weight * moment.seconds
    outline = weighted.outline(rehearsal.is_endless)
    for part in outline.parts:  # a short one may have had no sample
        if part.where and not any(s for place, s in seconds.items() if place.phase == part.kind):
            seconds[Place(part.kind, part.where, "", part.where)] = part.seconds
    lines = {place.location for place in seconds if place.phase != IMPORTING}
    linecache.checkcache()
    sources = {
        f"{at.path}:{at.line}": redaction.redactor()(linecache.getline(at.path, at.line).strip())
        for at in lines
        if at
    }
    moments = [Moment(0.0, each, 0, place) for place, each in seconds.items() if each]
    return recording._replace(outline=outline, rest=Timeline(moments, [], [], sources=sources))
