"""A trial's ranks: where they report, and their replies as one."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from slowbook.records.messages import Ending, Windows
from slowbook.worker import stacks
from slowbook.worker.process import sockets
from slowbook.worker.process.channel import Channel
from slowbook_diagnose.training.inside.records import TrainingRun

FRAMES_SHOWN = 5


@dataclass
class Member:
    """One of a trial's processes that has a channel to us."""

    channel: Channel
    process: psutil.Process | None = None  # these two are known once it has said so
    rank: int | None = None

    @property
    def has_died(self) -> bool:
        with suppress(psutil.Error):
            return bool(self.process and self.process.status() == psutil.STATUS_ZOMBIE)
        return True


class Reception:
    """Ranks connect here, in the trial's own folder."""

    def __init__(self, folder: str) -> None:
        self.listener = sockets.listen(folder, sockets.TO_SLOWBOOK)

    def admit(self) -> Member:
        return Member(Channel(self.listener.accept()[0]))


def merged(replies: list[Any]) -> Any:
    """Ranks step together, so the first one's times are the job's. Their work adds up."""
    first, *others = replies
    if others and isinstance(first, Windows):
        return Windows(*map(_with_all_samples, zip(*replies, strict=True)))
    if others and isinstance(first, Ending):
        return first._replace(
            usage=first.usage._replace(peak_bytes=sum(each.usage.peak_bytes for each in replies)),
            background=any(each.background for each in replies),
            is_sized=all(each.is_sized for each in replies),
            code={path: digest for each in replies for path, digest in each.code.items()},
        )
    if others and isinstance(first, TrainingRun):  # it has reached its end only if all ranks have
        last = next((run for run in replies if not run.reached_end), first)
        return first._replace(ending=last.ending, why=last.why)
    return first


def main_stack(dump: str) -> str:
    """Return the innermost frames, and the user's, from what faulthandler printed."""
    lines = re.split(r"(?m)^.*most recent call first.*$", dump)[-1].splitlines()
    frames = [(m[1], m[0]) for line in lines if (m := re.fullmatch(r'  File "(.*)", .*', line))]
    frames = [(path, line) for path, line in frames if not path.startswith((*stacks.OURS, "<"))]
    shown = [line for n, (path, line) in enumerate(frames) if n < 2 or stacks.is_users_file(path)]
    return "\n".join(shown[:FRAMES_SHOWN]) or "  the end of the script"


def _with_all_samples(windows: Any) -> Any:
    if windows[0] is None:
        return None
    sizes = zip(*(window.size for window in windows), strict=True)
    return windows[0]._replace(size=list(map(sum, sizes)))
