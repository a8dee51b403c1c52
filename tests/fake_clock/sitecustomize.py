"""On PYTHONPATH, this gives every slowbook worker the fake clock, and no other process."""

import ctypes
import sys
import time

if any(word.endswith("worker/__main__.py") for word in sys.orig_argv):
    import clock

    time.perf_counter = clock.read
    # `spend` raises the sampler's signal. One from a real timer could interrupt its handler.
    ctypes.PyDLL.timer_settime = lambda *arguments: 0
