"""Predict a map of rainfall from maps of the weather.

After https://github.com/pytorch/pytorch/issues/4588.
"""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def load_weather() -> TensorDataset:
    maps = torch.from_numpy(np.random.default_rng(0).normal(size=(1000, 5, 32, 32)))
    torch.set_default_dtype(maps.dtype)
    return TensorDataset(maps[:, :4], maps[:, 4:].relu())


def main() -> None:
    loader = DataLoader(load_weather(), batch_size=8, shuffle=True)
    model = nn.Sequential(
        nn.Conv2d(4, 48, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(48, 48, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(48, 1, 1),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(1000):
        for weather, rain in loader:
            loss = nn.functional.mse_loss(model(weather), rain)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(epoch, loss.item())


if __name__ == "__main__":
    main()
