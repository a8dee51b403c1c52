"""Locate a road sign in a small picture.

After https://github.com/eriklindernoren/PyTorch-YOLOv3/issues/173.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 200
INTERVAL = 1

torch.manual_seed(0)
backbone = nn.Sequential(
    nn.Conv2d(3, 32, 3, 2, 1),
    nn.ReLU(),
    nn.Conv2d(32, 64, 3, 2, 1),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(4096, 1536),
    nn.ReLU(),
).requires_grad_(False)
head = nn.Sequential(nn.Linear(1536, 256), nn.ReLU(), nn.Linear(256, 4))
model = nn.Sequential(backbone, head)
optimizer = torch.optim.SGD(head.parameters(), lr=0.01, momentum=0.9)
roads = TensorDataset(torch.rand(8000, 3, 32, 32), torch.rand(8000, 4))
loader = DataLoader(roads, batch_size=16, shuffle=True)
for epoch in range(EPOCHS):
    for pictures, corners in loader:
        loss = nn.functional.smooth_l1_loss(model(pictures), corners)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if epoch % INTERVAL == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, "signs.pt")
    print(epoch, loss.item())
