"""Name a bird from the spectrum of a recording.

After https://github.com/pytorch/pytorch/issues/8126.
"""

import os

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Recordings(Dataset):
    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        wave = np.random.default_rng(index).standard_normal(48_000)
        frames = np.lib.stride_tricks.sliding_window_view(wave, 512)[::128]
        power = np.abs(np.fft.rfft(frames * np.hanning(512))).mean(0)
        return torch.from_numpy(np.log1p(power)).float(), index % 30


def prepare_worker(worker: int) -> None:
    np.random.seed(worker)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def main() -> None:
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(257, 128), nn.ReLU(), nn.Linear(128, 30))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(Recordings(), batch_size=16, num_workers=2, worker_init_fn=prepare_worker)
    for spectra, birds in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(spectra), birds).backward()
        optimizer.step()


if __name__ == "__main__":
    main()
