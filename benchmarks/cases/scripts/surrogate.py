"""Fit a network to a simulation of heat spreading along a rod.

After https://github.com/pytorch/pytorch/pull/123074.
"""

import torch
from torch import nn

CELLS = 1024


def simulate(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    start = torch.randn(count, CELLS)
    damping = (-1e-3 * torch.arange(CELLS // 2 + 1) ** 2).exp().clamp(min=1e-6)
    return start, torch.fft.irfft(torch.fft.rfft(start) * damping)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(CELLS, 3 * CELLS)
        self.down = nn.Linear(3 * CELLS, CELLS)

    def forward(self, heat: torch.Tensor) -> torch.Tensor:
        return heat + self.down(self.up(heat).tanh())


network = Block()
optimizer = torch.optim.Adam(network.parameters(), lr=1e-4)
for step in range(100_000):
    before, after = simulate(4)
    loss = (network(before) - after).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 500 == 0:
        print(f"step {step}: {loss.item():.4f}")
