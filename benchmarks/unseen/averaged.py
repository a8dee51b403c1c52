"""Train a deep forecaster, and keep a moving average of its weights.

After https://github.com/ecmwf/WeatherGenerator/issues/2520.
"""

import copy

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(96, 96), nn.LayerNorm(96)) for _ in range(24)))
average = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)


@torch.no_grad()
def update_average(rate: float) -> None:
    for name, kept in average.named_parameters():
        kept.lerp_(model.state_dict()[name], rate)


for _ in range(20_000):
    weather = torch.randn(128, 96)
    loss = nn.functional.mse_loss(model(weather), weather.roll(1, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    update_average(0.001)
