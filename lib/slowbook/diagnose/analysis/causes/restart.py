"""The loader is started again for every epoch, or even for every step."""

from slowbook.diagnose.analysis.cause import Cause, Found
from slowbook.diagnose.analysis.measurements import Measurements, busiest
from slowbook.quantities import every, seconds


class Restart(Cause):
    kind = "restart"
    see_also = ("missing_prefetch",)

    def weigh(self, measured: Measurements) -> Found:
        lost = min(measured.restart, measured.wait_that_costs)
        if measured.restarts_every_step:
            return self._for_every_step(measured, lost)
        # Ending workers, and copying pages after a fork, fall within steps.
        lost += measured.beyond_drift(measured.step - measured.quiet_step - measured.loading)
        epoch = measured.recording.epoch_steps or 1
        own_lines = [line for line in measured.lines("restart") if not line.location.in_library]
        told = f"Workers start {every(epoch)}, for {seconds(measured.restart * epoch)}. "
        told = f"{told}{measured.replay_in_words}." if measured.restart else ""
        where, held = busiest(own_lines) or measured.made_at, measured.recording.held_out
        if held and measured.held_out_restart:
            told += f" The validation's workers, of {held.loader.made_at}, start for each pass, "
            told += f"which takes {measured.held_out_restart:.0%} of the time."
            where = where if measured.restart else held.loader.made_at
        return Found(
            self.kind,
            min(1.0, measured.share(lost) + measured.held_out_restart),
            where,
            "starting the loader's workers again",
            told.strip(),
            "make their start cheaper"
            if measured.recording.dataset_is_changed
            else "keep them with persistent_workers=True, or make their start cheaper",
        )

    def _for_every_step(self, measured: Measurements, lost: float) -> Found:
        asking = measured.account.shares_by(
            lambda place: place.is_fetch and place.loop_line, "data"
        )
        where = next(iter(asking), None) or measured.made_at
        # That line also ends the last iterator, which waits for its workers.
        ending = measured.account.share_of(
            lambda place: place.location == where and not place.is_fetch
        )
        return Found(
            self.kind,
            min(1.0, measured.share(lost) + ending),
            where,
            "making a new iterator for every batch",
            f"Each one takes {seconds(measured.restart)} to start. {measured.replay_in_words}.",
            "call iter(loader) once, before the loop, and again only when it runs out",
        )
