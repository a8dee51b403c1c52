"""Assign the stack samples and the recorded torch calls to phases and source lines."""

import bisect
import linecache
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from slowbook.records.location import Location
from slowbook_diagnose.profile.inside.dataflow import DISPATCH_SECONDS, Dataflow, TorchCall
from slowbook_diagnose.profile.inside.phases import Phases, role
from slowbook_diagnose.profile.inside.sampler import Sample, Stack
from slowbook_diagnose.profile.inside.timeline import APART, Moment, Operation, Place, Timeline


class Placer:
    """Learns which stacks train, and then assigns samples and calls to phases and lines."""

    def __init__(
        self,
        samples: list[Sample],
        flow: Dataflow,
        validations: list[Any],
        has_loader: bool,
        has_updates: bool,
    ) -> None:
        self._flow, self._validations = flow, validations
        training_samples = [sample for sample in samples if not self.is_validating(sample.seen_at)]
        spine = [
            sample.stack
            for sample in training_samples
            if _has(sample.stack, "backward", "optimizer")
        ]
        spine += flow.backward_stacks
        # On a GPU, the samples may miss every backward pass and update.
        self.trains = bool(spine) or has_updates
        forward = [call.stack for call in flow.calls if call.backward_spans]
        if not forward:
            forward = [stack for stack, _ in flow.model_calls] if not self.trains else []
            modules = [
                sample
                for sample in training_samples
                if _has(sample.stack, "module") and not _has(sample.stack, "fetch")
            ]
            forward += [
                module.stack for module in modules if module.with_gradients or not self.trains
            ]
        forward = forward or [call.stack for call in flow.calls]  # work with no model at all
        repeats = [stack for stack, same_input in flow.model_calls if same_input]
        acting = {
            sample.stack
            for sample in training_samples
            if self.trains
            and not (has_loader or sample.with_gradients)
            and _has(sample.stack, "layer")
        }
        effects = {"optimizer": flow.update_stacks, "data": flow.input_stacks}
        self._phases = Phases(forward, spine, repeats, acting, effects, has_loader, self.trains)

    def is_validating(self, moment: float) -> bool:
        """Say whether the job was validating at this time."""
        place = bisect.bisect(self._validations, (moment, moment))
        return place > 0 and moment < self._validations[place - 1][1]

    def moments(self, samples: Iterable[Sample]) -> list[Moment]:
        """Return the stack samples with their phases and lines, without slowbook's own time."""
        placed = [
            Moment(s.start, s.seconds, s.step, self._place(s.stack, s.seen_at), s.page_faults)
            for s in samples
            # That is our time, and not the job's, unless it is spent waiting for a rank.
            if not _has(s.stack, "recording") or _has(s.stack, "communication")
        ]
        # A statement that validates or saves also gathers metrics or state, which belong with it.
        leading: dict[Location | None, Any] = defaultdict(Counter)
        for moment in placed:
            if (
                moment.place.phase in (*APART, "other")
                and moment.place.loop_line != moment.place.location
            ):
                leading[moment.place.loop_line][moment.place.phase] += moment.seconds
        for index, moment in enumerate(placed):
            seconds = leading[moment.place.loop_line]
            phase = max(APART, key=lambda name: seconds[name])
            if moment.place.phase == "other" and seconds[phase] > seconds["other"] / 2:
                placed[index] = moment._replace(place=moment.place._replace(phase=phase))
        return placed

    def operations(self, steps: int, pace: float) -> list[Operation]:
        """Total the recorded torch calls per step, by phase, source line and function name.

        Times are multiplied by `pace`, to match the speed of the timed steps.
        """
        groups: dict[tuple[Place, str], list[TorchCall]] = defaultdict(list)
        for call in self._flow.calls:
            groups[self._place(call.stack, call.at), call.name].append(call)
        operations, unread = [], self._flow.readers.unread()
        for (place, name), calls in groups.items():
            large = [
                s for call in calls if call.is_large for s in (call.span, *call.backward_spans)
            ]
            times = [
                sum(_length(call.span) for call in calls),
                sum(_length(span) for call in calls for span in call.backward_spans),
                sum(max(0.0, _length(span) - DISPATCH_SECONDS) for span in large),
                sum(_length(call.span) for call in calls if call in unread),
                min(call.zero_rows for call in calls) * sum(map(_length, large)),
            ]
            small = sum(not call.is_large for call in calls) / steps
            scaled = [pace * time_taken / steps for time_taken in times]
            operations.append(Operation(place, name, len(calls) / steps, small, *scaled))
        return [each for each in operations if each.place.phase not in (*APART, "unexplained")]

    def _place(self, stack: Stack, moment: float) -> Place:
        """Return the phase and source line of a call stack that was seen at time `moment`."""
        return self._phases.place(stack, self.is_validating(moment))


def sources(timeline: Timeline) -> dict[str, str]:
    """Return the text of each line in a timeline, by "path:line"."""
    places = {moment.place for moment in timeline.moments} | {
        operation.place for operation in timeline.operations
    }
    lines = {place.location for place in places}
    return {
        f"{at.path}:{at.line}": linecache.getline(at.path, at.line).strip() for at in lines if at
    }


def _has(stack: Stack, *roles: str) -> bool:
    """Say whether a call stack has a frame with any of the roles, such as "backward" or "fetch"."""
    return any(role(code) in roles for code, _ in stack)


def _length(span: tuple[float, float]) -> float:
    """Return the length of an interval of time."""
    return span[1] - span[0]
