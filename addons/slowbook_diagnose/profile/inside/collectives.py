"""Tell communication from waiting for another rank.

All ranks are sampled on the same ticks of one clock. One that is in a collective at a tick is
waiting if some other rank is not in one yet, and communicating if they all are.
"""

import bisect
import itertools
from typing import Any

from slowbook.worker import patching
from slowbook.worker.batches import tensors
from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.sampler import TICK_SECONDS
from slowbook_diagnose.profile.inside.timeline import GRADIENTS, WAITING, Moment, Place
from slowbook_diagnose.scripts.inside import hooks


class Collectives:
    """Finds the time in collectives, including the all-reduce at the end of a backward pass."""

    def __init__(self, live: LiveJob) -> None:
        self._live, self._recorder = live, live.recorder
        self._tails: list[tuple[float, float]] = []  # from the last gradient to backward's return
        self._graph_ended: float | None = None
        self._hooks: list[Any] = []  # on the first node of the backward pass that is running
        live.job.events.before_backward.append(self._before_backward)
        live.job.events.after_backward.append(self._after_backward)
        patching.wrap(hooks.COLLECTIVE_AWAITED, _awaiting_work)

    def forget(self) -> None:
        """Drop the all-reduces that have been recorded so far."""
        self._tails = []

    def split_waiting(self, moments: list[Moment]) -> Routine:
        """Return the stack samples, split where communication or a wait for a rank starts or ends.

        A rank in a collective counts as waiting while any other rank is still working.
        """
        if self._recorder.team.size == 1:
            return moments
        places = [[(n, self._place(moment.place, n)) for n in _ticks(moment)] for moment in moments]
        working = [
            n
            for rank_places in places
            for n, place in rank_places
            if place.phase != "communication"
        ]
        everyone = yield from self._recorder.team.gather(working)
        return _cut(moments, places, set().union(*everyone))

    def _place(self, place: Place, tick: int) -> Place:
        """Relabel a sample's phase as communication if its clock tick is in an all-reduce.

        This applies to the all-reduce of gradients at the end of a backward pass.
        """
        at = tick * TICK_SECONDS
        latest = bisect.bisect(self._tails, (at, at)) - 1
        if place.phase == "backward" and latest >= 0 and at <= self._tails[latest][1]:
            return place._replace(phase="communication", within=GRADIENTS)
        return place

    def _before_backward(self, loss: Any) -> None:
        """With several ranks, hook the backward pass, to time the all-reduce at its end."""
        if self._recorder.team.size > 1:
            nodes = [tensor.grad_fn for tensor in tensors(loss)][:1]
            self._hooks = [node.register_prehook(self._on_first_node) for node in nodes if node]

    def _after_backward(self) -> None:
        """Record the time from the last gradient to the return of `backward`."""
        while self._hooks:
            self._hooks.pop().remove()
        if self._graph_ended is not None:
            self._tails.append((self._graph_ended, self._recorder.clock()))
            self._graph_ended = None

    def _on_first_node(self, gradients: Any) -> None:
        """As the backward pass starts, ask autograd to call `_on_end` after the last gradient."""
        import torch

        # Callbacks run in order when the graph is done, and DDP queues its own later than this.
        torch.autograd.Variable._execution_engine.queue_callback(self._on_end)  # noqa: SLF001

    def _on_end(self) -> None:
        """Note when the last gradient was computed."""
        self._graph_ended = self._recorder.clock()
        self._live.dataflow.note_end_of_graph()


def _awaiting_work(wait: Any, *arguments: Any, **options: Any) -> Any:
    """Call `Work.wait`. This wrapper exists to put a recognizable frame on the stack."""
    return wait(*arguments, **options)


def _ticks(moment: Moment) -> range:
    """Return the ticks of the shared clock that a sample covers."""
    first = round(moment.start / TICK_SECONDS) + 1
    return range(first, first + round(moment.seconds / TICK_SECONDS))


def _cut(
    moments: list[Moment], places: list[list[tuple[int, Place]]], working: set[int]
) -> list[Moment]:
    """Split stack samples into runs of clock ticks that have the same phase and source line.

    Communication becomes waiting at the ticks in `working`, when another rank was still busy.
    """

    def placed(sample: tuple[int, Place]) -> Place:
        """Return a clock tick's phase and line, marked as waiting if another rank was busy."""
        tick, place = sample
        is_waiting = place.phase == "communication" and tick in working
        return (
            place._replace(phase=WAITING, within="a wait for another rank") if is_waiting else place
        )

    parts = []
    for moment, rank_places in zip(moments, places):
        for place, run in itertools.groupby(rank_places, placed):
            ticks = [tick for tick, _ in run]
            start, seconds = (ticks[0] - 1) * TICK_SECONDS, len(ticks) * TICK_SECONDS
            parts.append(Moment(start, seconds, moment.step, place))
    return parts
