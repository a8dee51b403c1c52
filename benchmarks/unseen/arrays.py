"""Classify images that are stored as one array each.

After https://github.com/open-mmlab/mmpretrain/issues/1099.
"""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
Path("arrays").mkdir(exist_ok=True)
for number, pixels in enumerate(np.random.default_rng(0).random((1500, 3, 32, 32))):
    np.save(f"arrays/{number}.npy", pixels)


class Arrays:
    def __len__(self) -> int:
        return 1500

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = torch.from_numpy(np.load(f"arrays/{index}.npy")).float()
        return (image.flip(-1) if torch.rand(()) < 0.5 else image), index % 10


model = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(Arrays(), batch_size=64, shuffle=True)
for _ in range(500):
    for images, labels in loader:
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
