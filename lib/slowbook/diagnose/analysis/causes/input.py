"""The step waits for its batches, or makes them itself."""

import re
import statistics

from slowbook.diagnose.analysis import thresholds
from slowbook.diagnose.analysis.cause import Cause, Found
from slowbook.diagnose.analysis.measurements import Measurements, busiest
from slowbook.diagnose.timeline import HELD_OUT
from slowbook.quantities import count, seconds
from slowbook.records.location import Location


class Input(Cause):
    kind = "input"
    see_also = ("missing_prefetch", "queue_starvation")

    def waiting(self, measured: Measurements) -> float:
        lost = measured.wait_that_costs - min(measured.restart, measured.wait_that_costs)
        lost += 0.0 if measured.has_too_many_threads else measured.crowding
        return measured.share(lost)

    def weigh(self, measured: Measurements) -> Found:
        waiting, held = self.waiting(measured), measured.recording.held_out
        held_out = measured.account.share(HELD_OUT) - measured.held_out_restart
        making = measured.account.share_of(
            lambda place: place.phase == "data" and not place.is_fetch
        )
        if measured.restarts_every_step:  # the line that makes the iterator also ends it
            making = 0.0
        if held_out > waiting + making:
            own = (at for at in measured.lines(HELD_OUT) if not at.location.in_library)
            return Found(
                self.kind,
                held_out + waiting + making,
                busiest(own)
                or (held and held.loader.made_at)
                or measured.account.hottest(HELD_OUT),
                "waiting for data",
                f"The wait for validation's batches takes {held_out:.0%} of the time.",
                "make the validation's batches once and keep them, or load them in workers",
            )
        if making > waiting:
            return self._made_in_the_loop(measured, making + waiting)
        where, told, remedy = _mechanism(measured)
        told = f"{measured.replay_in_words}.{told}"
        if held_out >= thresholds.LEAST_STATEMENT_SHARE:
            told += f" The wait for validation's batches is {held_out:.0%} of the time."
        share = waiting + making + held_out
        return Found(self.kind, share, where or measured.made_at, "waiting for data", told, remedy)

    def _made_in_the_loop(self, measured: Measurements, share: float) -> Found:
        lines = measured.account.shares_by(
            lambda place: not place.is_fetch and place.location, "data"
        )
        where = next(iter(lines), None) or None
        calls = sum(o.small_calls for o in measured.account.operations if o.place.location == where)
        took = seconds(measured.account.own_share(where) * measured.whole)
        remedy = f"find a cheaper way to that line's result, which takes {took} of each step"
        if calls >= thresholds.FEWEST_SMALL_CALLS:
            remedy = f"replace its {calls:,.0f} small calls a step by one on the whole batch"
        return Found(
            self.kind,
            share,
            where,
            "making batches in the training loop",
            "The model's input comes from that line, and nothing else runs meanwhile."
            f"{measured.account.within(where, 'data')}",
            remedy,
        )


def _mechanism(measured: Measurements) -> tuple[Location | None, str, str]:
    """Return the line, a sentence of evidence and the remedy."""
    own, loading = measured.in_process, measured.evidence.loading
    if are_pinned(measured):
        return (
            busiest(measured.lines("pinning")),
            f" The workers are all pinned to {count(loading.worker_cores or 0, 'core')} of "
            f"{measured.recording.cores}.",
            "stop pinning them, or give each worker all the cores again with os.sched_setaffinity "
            "in worker_init_fn",
        )
    if measured.workers and own and statistics.fmean(own.seconds) <= measured.ordinary_wait / 2:
        told = f" A batch takes only {seconds(statistics.fmean(own.seconds))} to make, so the wait "
        told += "is for passing it between processes"
        if loading.tensors_a_batch < thresholds.MANY_TENSORS:
            return None, f"{told}.", "use no workers, or larger batches"
        return (
            loading.collated_at,
            f"{told}, as {loading.tensors_a_batch} separate tensors.",
            "join them into a few large tensors in collate_fn, with torch.stack or torch.cat",
        )
    lines = (
        measured.lines("worker")
        if measured.workers
        else measured.lines("thread") or measured.lines("data")
    )
    if (repeated := measured.evidence.repeated) and repeated.defined_at:  # that is its own cause
        lines = [line for line in lines if line.location.function != repeated.name] or lines
    where = busiest(lines)
    inside = [line for line in lines if line.location == where]
    within = max(inside, key=lambda line: line.seconds).within if inside else ""
    told = f" Most of that line's time is spent in {within}." if within else ""
    remedy = "make that line cheaper"
    if not where or where.in_library:
        remedy = f"give that DataLoader samples that need less of {within or 'the library'}"
    times = sorted(own.seconds if own else ())
    if has_rare_slow_batches(measured):
        told += f" Most batches take {seconds(statistics.median(times))}, but a few take "
        told += f"up to {seconds(times[-1])}, and the step waits for them in order."
        remedy = "find the few slow samples, and cache or shrink them; a deeper prefetch hides some"
    elif re.search(r"\((pandas|pyarrow|datasets|h5py)\)|TensorDataset|collate", within):
        remedy = (
            "fetch whole batches, not row by row: keep the columns as arrays, and index them once "
            "for each batch, as in __getitems__"
        )
    # Time that is wholly within a library is put at the line that made the DataLoader.
    return None if where and where.in_library else where, told, remedy


def are_pinned(measured: Measurements) -> bool:
    return (
        0
        < (measured.evidence.loading.worker_cores or 0)
        < min(measured.workers, measured.recording.cores)
    )


def has_rare_slow_batches(measured: Measurements) -> bool:
    times = measured.in_process.seconds if measured.in_process else []
    slowest = [each for each in times if each > thresholds.RARE_SLOWNESS * statistics.median(times)]
    return sum(slowest) > sum(times) / 2
