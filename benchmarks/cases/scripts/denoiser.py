"""Train an autoencoder to remove noise from sensor readings.

After https://github.com/wandb/wandb/issues/2268.
"""

import json

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader


class Monitor:
    def __init__(self, model: nn.Module, every: int) -> None:
        self.model, self.every = model, every

    def record(self, step: int) -> None:
        if step % self.every:
            return
        entry = {}
        for name, weight in self.model.named_parameters():
            counts, _ = np.histogram(weight.detach().numpy(), bins=64)
            entry[name] = counts.tolist()
        with open("denoiser.json", "w") as file:
            json.dump(entry, file)


torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(768, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 768)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
loader = DataLoader(torch.randn(6400, 768), batch_size=64, shuffle=True)
monitor = Monitor(model, every=1)
for epoch in range(1000):
    for index, clean in enumerate(loader):
        loss = nn.functional.mse_loss(model(clean + 0.1 * torch.randn_like(clean)), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        monitor.record(epoch * len(loader) + index)
