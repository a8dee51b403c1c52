"""Tell plants apart from photographs of their leaves.

After https://github.com/pytorch/vision/issues/8986.
"""

import io

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset


def photograph(seed: int) -> bytes:
    pixels = np.random.default_rng(seed).integers(0, 256, (24, 32, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).resize((960, 720)).save(file, "JPEG")
    return file.getvalue()


class Leaves(Dataset):
    def __init__(self) -> None:
        self.files = [photograph(seed) for seed in range(4)]

    def __len__(self) -> int:
        return 400_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        photo = Image.open(io.BytesIO(self.files[index % 4])).convert("RGB")
        small = photo.resize((48, 48), Image.Resampling.NEAREST)
        return torch.from_numpy(np.array(small)).permute(2, 0, 1) / 255, index % 4


model = nn.Sequential(
    nn.Conv2d(3, 16, 3, 2),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(8464, 128),
    nn.ReLU(),
    nn.Linear(128, 4),
)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
for photos, plants in DataLoader(Leaves(), batch_size=8, shuffle=True):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(photos), plants, label_smoothing=0.1).backward()
    optimizer.step()
