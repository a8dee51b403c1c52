"""Learn to cross a grid by Q-learning from replayed moves.

After https://github.com/pfnet/pfrl/issues/189.
"""

import random
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import nn


class Grid:
    def __init__(self) -> None:
        self.cell = 0

    def look(self) -> np.ndarray:
        return (np.arange(1024) == self.cell).astype(np.float32)

    def move(self, action: int) -> float:
        self.cell = (self.cell + (1, -1, 32, -32)[action]) % 1024
        return float(self.cell == 528)


grid = Grid()
memory: deque[Any] = deque(maxlen=5000)
values = nn.Sequential(nn.Linear(1024, 256), nn.ReLU(), nn.Linear(256, 4))
optimizer = torch.optim.SGD(values.parameters(), lr=0.01)
for _ in range(200_000):
    seen, action = grid.look(), random.randrange(4)
    memory.append((seen, action, grid.move(action), grid.look()))
    if len(memory) < 128:
        continue
    moves = random.sample(memory, 128)
    before = torch.tensor([m[0] for m in moves])
    after = torch.tensor([m[3] for m in moves])
    with torch.no_grad():
        target = torch.tensor([m[2] for m in moves]) + 0.95 * values(after).amax(1)
    chosen = values(before)[range(128), [m[1] for m in moves]]
    optimizer.zero_grad()
    nn.functional.smooth_l1_loss(chosen, target).backward()
    optimizer.step()
