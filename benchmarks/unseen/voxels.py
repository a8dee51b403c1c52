"""Classify small volumes, with a sinusoidal encoding of each voxel's position.

After https://github.com/tatp22/multidim-positional-encoding/pull/19.
"""

import torch
from torch import nn

torch.manual_seed(0)


class Positions(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.rates = 10_000 ** -torch.linspace(0, 1, channels // 6)

    def forward(self, volume: torch.Tensor) -> torch.Tensor:
        axes = [torch.arange(float(size)) for size in volume.shape[1:4]]
        angles = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)[..., None] * self.rates
        table = torch.cat([angles.sin(), angles.cos()], -1).flatten(-2)
        return table[None].repeat(len(volume), 1, 1, 1, 1)


positions = Positions(48)
head = nn.Sequential(nn.Linear(48, 16), nn.ReLU(), nn.Linear(16, 1))
optimizer = torch.optim.SGD(head.parameters(), lr=0.01)
volumes = torch.randn(8, 32, 32, 32, 48)
for step in range(20_000):
    volume = volumes[step % 8][None]
    loss = (head(volume + positions(volume)).mean() - step % 2) ** 2
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
