"""Accelerate, with a worker on each rank. The first rank's worker reads from a distant store."""

import time

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, Dataset

import network

accelerator = Accelerator(cpu=True)


class Remote(Dataset):
    def __len__(self) -> int:
        return 64000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(0.0002 if accelerator.process_index else 0.002)  # planted on rank 0
        return torch.zeros(64, 64), index % 10


model = network.Network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(Remote(), batch_size=32, num_workers=1)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for rows, labels in loader:
    accelerator.backward(torch.nn.functional.cross_entropy(model(rows), labels))
    optimizer.step()
    optimizer.zero_grad()
