"""Score pairs of mentions, from features that are kept on disk.

After https://github.com/huggingface/neuralcoref/issues/234.
"""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
np.save("mentions.npy", np.random.default_rng(0).integers(10, size=(6000, 12)))


class Mentions:
    def __init__(self) -> None:
        self.rows = np.load("mentions.npy", mmap_mode="r")

    def __len__(self) -> int:
        return len(self.rows) - 8

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        raw = self.rows[index : index + 8]
        hot = [(raw[:, [column]] == np.arange(10)).astype("float32") for column in range(12)]
        return torch.from_numpy(np.concatenate(hot, 1)), int(raw[0, 0] % 8)


model = nn.Sequential(nn.Linear(120, 256), nn.ReLU(), nn.Linear(256, 1), nn.Flatten())
optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3)
loader = DataLoader(Mentions(), batch_size=64, shuffle=True)
for _ in range(200):
    for pairs, antecedents in loader:
        loss = nn.functional.cross_entropy(model(pairs), antecedents)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
