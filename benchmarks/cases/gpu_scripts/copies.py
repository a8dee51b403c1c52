"""The cause is `transfer`: large batches are copied from memory that is not pinned."""

import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
clips = [torch.randn(64, 3, 256, 256) for _ in range(8)]
model = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for batch in DataLoader(clips * 10_000, batch_size=None):
    optimizer.zero_grad()
    model(batch.to(device)).square().mean().backward()
    optimizer.step()
