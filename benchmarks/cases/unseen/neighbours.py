"""Lay out points in two dimensions, by pulling neighbours together and pushing others apart.

After https://github.com/berenslab/contrastive-ne/issues/2.
"""

import torch
from torch import nn

torch.manual_seed(0)
BATCH, NEGATIVES = 1024, 5


def contrastive_loss(anchors: torch.Tensor, partners: torch.Tensor) -> torch.Tensor:
    everyone = torch.cat([anchors, partners])
    weights = torch.ones(BATCH, 2 * BATCH)
    chosen = torch.multinomial(weights, NEGATIVES)
    near = (anchors - partners).square().sum(1)
    far = (anchors[:, None] - everyone[chosen]).square().sum(2)
    return near.log1p().mean() + (1 / (far + 0.01)).log1p().sum(1).mean()


points = torch.randn(60_000, 50)
model = nn.Sequential(nn.Linear(50, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU())
model.append(nn.Linear(100, 2))
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(100):
    for rows in torch.randperm(len(points))[: 58 * BATCH].split(BATCH):
        neighbours = points[rows] + 0.1 * torch.randn(BATCH, 50)
        loss = contrastive_loss(model(points[rows]), model(neighbours))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(epoch, loss.item())
