"""Count a step's page faults, and again once glibc keeps the memory that is freed."""

import platform

from slowbook.records.steps import Amount
from slowbook.worker.process import serving
from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside.evidence import Faults
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.probes.probe import Probe
from slowbook_diagnose.profile.inside.timeline import PAGE_FAULT_SECONDS

LEAST_SHARE = 0.01


class PageFaultsProbe(Probe):
    """Counts page faults before and after glibc is told to keep freed memory.

    That cannot be undone, so it compares system time, which drifts little.
    """

    def look(self, live: LiveJob) -> Routine:
        """Measure a step's page faults and system time, then again with freed memory kept.

        glibc is told to keep that memory, which cannot be undone.
        """
        usual = sum(moment.page_faults for moment in live.timeline.moments)
        usual_seconds = usual * PAGE_FAULT_SECONDS / len(live.timeline.numbers)
        is_worth_it = usual_seconds >= LEAST_SHARE * live.step_seconds
        has_glibc = platform.libc_ver()[0] == "glibc"
        if live.on_gpu or live.recorder.team.size > 1 or not (has_glibc and is_worth_it):
            return None

        def measure(keeps_memory: bool) -> Routine:
            """Return the page faults and system time of a step."""
            if keeps_memory:
                serving.keep_freed_memory()
                yield from live.steps(2, live.seconds / 20)  # in which the heap grows
            steps, window = yield from live.recorder.window(timed)
            return window.page_faults / len(steps), window.system_seconds / len(steps)

        timed = Amount(3, live.seconds / 8, live.seconds / 5)
        results = yield from live.interleave((False, True), measure, most_rounds=1)
        return Faults(*zip(*results[False], *results[True]))
