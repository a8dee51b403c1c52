"""Profile a few of a GPU job's steps, on its real batches. slowbook reads the trace."""

from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.probes.probe import Probe
from slowbook_diagnose.traces.inside.command import RecordTrace

FEWEST_STEPS, MOST_STEPS, TRACED_SECONDS = 2, 8, 0.5


class GpuTrace(Probe):
    def look(self, live: LiveJob) -> Routine:
        """Trace a few steps with the PyTorch profiler, and return the trace's path."""
        if not live.on_gpu or live.has_own_profiler:  # two profilers cannot run at once
            return None
        steps = min(max(FEWEST_STEPS, int(TRACED_SECONDS / (live.step_seconds or 1))), MOST_STEPS)
        steps = yield from live.recorder.team.agree(int(max(1, min(steps, live.steps_left - 2))))
        return (yield from RecordTrace(steps).run(live.job))
