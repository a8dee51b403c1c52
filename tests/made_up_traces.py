"""Write a profiler's trace by hand. Times are in milliseconds, from the start of each step."""

import json
from pathlib import Path

MAIN, AUTOGRAD = 1, 2


class MadeUpTrace:
    def __init__(self, step_ms=100, steps=3, rank=None):
        self.step_ms, self.steps, self.events = step_ms, steps, []
        self.facts = {"deviceProperties": [{"id": 0, "name": "A card", "computeMajor": 8}]}
        if rank is not None:
            self.facts["distributedInfo"] = {"rank": rank, "world_size": 2}
        self.add("user_annotation", "ProfilerStep#1", 0, step_ms)

    def add(self, category, name, start, end, thread=MAIN, **arguments):
        self.events.append((category, name, start, end, thread, arguments))
        return self

    def frame(self, name, start, end):
        return self.add("python_function", name, start, end)

    def wait(self, operator, start, end, call="cudaStreamSynchronize"):
        return self.add("cpu_op", operator, start, end).add("cuda_runtime", call, start, end)

    def kernel(self, operator, launched, start, end, name="gemm", thread=MAIN, **arguments):
        link = {"correlation": len(self.events)}
        is_a_copy = name.startswith("Memcpy")
        call, until = (
            ("cudaMemcpyAsync", end) if is_a_copy else ("cudaLaunchKernel", launched + 0.01)
        )
        self.add("cpu_op", operator, launched, until + 0.01, thread, **arguments)
        self.add("cuda_runtime", call, launched, until, thread, **link)
        return self.add("gpu_memcpy" if is_a_copy else "kernel", name, start, end, 7, **link)

    def write(self, name="trace.json"):
        events = []
        for step in range(self.steps):
            for category, title, start, end, thread, given in self.events:
                moved = {n: v + 9999 * step for n, v in given.items() if n != "Fwd thread id"}
                event = {"ph": "X", "cat": category, "name": title, "args": given | moved}
                event |= {"ts": 1000 * (start + step * self.step_ms), "dur": 1000 * (end - start)}
                events.append(event | {"pid": 0 if thread == 7 else MAIN, "tid": thread})
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(json.dumps(self.facts | {"traceEvents": events}, indent=1))
        return name
