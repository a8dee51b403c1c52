"""Turn spectrograms into waveforms with a trained network.

After https://github.com/pytorch/pytorch/issues/133304.
"""

import random

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Utterances(Dataset):
    def __len__(self) -> int:
        return 200_000

    def __getitem__(self, index: int) -> torch.Tensor:
        frames = random.randint(40, 1000)
        return torch.randn(2, 20, frames)


def stage(wide: int, narrow: int) -> nn.Module:
    return nn.Sequential(
        nn.ConvTranspose1d(wide, narrow, 4, stride=2, padding=1),
        nn.LeakyReLU(0.1),
        nn.Conv1d(narrow, narrow, 7, padding=3),
        nn.LeakyReLU(0.1),
        nn.Conv1d(narrow, narrow, 5, padding=6, dilation=3),
    )


model = nn.Sequential(stage(20, 32), stage(32, 24), stage(24, 16), nn.Conv1d(16, 1, 7)).eval()
peak = 0.0
with torch.inference_mode():
    for spectrogram in DataLoader(Utterances(), batch_size=None):
        wave = model(spectrogram).tanh()
        peak = max(peak, wave.abs().max().item())
print("peak", peak)
