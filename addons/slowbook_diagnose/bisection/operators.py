"""Find the operator that got slower between two releases, and write a script that calls it."""

import pandas as pd

from slowbook.book import experiments
from slowbook_diagnose.bisection.search import WARMUP_STEPS, VersionSearch

MOST_PROFILED_STEPS, MOST_CALLS = 30, 12
SCRIPT = """import time

import torch

CALLS, STEPS = {distinct}, {steps}


def build(device):
    def tensor(shape, strides, dtype, low=None, high=None):
        count = 1 + sum((n - 1) * s for n, s in zip(shape, strides)) if all(shape) else 0
        values = torch.rand(count) if low is None else torch.randint(low, high + 1, (count,))
        return values.to(device, dtype).as_strided(shape, strides)

    def call(*args, **kwargs):
        return lambda: torch.ops.{operator}(*args, **kwargs)

    torch.set_num_threads({threads})
    torch.backends.cudnn.benchmark = {autotune}
    calls = [
{lines}
    ]
    return calls, lambda operator: operator()


if __name__ == "__main__":
    calls, step = build({device!r})
    began = time.perf_counter()
    for number in range(STEPS):
        step(calls[number % CALLS])
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    print(torch.__version__, 1000 * (time.perf_counter() - began) / STEPS, "ms a call")
"""


class SlowOperator:
    """The torch operator that slowed down most between two releases, found by profiling both."""

    def __init__(self, search: VersionSearch) -> None:
        pair, steps = search.pair, min(MOST_PROFILED_STEPS, search.pair_steps)
        labels = [arm.label for arm in pair]
        passes: dict = {"steps": steps, "warmup": WARMUP_STEPS}
        self.profile = experiments.profile(*pair, name="the final pair's kernels", **passes)
        self.called_as = str(_added_seconds(self.profile.frame, ["within"], labels).idxmax())

        calls = experiments.profile(
            *pair, name="the final pair's calls", calls=True, **passes
        ).frame
        added = _added_seconds(calls, ["name", "shapes", "arguments"], labels).reset_index()
        self._name = added.groupby("name").added_seconds.sum().idxmax()
        self.calls = added[added.name == self._name].nlargest(MOST_CALLS, "added_seconds")
        operator_calls = calls[(calls.arm == labels[1]) & (calls.name == self._name)]
        # Shapes repeat as often as they did in the workload, since a first call may cost more.
        self.steps = round(
            len(self.calls) * len(operator_calls) / operator_calls.arguments.nunique()
        )

    def script(self, device: str) -> str:
        """Return the source of a stand-alone script that repeats the operator's slowest calls."""
        build = self.profile.builds.iloc[-1]
        return SCRIPT.format(
            distinct=len(self.calls),
            steps=self.steps,
            operator=self._name,
            threads=build.threads,
            autotune=build.cudnn_benchmark,
            lines="\n".join(f"        call({arguments})," for arguments in self.calls.arguments),
            device=device,
        )


def _added_seconds(frame: pd.DataFrame, by: list[str], labels: list[str]) -> pd.Series:
    """Return how much more time the second variant takes than the first, for each group."""
    times = frame.pivot_table("seconds", by, "arm", "sum").fillna(0)
    return (times[labels[1]] - times[labels[0]]).rename("added_seconds")
