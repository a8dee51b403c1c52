"""Workloads whose differences are counted work."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

SIDE = 192
Workload = tuple[Any, Callable[[Any], None]]


def multiply(device: str, repeats: int) -> Callable[[Any], None]:
    torch.set_num_threads(1)
    matrix = torch.randn(SIDE, SIDE, device=device)
    product = torch.empty_like(matrix)

    def step(batch: Any) -> None:
        for _ in range(repeats):
            torch.mm(matrix, matrix, out=product)

    return step


def counted(device: str, repeats: int = 50) -> Workload:
    return itertools.repeat(None), multiply(device, repeats)


def rare_cost(device: str, extra: int = 0) -> Workload:
    """Every 50th step does `extra` more products: 250 make the whole 10% longer."""
    usual, rare = multiply(device, 50), multiply(device, extra)

    def step(number: int) -> None:
        usual(None)
        if number % 50 == 49:
            rare(None)

    return itertools.count(), step


class Batches(Dataset):
    def __init__(self, length: int, products: int, latency: float) -> None:
        self.length, self.work, self.latency = length, multiply("cpu", products), latency

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> torch.Tensor:
        self.work(None)
        if self.latency:
            time.sleep(self.latency)  # stands for slow storage
        return torch.tensor(index)


def loaded(
    device: str,
    workers: int = 0,
    products: int = 0,
    latency: float = 0.0,
    depth: int = 2,
    length: int = 10**6,
    start_products: int = 0,
    persistent: bool = False,
) -> Workload:
    starting = {"worker_init_fn": multiply("cpu", start_products), "persistent_workers": persistent}
    options = {"num_workers": workers, "prefetch_factor": depth, **starting} if workers else {}
    loader = DataLoader(Batches(length, products, latency), batch_size=None, **options)
    return loader, multiply(device, 50)
