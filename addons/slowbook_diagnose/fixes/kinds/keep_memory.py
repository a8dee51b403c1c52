"""Have glibc keep the memory that is freed, so that the next step has no page faults for it."""

from slowbook_diagnose.causes.kinds.allocator import page_faults
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.fixes.proposal import Causes, Proposal
from slowbook_diagnose.profile.measurements import Measurements

CODE = """if platform.libc_ver()[0] == "glibc":  # keep freed memory, for the next step to use
    ctypes.CDLL("libc.so.6").mallopt(-4, 0)  # M_MMAP_MAX
    ctypes.CDLL("libc.so.6").mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD"""


def propose(measured: Measurements, causes: Causes) -> list[Proposal]:
    """Propose that glibc keep freed memory, if a test showed that this removes most page faults."""
    if not (cause := page_faults(measured)):
        return []
    return [
        Proposal(
            "glibc keeping freed memory",
            min(1.0, cause.share * measured.recording.threads),
            "Have glibc keep freed memory, with mallopt.",
            write=write,
            risk="The job then never gives memory back, so it may keep growing in a longer run.",
            ratios=[max(0.05, 1 - cause.share)],
        )
    ]


def write(patch: Patch) -> None:
    """Add the `mallopt` calls after the script's imports."""
    source = patch.source()
    source.need_import("ctypes")
    source.need_import("platform")
    source.add_after_imports(CODE)
