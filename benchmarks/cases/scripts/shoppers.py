"""Predict a purchase from the pages that a shopper has seen.

After https://github.com/facebookresearch/tbsm/pull/1.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Shopper(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.page = nn.Sequential(
            nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16)
        )
        self.head = nn.Linear(16, 1)

    def forward(self, visits: torch.Tensor) -> torch.Tensor:
        states = []
        for moment in range(visits.shape[1]):
            states.append(self.page(visits[:, moment]))
        history = torch.stack(states, 1)
        attention = (history @ history[:, -1:].mT).softmax(1)
        return self.head((attention * history).sum(1))


torch.manual_seed(0)
model = Shopper()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
shoppers = TensorDataset(torch.randn(4000, 200, 8), torch.rand(4000, 1).round())
for epoch in range(1000):
    for visits, bought in DataLoader(shoppers, batch_size=16, shuffle=True):
        loss = nn.functional.binary_cross_entropy_with_logits(model(visits), bought)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(epoch, loss.item())
