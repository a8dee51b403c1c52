"""Learn a model of the dynamics from slices of stored episodes.

After https://github.com/pytorch/rl/issues/2669.
"""

import torch
from torch import nn

torch.manual_seed(0)


class Buffer:
    def __init__(self, size: int) -> None:
        self.states = torch.randn(size, 8)
        self.episodes = torch.arange(size) // 200

    def sample(self, count: int, length: int) -> torch.Tensor:
        ends = (self.episodes[1:] != self.episodes[:-1]).nonzero()[:, 0]
        last = ends[torch.randint(len(ends), (count,))] - torch.randint(150, (count,))
        return self.states[last[:, None] + torch.arange(-length, 0)]


buffer = Buffer(5_000_000)
model = nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(50_000):
    states = buffer.sample(32, 16)
    loss = nn.functional.mse_loss(model(states[:, :-1]), states[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
