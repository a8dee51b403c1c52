"""Classify sound clips, which are resampled from 44.1 to 16 kHz as they are loaded.

After https://github.com/pytorch/audio/pull/1499.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


def filters(old: int, new: int, margin: int = 17) -> torch.Tensor:
    offsets = torch.arange(-margin, old + margin, dtype=torch.float64) / old
    times = (offsets - torch.arange(new)[:, None] / new).mul(0.99 * new).clamp(-6, 6)
    taps = torch.sinc(times) * torch.cos(times * torch.pi / 12) ** 2
    return (taps * new / old).float()[:, None]


def resample(wave: torch.Tensor, old: int, new: int) -> torch.Tensor:
    kernel = filters(old, new)
    return nn.functional.conv1d(wave[None], kernel, stride=old, padding=17).T.flatten()


class Clips(Dataset):
    def __init__(self) -> None:
        self.waves, self.labels = torch.randn(2000, 22_050), torch.randint(10, (2000,))

    def __len__(self) -> int:
        return len(self.waves)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return resample(self.waves[index], 441, 160)[None], self.labels[index]


model = nn.Sequential(nn.Conv1d(1, 32, 80, 40), nn.ReLU(), nn.Conv1d(32, 32, 3), nn.ReLU())
model.extend([nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 10)])
optimizer = torch.optim.Adam(model.parameters())
loader = DataLoader(Clips(), batch_size=32, shuffle=True)
for epoch in range(30):
    for waves, labels in loader:
        loss = nn.functional.cross_entropy(model(waves), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(epoch, loss.item())
