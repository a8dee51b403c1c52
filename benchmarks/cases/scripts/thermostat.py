"""Learn to hold many rooms at one temperature, by policy gradient.

After https://github.com/DLR-RM/stable-baselines3/issues/618.
"""

import copy
from typing import Any

import torch
from torch import nn


class Rooms:
    def __init__(self, count: int) -> None:
        self.heat = torch.randn(count, 8)
        self.details = [
            {"room": room, "tariffs": [{"hour": h, "price": 0.2} for h in range(24)]}
            for room in range(count)
        ]

    def step(self, action: torch.Tensor) -> tuple[torch.Tensor, list[Any]]:
        self.heat = 0.9 * self.heat + 0.2 * (action[:, None] - 1) + 0.05 * torch.randn(8)
        reward = -self.heat.square().mean(1)
        return reward, copy.deepcopy(self.details)


rooms = Rooms(128)
policy = nn.Sequential(
    nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 3)
)
optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
for update in range(100_000):
    terms = []
    for _ in range(4):
        choice = torch.distributions.Categorical(logits=policy(rooms.heat))
        action = choice.sample()
        reward, details = rooms.step(action)
        terms.append(-choice.log_prob(action) * (reward - reward.mean()))
    optimizer.zero_grad()
    torch.stack(terms).mean().backward()
    optimizer.step()
    if update % 500 == 0:
        print(update, len(details), reward.mean().item())
