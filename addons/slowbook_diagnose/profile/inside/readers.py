"""Note which torch call reads which call's result, to find the results that nothing uses."""

import weakref
from collections import defaultdict
from typing import Any


class Readers:
    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, Any]] = {}  # by a tensor's id: a weak reference, its call
        self._sources: dict[Any, list[Any]] = defaultdict(list)
        self._calls: list[Any] = []
        self._needed: list[Any] = []

    def note(self, call: Any, given: list[Any], results: list[Any], has_effects: bool) -> None:
        """Record a torch call's input and result tensors, to find unused results later.

        A call with side effects, or with no results, marks its inputs as needed.
        """
        known = (self._made.get(id(tensor), (bool, None)) + (tensor,) for tensor in given)
        sources = [maker for reference, maker, tensor in known if reference() is tensor]
        if has_effects or not results:
            self._needed += sources
            return
        self._calls.append(call)
        self._sources[call] = sources
        self._made.update({id(result): (weakref.ref(result), call) for result in results})

    def end(self) -> None:
        """Mark the results that the job still holds as needed, since it may yet read them."""
        self._needed += [call for reference, call in self._made.values() if reference() is not None]
        self._made = {}

    def unread(self) -> set[Any]:
        """Return the calls whose results reach neither the loss nor any side effect."""
        waiting, needed = [*self._needed, *(c for c in self._calls if c.backward_spans)], set()
        while waiting:
            call = waiting.pop()
            if call not in needed:
                needed.add(call)
                waiting += self._sources[call]
        return set(self._calls) - needed
