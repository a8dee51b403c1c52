"""The loader is started again for every epoch, or even for every step."""

from slowbook.quantities import every, seconds
from slowbook_diagnose.causes.cause import Found, Rule
from slowbook_diagnose.profile.inside.timeline import HELD_OUT
from slowbook_diagnose.profile.measurements import Measurements, busiest


@Rule("restart", phases=("data", HELD_OUT), see_also=("slower_with_workers",))
def restart(measured: Measurements) -> Found:
    """Find the time spent starting the loader's workers again."""
    lost = measured.avoidable_restart
    if measured.restarts_every_step:
        return _for_every_step(measured, lost)
    # Ending workers, and copying pages after a fork, fall within steps.
    lost += measured.beyond_drift(measured.step - measured.quiet_step - measured.loading)
    epoch = measured.recording.epoch_steps or 1
    own_lines = [line for line in measured.lines("restart") if not line.location.in_library]
    text = f"Workers start {every(epoch)}, for {seconds(measured.restart * epoch)}. "
    text = f"{text}{measured.replay_in_words}." if measured.restart else ""
    where, held = busiest(own_lines) or measured.made_at, measured.recording.held_out
    if held and measured.held_out_restart:
        text += f" The validation's workers, of {held.loader.made_at}, start for each pass, "
        text += f"which takes {measured.held_out_restart:.0%} of the time."
        where = where if measured.restart else held.loader.made_at
    share = min(1.0, measured.share(lost) + measured.held_out_restart)
    return Found(share, where, "starting the loader's workers again", text.strip())


def _for_every_step(measured: Measurements, lost: float) -> Found:
    """Return the cause of slowness for a job that makes a new loader iterator for every batch."""
    asking = measured.breakdown.shares_by(lambda place: place.is_fetch and place.loop_line, "data")
    where = next(iter(asking), None) or measured.made_at
    # That line also ends the last iterator, which waits for its workers.
    ending = measured.breakdown.share_of(
        lambda place: place.location == where and not place.is_fetch
    )
    text = f"Each one takes {seconds(measured.restart)} to start. {measured.replay_in_words}."
    share = min(1.0, measured.share(lost) + ending)
    return Found(share, where, "making a new iterator for every batch", text)
