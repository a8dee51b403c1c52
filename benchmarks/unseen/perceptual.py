"""Restore images under a perceptual loss.

After https://github.com/junyanz/pytorch-CycleGAN-and-pix2pix/issues/822.
"""

import itertools

import torch
from torch import nn

torch.manual_seed(0)


def features() -> nn.Module:
    widths = itertools.pairwise((3, 32, 64, 128, 256, 512, 512))
    return nn.Sequential(*(nn.Conv2d(a, b, 3, 2, 1) for a, b in widths))


def perceptual_loss(made: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    network = features()
    network.load_state_dict(torch.load("features.pt"))
    network.requires_grad_(False)
    return (network(made) - network(real)).square().mean()


torch.save(features().state_dict(), "features.pt")
model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 3, padding=1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(5000):
    real = torch.rand(1, 3, 64, 64)
    loss = perceptual_loss(model(real + 0.1 * torch.randn_like(real)), real)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
