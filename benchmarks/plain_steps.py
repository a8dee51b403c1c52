"""Time a script's backward passes, with no part of slowbook.

plain_steps.py WARMUP STEPS SCRIPT [ARGUMENT...]
"""

import functools
import multiprocessing
import os
import runpy
import sys
import time
from typing import Any

WARMUP, STEPS = map(int, sys.argv[1:3])
ends: list[float] = []


def end_step(backward: Any, *arguments: Any, **options: Any) -> None:
    backward(*arguments, **options)
    ends.append(time.perf_counter())
    if len(ends) > WARMUP + STEPS:
        print(f"seconds a step: {(ends[-1] - ends[WARMUP]) / STEPS}", flush=True)
        for child in multiprocessing.active_children():
            child.kill()
        os._exit(0)


class Hooking:
    """Waits for the script to import torch, since it may set variables before that."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> None:
        if name == "torch.optim.adam":
            autograd: Any = sys.modules["torch.autograd"]
            autograd.backward = functools.partial(end_step, autograd.backward)


if __name__ == "__main__":
    sys.meta_path.insert(0, Hooking)
    sys.argv = sys.argv[3:]
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
