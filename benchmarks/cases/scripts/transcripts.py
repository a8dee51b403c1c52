"""Assign the molecules in tiles of tissue to their cells.

After https://github.com/dpeerlab/segger/issues/46.
"""

import gc
from collections.abc import Iterator

import torch
from torch import nn


def tiles(count: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    molecules, cells = torch.randn(8, 3000, 32), torch.randn(8, 100, 32)
    for index in range(count):
        yield molecules[index % 8], cells[index % 8]


class Assigner:
    def __init__(self) -> None:
        self.encoder = nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 256)).eval()
        self.counts = torch.zeros(100, dtype=torch.long)

    @torch.no_grad()
    def run(self, count: int) -> None:
        for index, (molecules, cells) in enumerate(tiles(count)):
            affinity = self.encoder(molecules) @ self.encoder(cells).T
            self.counts += affinity.argmax(1).bincount(minlength=100)
            del affinity
            if index % 3 == 0:
                gc.collect()


if __name__ == "__main__":
    assigner = Assigner()
    assigner.run(50_000)
    print(assigner.counts.tolist())
