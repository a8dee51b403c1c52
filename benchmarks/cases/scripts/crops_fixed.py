"""Classify fields by crop from a year of satellite readings.

After https://github.com/WorldCereal/presto-worldcereal/pull/9.
"""

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

BANDS = [[f"{band}_{month}" for month in range(12)] for band in ("red", "green", "blue", "nir")]


class Fields(Dataset):
    def __init__(self, frame: pd.DataFrame) -> None:
        self.series = frame[sum(BANDS, [])].to_numpy(np.float32).reshape(-1, 4, 12)
        self.crops = frame["crop"].to_numpy()

    def __len__(self) -> int:
        return len(self.crops)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.from_numpy(self.series[index]), int(self.crops[index])


torch.manual_seed(0)
rng = np.random.default_rng(0)
table = pd.DataFrame(rng.random((20_000, 48)), columns=sum(BANDS, []))
table["crop"] = rng.integers(0, 9, len(table))
model = nn.Sequential(
    nn.Flatten(), nn.Linear(48, 768), nn.GELU(), nn.Linear(768, 768), nn.GELU(), nn.Linear(768, 9)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
loader = DataLoader(Fields(table), batch_size=48, shuffle=True)
for epoch in range(500):
    for readings, crop in loader:
        loss = nn.functional.cross_entropy(model(readings), crop)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(epoch, loss.item())
