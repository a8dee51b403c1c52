"""The cause is `small_operators`: a recurrent cell is stepped from Python."""

import torch
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
cell = nn.GRUCell(16, 64).to(device)
optimizer = torch.optim.SGD(cell.parameters(), 0.01)
series = torch.randn(200, 32, 16, device=device)
for _ in range(100_000):
    state = torch.zeros(32, 64, device=device)
    for reading in series:
        state = cell(reading, state)
    optimizer.zero_grad()
    state.square().mean().backward()
    optimizer.step()
