"""Reading 10,000 small files under each level of the sandbox, against the same with none."""

import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from slowbook.worker.process import scratch
from slowbook_sandbox import inside

FILES, PAIRS, PASSES = 10_000, 9, 5


def read_on_demand(how: str, level: str) -> None:
    from PIL import Image

    if level != "none" and inside.Sandbox([]).level != level:
        sys.exit(f"This machine does not allow {level}.")
    paths = [f"data/{number % 10}/{number}.jpg" for number in range(FILES)]
    print("ready", flush=True)
    for line in sys.stdin:
        began = time.perf_counter()
        for path in paths[int(line) :][: FILES // 20]:
            with open(path, "rb") as file:
                file.read() if how == "read" else Image.open(file).convert("RGB")
        print(time.perf_counter() - began, flush=True)


def one_pair(how: str, level: str) -> tuple[list[float], list[float]]:
    """Return each pass's seconds, without and with the sandbox. The two are interleaved."""
    own = os.path.abspath("scratch")
    with ExitStack() as stack:
        stack.callback(scratch.remove, own)
        env = os.environ | {inside.VARIABLE: level, scratch.VARIABLE: own}
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        commands = [[sys.executable, __file__, how, each] for each in ("none", level)]
        readers: Any = [
            stack.enter_context(subprocess.Popen(c, env=env, **pipes)) for c in commands
        ]
        for reader in readers:
            reader.stdout.readline()
        seconds = [0.0] * PASSES, [0.0] * PASSES
        for number in range(PASSES if how == "read" else 2):
            for first in range(0, FILES, FILES // 20):
                for side in random.sample([0, 1], 2):
                    print(first, file=readers[side].stdin, flush=True)
                    seconds[side][number] += float(readers[side].stdout.readline())
    return seconds


def measure(how: str, level: str) -> dict[str, float | None]:
    from PIL import Image

    from slowbook.measure.statistics import estimate

    Image.effect_noise((32, 32), 60).convert("RGB").save("one.jpg")
    for number in range(FILES):
        Path(f"data/{number % 10}").mkdir(parents=True, exist_ok=True)
        Path(f"data/{number % 10}/{number}.jpg").write_bytes(Path("one.jpg").read_bytes())
    plain, sandboxed = zip(*(one_pair(how, level) for _ in range(PAIRS)), strict=True)
    first = estimate([each[0] for each in plain], [each[0] for each in sandboxed])
    later = estimate([sum(each[1:]) for each in plain], [sum(each[1:]) for each in sandboxed])
    return {
        "plain_seconds": min(each[0] for each in plain),
        **{f"first_{name}": getattr(first, name) for name in ("time_ratio", "low", "high")},
        **{f"later_{name}": getattr(later, name) for name in ("time_ratio", "low", "high")},
    }


if __name__ == "__main__" and sys.argv[1:]:
    read_on_demand(*sys.argv[1:])
elif __name__ == "__main__":
    import harness

    cases = [{"how": how, "level": level} for how in ("read", "decode") for level in inside.LEVELS]
    print(harness.record("sandboxed_reads", cases, measure).round(3).to_string())
