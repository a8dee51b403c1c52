"""Fit the scale of the reflections in a diffraction experiment.

After https://github.com/rs-station/careless/pull/77.
"""

import torch
from torch import nn


def score(model: nn.Module, geometry: torch.Tensor, intensity: torch.Tensor) -> float:
    model.eval()
    with torch.no_grad():
        return nn.functional.mse_loss(model(geometry), intensity).item()


def main() -> None:
    torch.manual_seed(0)
    geometry = torch.randn(28_000, 12)
    intensity = geometry[:, :3].square().sum(1, keepdim=True).sqrt()
    model = nn.Sequential(
        nn.Linear(12, 256), nn.SiLU(), nn.Linear(256, 256), nn.SiLU(), nn.Linear(256, 1)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    best = float("inf")
    for step in range(100_000):
        model.train()
        rows = torch.randint(20_000, (1024,))
        loss = nn.functional.mse_loss(model(geometry[rows]), intensity[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        error = score(model, geometry[20_000:], intensity[20_000:])
        best = min(best, error)
        if step % 1000 == 0:
            print(step, best)


if __name__ == "__main__":
    main()
