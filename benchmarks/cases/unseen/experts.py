"""Train many small experts, a few at a time, against a copy that holds the previous weights.

After https://github.com/pytorch/pytorch/issues/61398.
"""

import copy

import torch
from torch import nn

torch.manual_seed(0)
experts = nn.ModuleList(
    nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)) for _ in range(300)
)
previous = copy.deepcopy(experts).requires_grad_(False)
optimizer = torch.optim.SGD(experts.parameters(), lr=0.01)
for step in range(4000):
    inputs, chosen = torch.randn(128, 32), torch.randperm(300)[:8].tolist()
    now = torch.cat([experts[number](inputs) for number in chosen], 1)
    before = torch.cat([previous[number](inputs) for number in chosen], 1)
    loss = (now - inputs[:, :1].sin()).square().mean() + (now - before).square().mean()
    optimizer.zero_grad()
    loss.backward()
    previous.load_state_dict(experts.state_dict())
    optimizer.step()
    if step % 200 == 0:
        print(step, loss.item())
