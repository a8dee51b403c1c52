"""Started by mp.spawn. With an argument, the last rank collects garbage in every other step."""

import gc
import os
import sys

import torch

import network


def work(rank: int, collects: bool) -> None:
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355", RANK=str(rank), WORLD_SIZE="2")
    _, model, optimizer = network.begin()
    for step in range(5000):
        network.train(model, optimizer, *network.batch())
        if collects and rank == 1 and step % 2:
            gc.collect()  # planted on rank 1


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, args=(len(sys.argv) > 1,), nprocs=2)
