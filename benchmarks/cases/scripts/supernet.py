"""Learn which of three convolutions suits a set of pictures.

After https://github.com/skhu101/GM-NAS/issues/4.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.choices = nn.ModuleList(nn.Conv2d(3, 32, k, padding=k // 2) for k in (1, 3, 5))
        self.preference = nn.Parameter(torch.zeros(3))
        self.head = nn.Linear(32, 10)

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        outputs = torch.stack([choice(pictures).relu().mean((2, 3)) for choice in self.choices], -1)
        return self.head(outputs @ self.preference.softmax(0))


def search(model: nn.Module, queue: DataLoader, steps: int) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(steps):
        pictures, labels = next(iter(queue))
        loss = nn.functional.cross_entropy(model(pictures), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 200 == 0:
            print(step, loss.item())


if __name__ == "__main__":
    data = TensorDataset(torch.randn(8000, 3, 20, 20), torch.randint(10, (8000,)))
    search(Mixture(), DataLoader(data, batch_size=32, shuffle=True, num_workers=1), 50_000)
