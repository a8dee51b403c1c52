"""Forecast the tide with a gated recurrent network.

After https://discuss.pytorch.org/t/how-to-speed-up-for-loop-in-customized-rnn/1012.
"""

import torch
from torch import nn


class Forecaster(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.gate = nn.Linear(width + 1, width)
        self.proposal = nn.Linear(width + 1, width)
        self.output = nn.Linear(width, 1)

    def forward(self, levels: torch.Tensor) -> torch.Tensor:
        state = torch.zeros(len(levels), self.width)
        for level in levels.unbind(1):
            both = torch.cat([level, state], 1)
            gate = (self.gate(both) + 3).sigmoid()
            state = gate * state + (1 - gate) * self.proposal(both).tanh()
        return self.output(state)


def observe(count: int, hours: int) -> torch.Tensor:
    phase = torch.rand(count, 1) * 6.28 + torch.arange(hours) * 0.506
    return (phase.sin() + 0.3 * (0.52 * phase).sin())[..., None]


if __name__ == "__main__":
    model = Forecaster(16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for _ in range(100_000):
        series = observe(8, 201)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(series[:, :-1]), series[:, -1]).backward()
        optimizer.step()
