"""What a cause is, and how the files in causes/ are found."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import NamedTuple

from slowbook.diagnose.analysis import causes
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.records.location import Location
from slowbook.traces.causes import cause_of


class Found(NamedTuple):
    """A cause, as it is in this job."""

    kind: str
    share: float  # of the job's steady time
    where: Location | None  # the line to change
    what: str  # a sentence's subject, which "takes 40% of the time" can follow
    evidence: str
    remedy: str = ""  # a change of code, which "Try this:" can lead into
    gain: float | None = None  # the share that the remedy would save, if that is less
    sentence: str = ""  # in place of the usual one, which gives the share and the line
    pattern: str = ""  # code to follow, where only the author can write the fix
    rank: int | None = None  # if it is one rank's
    is_clear: bool = False  # a fault whatever its share, so that the job is not called healthy
    caveats: Mapping[str, str] = {}  # by their codes
    part_of_run: float | None = None  # that `share` is of. By default, all but start-up and end
    line_share: float | None = None  # that `where` itself takes, if that is not all of `share`

    @property
    def share_of_run(self) -> float:
        return self.share * (1.0 if self.part_of_run is None else self.part_of_run)


class Cause:
    kind: str
    see_also: tuple[str, ...] = ()  # notebooks of the workbook
    least_share = 0.08  # a fix for less could hardly be confirmed at 5%
    explains: tuple[str, ...] = ()  # kinds whose measure would count this one's time again

    def weigh(self, measured: Measurements) -> Found | None:
        raise NotImplementedError


def traced_cause(measured: Measurements, kind: str) -> Found | None:
    traced = measured.account.traced
    if not (traced and (found := cause_of(traced, kind))):
        return None
    share = measured.share(found.share * traced.step_seconds)
    return Found(kind, share, found.where, found.what, found.evidence, found.remedy)


def all_causes() -> list[Cause]:
    names = sorted(module.name for module in pkgutil.iter_modules(causes.__path__))
    modules = [importlib.import_module(f"{causes.__name__}.{name}") for name in names]
    return [
        each()
        for module in modules
        for each in vars(module).values()
        if isinstance(each, type) and issubclass(each, Cause) and each.__module__ == module.__name__
    ]
