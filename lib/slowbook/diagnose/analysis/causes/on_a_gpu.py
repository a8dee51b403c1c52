"""The causes that only a GPU has. They are read from its trace, as those of a file are."""

from slowbook.diagnose.analysis.cause import Cause, Found, traced_cause
from slowbook.diagnose.analysis.measurements import Measurements


class Sync(Cause):
    kind = "sync"
    see_also: tuple[str, ...] = ("operator_rewrites",)
    explains: tuple[str, ...] = ("bookkeeping",)

    def weigh(self, measured: Measurements) -> Found | None:
        return traced_cause(measured, self.kind)


class Transfer(Sync):
    kind, see_also, explains = "transfer", ("missing_prefetch",), ("input",)


class Attention(Sync):
    kind, explains = "attention", ()


class Stall(Sync):
    kind, explains = "stall", ()
