"""More threads are busy than there are cores."""

from slowbook.quantities import count
from slowbook_diagnose.causes.cause import Found, Rule
from slowbook_diagnose.profile.breakdown import MODEL
from slowbook_diagnose.profile.measurements import Measurements, busiest


@Rule("threads", phases=MODEL)
def threads(measured: Measurements) -> Found:
    """Find the time lost because threads and workers outnumber the cores."""
    recording, ratios = measured.recording, measured.thread_ratios
    lost = measured.crowding if measured.has_too_many_threads else 0.0
    if measured.busy_threads > recording.cores:
        lost += measured.quiet_step * (1 - min([1.0, *ratios.values()]))
    tried = "".join(f"; on {count(n, 'thread')}, {ratios[n]:.2f}× that" for n in ratios)
    return Found(
        measured.share(lost),
        recording.threads_set_at or measured.made_at or busiest(measured.lines("forward")),
        "having more busy threads than cores",
        f"{count(recording.threads, 'thread')} and {count(measured.workers, 'worker')} share "
        f"{count(recording.cores, 'core')}. {measured.replay_in_words}{tried}.",
    )
