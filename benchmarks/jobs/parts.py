"""Models, data and a training step, from which the jobs with planted causes are put together."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

Workload = tuple[Any, Callable[[Any], None]]


class Rows(Dataset):
    """Each sample is what `make` returns for its index, with that index."""

    def __init__(self, length: int, make: Callable[[int], Any]) -> None:
        self.length, self.make = length, make

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.make(index), index


def in_memory(*shape: int) -> Callable[[int], torch.Tensor]:
    stored = torch.randn(64, *shape)
    return lambda index: stored[index % 64]


def picture(side: int, kind: str) -> bytes:
    file = io.BytesIO()
    noise = np.random.default_rng(0).integers(256, size=(side // 4, side // 4, 3), dtype="u1")
    Image.fromarray(noise).resize((side, side)).save(file, kind)
    return file.getvalue()


def perceptron(inputs: int, width: int) -> nn.Module:
    layers = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(width, 10))


def convolutions(width: int, depth: int = 2, dimensions: int = 2) -> nn.Module:
    layer, pool = {1: (nn.Conv1d, nn.AdaptiveAvgPool1d), 2: (nn.Conv2d, nn.AdaptiveAvgPool2d)}[
        dimensions
    ]
    channels = [3, *(width + n for n in range(depth))]
    pairs = zip(channels, channels[1:], strict=False)
    layers = [part for a, b in pairs for part in (layer(a, b, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*layers, pool(1), nn.Flatten(), nn.Linear(channels[-1], 10))


def training(model: Any, data: Any, by_hand: dict[str, Any], **usual: Any) -> Workload:
    """`usual` is what the job chose, and `by_hand` a fix as its user would type it in."""
    options = {"threads": 1, "batch_size": 16} | usual | by_hand
    torch.set_num_threads(options.pop("threads"))
    if not options.get("num_workers"):
        options = {
            n: v for n, v in options.items() if n not in ("persistent_workers", "prefetch_factor")
        }
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(batch: Any) -> None:
        inputs, indices = batch
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), indices % 10).backward()
        optimizer.step()

    return DataLoader(data, **options), step
