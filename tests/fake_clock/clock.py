"""A clock that moves only when a job says that it has spent time.

A loader's worker moves its own copy, so what it spends costs the training process nothing.
"""

import signal

_now = 0.0


def read():
    return _now


def spend(seconds):
    global _now
    _now += seconds
    # If stacks are being sampled, have this one seen.
    if callable(signal.getsignal(signal.SIGURG)):
        signal.raise_signal(signal.SIGURG)


# As a library's code, its time is charged to the line that calls it.
spend.__code__ = spend.__code__.replace(co_filename="/site-packages/clock.py")


def meet():
    """Stand in for a collective's wait: every rank's clock moves on to the latest one's."""
    import torch

    latest = torch.tensor(_now, dtype=torch.float64)
    torch.distributed.all_reduce(latest, torch.distributed.ReduceOp.MAX)
    spend(latest.item() - _now)
    spend(0.004)


meet.__code__ = meet.__code__.replace(
    co_filename="/site-packages/torch/distributed/distributed_c10d.py"
)
