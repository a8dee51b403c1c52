"""Count a step's page faults, and again once glibc keeps the memory that is freed."""

import ctypes
import platform
import resource

from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside.evidence import Faults
from slowbook_diagnose.profile.inside.lab import Lab
from slowbook_diagnose.profile.inside.probes.probe import Probe
from slowbook_diagnose.profile.inside.timeline import PAGE_FAULT_SECONDS

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
LEAST_SHARE = 0.01


class PageFaults(Probe):
    """glibc cannot be switched back. So this goes by the system's time, which drifts little."""

    def look(self, lab: Lab) -> Routine:
        usual = sum(moment.page_faults for moment in lab.timeline.moments)
        usual_seconds = usual * PAGE_FAULT_SECONDS / len(lab.timeline.numbers)
        is_worth_it = usual_seconds >= LEAST_SHARE * lab.step_seconds
        if lab.on_gpu or platform.libc_ver()[0] != "glibc" or lab.recorder.team.size > 1:
            return None
        if not is_worth_it:
            return None
        before = yield from _in_a_step(lab)
        ctypes.CDLL("libc.so.6").mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL("libc.so.6").mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        yield from lab.steps(2, lab.seconds / 20)  # in which the heap grows
        after = yield from _in_a_step(lab)
        return Faults((before[0], after[0]), (before[1], after[1]))


def _in_a_step(lab: Lab) -> Routine:
    first = resource.getrusage(resource.RUSAGE_SELF)
    steps = yield from lab.steps(3, lab.seconds / 8, lab.seconds / 5)
    last = resource.getrusage(resource.RUSAGE_SELF)
    faults, seconds = last.ru_minflt - first.ru_minflt, last.ru_stime - first.ru_stime
    return faults / len(steps), seconds / len(steps)
