"""Measure what the job's own calls of `gc.collect()` free."""

import gc
import sys
from typing import Any

from ....worker import patching, stacks
from .ledger import Ledger


class Garbage:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self.most_bytes = ledger, 0
        patching.wrap("gc:collect", self._collecting)

    def _collecting(self, collect: Any, *arguments: Any, **options: Any) -> int:
        # The first calls also free what the start-up has left.
        if self._ledger.steps_run > 1 and stacks.is_users(sys._getframe(2).f_code):
            with self._ledger.ours():
                self.most_bytes = max(self.most_bytes, _bytes_in_cycles(collect))
        return collect(*arguments, **options)


def _bytes_in_cycles(collect: Any) -> int:
    flags, known = gc.get_debug(), len(gc.garbage)
    gc.set_debug(flags | gc.DEBUG_SAVEALL)
    collect()
    gc.set_debug(flags)
    found, gc.garbage[known:] = gc.garbage[known:], []
    # Arrays and bytes are not tracked themselves, so they are found through what holds them.
    held = [each for each in gc.get_referents(*found) if not gc.is_tracked(each)]
    sizes = {id(each): _bytes_of(each) for each in found + held}
    return sum(sizes.values())


def _bytes_of(value: Any) -> int:
    if isinstance(value, (bytes, bytearray)):
        return len(value)
    is_a_tensor = issubclass(type(value), sys.modules["torch"].Tensor)
    if is_a_tensor or type(value).__name__ == "ndarray":
        return value.numel() * value.element_size() if is_a_tensor else value.nbytes
    return 0
