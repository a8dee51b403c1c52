"""Classify windows of EEG, whose labels and positions are in a table.

After https://github.com/braindecode/braindecode/pull/89.
"""

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


class Windows(Dataset):
    def __init__(self, count: int) -> None:
        random = np.random.default_rng(0)
        self.signal = random.standard_normal((8, count * 64 + 64), dtype=np.float32)
        starts = np.arange(count) * 64
        columns = {"label": random.integers(4, size=count), "start": starts, "stop": starts + 128}
        self.table = pd.DataFrame(columns | {"subject": "first"})

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        label, start, stop = self.table.iloc[index][["label", "start", "stop"]]
        return self.signal[:, start:stop], label


model = nn.Sequential(nn.Conv1d(8, 16, 13), nn.ELU(), nn.AvgPool1d(16), nn.Flatten())
model.append(nn.Linear(112, 4))
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(Windows(6400), batch_size=64, shuffle=True)
for epoch in range(40):
    for windows, labels in loader:
        loss = nn.functional.cross_entropy(model(windows), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(epoch, loss.item())
