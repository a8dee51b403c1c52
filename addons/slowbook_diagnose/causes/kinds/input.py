"""The step waits for its batches, or makes them itself."""

import statistics

from slowbook.quantities import count, seconds
from slowbook.records.location import Location
from slowbook_diagnose.causes.cause import Found, Rule
from slowbook_diagnose.profile import thresholds
from slowbook_diagnose.profile.inside.timeline import HELD_OUT
from slowbook_diagnose.profile.measurements import Measurements, busiest


def lost_to_loading(measured: Measurements) -> float:
    """Return the share of the time that the training's loader costs, apart from its restarts."""
    lost = measured.avoidable_wait - measured.avoidable_restart
    lost += 0.0 if measured.has_too_many_threads else measured.crowding
    return measured.share(lost)


@Rule(
    "input",
    is_general=True,
    phases=("data", HELD_OUT),
    see_also=("missing_prefetch", "queue_starvation"),
)
def waiting_for_data(measured: Measurements) -> Found:
    """Find the time spent waiting for batches, or making them in the loop."""
    waiting = lost_to_loading(measured)
    held_out = measured.breakdown.share(HELD_OUT) - measured.held_out_restart
    making = measured.breakdown.share_of(lambda place: place.phase == "data" and not place.is_fetch)
    if measured.restarts_every_step:  # the line that makes the iterator also ends it
        making = 0.0
    # Restarts are a wait for data too. They are taken off again if they are a cause of their own.
    restarts = measured.share(measured.avoidable_restart)
    share = waiting + making + held_out + restarts + measured.held_out_restart
    if held_out > waiting + making:
        users_lines = (at for at in measured.lines(HELD_OUT) if not at.location.in_library)
        return Found(
            share,
            busiest(users_lines) or measured.breakdown.hottest(HELD_OUT),
            "waiting for data",
            f"The wait for validation's batches takes {held_out:.0%} of the time.",
        )
    if making > waiting:
        return _made_in_the_loop(measured, making + waiting + restarts)
    where, text = _mechanism(measured)
    text = f"{measured.replay_in_words}.{text}"
    if held_out >= thresholds.LEAST_STATEMENT_SHARE:
        text += f" The wait for validation's batches is {held_out:.0%} of the time."
    return Found(share, where or measured.made_at, "waiting for data", text)


def _made_in_the_loop(measured: Measurements, share: float) -> Found:
    """Return the cause of slowness for data that is prepared in the training loop itself."""
    lines = measured.breakdown.shares_by(
        lambda place: not place.is_fetch and place.location, "data"
    )
    where = next(iter(lines), None) or None
    calls = sum(o.small_calls for o in measured.breakdown.operations if o.place.location == where)
    text = "That line feeds the model or the loss, and nothing else runs meanwhile."
    if calls >= thresholds.FEWEST_SMALL_CALLS:
        text += f" It makes {calls:,.0f} calls a step on small tensors."
    text += measured.breakdown.within(where, "data")
    return Found(share, where, "preparing data in the training loop", text)


def _mechanism(measured: Measurements) -> tuple[Location | None, str]:
    """Return the source line at which data loading is slow, and a sentence on why it is slow."""
    in_process, loading = measured.in_process, measured.evidence.loading
    if _are_pinned(measured):
        cores = f"{count(loading.worker_cores or 0, 'core')} of {measured.recording.cores}"
        return busiest(measured.lines("pinning")), f" The workers are all pinned to {cores}."
    if (
        measured.workers
        and in_process
        and statistics.fmean(in_process.seconds) <= measured.ordinary_wait / 2
    ):
        making = seconds(statistics.fmean(in_process.seconds))
        text = f" A batch takes only {making} to make, so the wait "
        text += "is for passing it between processes"
        if loading.tensors_a_batch < thresholds.MANY_TENSORS:
            return None, f"{text}."
        return (
            loading.collated_at,
            f"{text}, as {loading.tensors_a_batch} separate tensors.",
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
    text = f" Most of that line's time is spent in {within}." if within else ""
    times = sorted(in_process.seconds if in_process else ())
    if has_rare_slow_batches(measured):
        text += f" Most batches take {seconds(statistics.median(times))}, but a few take "
        text += f"up to {seconds(times[-1])}, and the step waits for them in order."
    # Time that is wholly within a library is put at the line that made the DataLoader.
    return None if where and where.in_library else where, text


def _are_pinned(measured: Measurements) -> bool:
    """Say whether the DataLoader's workers are pinned to fewer cores than they could use."""
    return (
        0
        < (measured.evidence.loading.worker_cores or 0)
        < min(measured.workers, measured.recording.cores)
    )


def has_rare_slow_batches(measured: Measurements) -> bool:
    """Say whether a few slow batches take over half of the loading time."""
    times = measured.in_process.seconds if measured.in_process else []
    slowest = [
        seconds_taken
        for seconds_taken in times
        if seconds_taken > thresholds.RARE_SLOWNESS * statistics.median(times)
    ]
    return sum(slowest) > sum(times) / 2
