"""Train a critic on episodes from a replay buffer, which fills as the training goes on.

After https://github.com/TianhongDai/hindsight-experience-replay/issues/1.
"""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
random = np.random.default_rng(0)
LENGTH, WIDTHS = 50, {"state": 25, "goal": 3, "action": 4}


class Buffer:
    def __init__(self, capacity: int) -> None:
        self.arrays = {name: np.empty((capacity, LENGTH, n)) for name, n in WIDTHS.items()}
        self.size = 0

    def store(self, count: int) -> None:
        for name, array in self.arrays.items():
            array[self.size : self.size + count] = random.normal(size=(count, LENGTH, WIDTHS[name]))
        self.size += count

    def sample(self, count: int) -> torch.Tensor:
        filled = [array[: self.size].copy() for array in self.arrays.values()]
        episodes, times = random.integers(self.size, size=count), random.integers(50, size=count)
        return torch.tensor(np.hstack([array[episodes, times] for array in filled])).float()


critic = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
critic.append(nn.Linear(256, 1))
optimizer = torch.optim.Adam(critic.parameters())
buffer = Buffer(20_000)
buffer.store(2000)
for cycle in range(300):
    buffer.store(16)
    for _ in range(40):
        batch = buffer.sample(256)
        reward = -(batch[:, :3] - batch[:, 25:28]).norm(dim=1, keepdim=True)
        loss = nn.functional.mse_loss(critic(batch), reward)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(cycle, loss.item())
