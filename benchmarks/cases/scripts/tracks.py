"""Predict the next position of a point followed through a clip.

After https://github.com/aharley/pips/issues/17.
"""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Clips(Dataset):
    def __init__(self, count: int, attempts: int = 30_000) -> None:
        self.rng = np.random.default_rng(0)
        self.motion = np.where(np.arange(count) % 250 == 100, 3.0, 0.02)
        self.attempts = attempts

    def __len__(self) -> int:
        return len(self.motion)

    def __getitem__(self, index: int) -> torch.Tensor:
        for _ in range(self.attempts):
            path = self.rng.normal(0, self.motion[index], (33, 2)).cumsum(0)
            if np.abs(path).max() < 1:
                break
        return torch.from_numpy(path.clip(-1, 1)).float()


model = nn.Sequential(
    nn.Conv1d(2, 192, 3, padding=1),
    nn.GELU(),
    nn.Conv1d(192, 192, 3, padding=1),
    nn.GELU(),
    nn.Flatten(),
    nn.Linear(192 * 32, 2),
)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for step, paths in enumerate(DataLoader(Clips(1_000_000), batch_size=16)):
    loss = (model(paths[:, :-1].mT) - paths[:, -1]).abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 500 == 0:
        print(step, loss.item())
