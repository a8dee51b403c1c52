"""The cause is `sync`: the loop reads every gradient's norm, one at a time."""

import torch
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
layers = [nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(24)]
model = nn.Sequential(*layers).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
rows = torch.randn(256, 1024, device=device)
for _ in range(100_000):
    optimizer.zero_grad()
    (model(rows) - rows).square().mean().backward()
    largest = max(weight.grad.norm().item() for weight in model.parameters())
    optimizer.step()
print(largest)
