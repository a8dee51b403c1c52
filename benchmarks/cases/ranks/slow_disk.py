"""Rank 1's shard is on a slow disk."""

import time

import torch
from torch.utils.data import DataLoader, Dataset

import network


class Shard(Dataset):
    def __len__(self) -> int:
        return 64000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if rank == 1:
            time.sleep(0.0005)  # planted on rank 1
        return torch.rand(64, 64), index % 10


rank, model, optimizer = network.begin()
for rows, labels in DataLoader(Shard(), batch_size=32):
    network.train(model, optimizer, rows, labels)
