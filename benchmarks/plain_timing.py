"""Time copies of a script against one another, with no part of slowbook. Used by patches.py."""

import json
import multiprocessing
import os
import random
import runpy
import statistics
import sys
import time
from typing import Any

import numpy as np
import torch
import torch._dynamo  # noqa: F401 - once, for all the forks
from torch.optim.optimizer import register_optimizer_step_post_hook

WARMUP_STEPS, SECONDS, LOSSES = 4, 1.5, 4


def run(folder: str, script: str, flags: list[str], answer: Any) -> None:
    """A step ends at each update, or else at each call of the first module that has weights."""
    ends: list[float] = []
    losses: list[float] = []
    first: list[Any] = []
    backward, pid = torch.Tensor.backward, os.getpid()

    def end_step(*_: Any) -> None:
        ends.append(time.perf_counter())
        timed = ends[WARMUP_STEPS:]
        if len(timed) > 12 and timed[-1] - timed[0] > SECONDS and os.getpid() == pid:
            answer.send(((timed[-1] - timed[0]) / (len(timed) - 1), losses[:LOSSES]))
            for child in multiprocessing.active_children():
                child.terminate()
            os._exit(0)

    def on_backward(loss: Any, *arguments: Any, **options: Any) -> None:
        hook.remove()
        losses.extend([loss.item()] if len(losses) < LOSSES else [])
        backward(loss, *arguments, **options)

    def on_module(module: Any, *_: Any) -> None:
        first[:] = first or [module]
        if module is first[0] and not torch.is_grad_enabled():
            end_step()

    hook = torch.nn.modules.module.register_module_forward_pre_hook(on_module)
    register_optimizer_step_post_hook(end_step)
    torch.Tensor.backward = on_backward
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.argv = [script, *flags]
    runpy.run_path(script, run_name="__main__")


def forked(folder: str, script: str, flags: list[str]) -> tuple[float, list[float]]:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=run, args=(folder, script, flags, theirs))
    process.start()
    process.join()
    return ours.recv() if ours.poll() else (float("nan"), [])


if __name__ == "__main__":
    name, flags_by_folder, pairs = json.loads(sys.argv[1])
    rounds = [
        {folder: forked(folder, name, flags) for folder, flags in flags_by_folder.items()}
        for _ in range(pairs)
    ]
    found = {}
    for folder in flags_by_folder.keys() - {"."}:
        found[f"{folder}_gain"] = statistics.median(r["."][0] / r[folder][0] for r in rounds)
        both = zip(rounds[0]["."][1], rounds[0][folder][1], strict=False)
        found[f"{folder}_loss_error"] = max((abs(b / a - 1) for a, b in both), default=0.0)
    print(json.dumps(found))
