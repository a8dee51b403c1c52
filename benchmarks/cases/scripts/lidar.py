"""Label each point of a laser scan.

After https://github.com/isl-org/Open3D-ML/pull/385.
"""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def scans(count: int) -> DataLoader:
    points = torch.randn(count, 192, 3)
    return DataLoader(TensorDataset(points, points.argmax(2)), batch_size=4)


class Pipeline:
    def __init__(self) -> None:
        self.model = nn.Sequential(
            nn.Linear(3, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 3)
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.02)

    @torch.no_grad()
    def measure(self, held_out: DataLoader) -> float:
        self.model.eval()
        right = 0.0
        for points, labels in held_out:
            right += (self.model(points).argmax(2) == labels).float().mean().item()
        return right / len(held_out)

    def run(self, training: DataLoader, held_out: DataLoader, epochs: int) -> None:
        for epoch in range(epochs):
            self.model.train()
            for points, labels in training:
                self.optimizer.zero_grad()
                nn.functional.cross_entropy(self.model(points).mT, labels).backward()
                self.optimizer.step()
            accuracy = self.measure(held_out)
            arrays = {k: v.numpy() for k, v in self.model.state_dict().items()}
            for name in ("lidar_latest.npz", f"lidar_{epoch % 3}.npz"):
                np.savez_compressed(name, **arrays)
            print(epoch, accuracy)


if __name__ == "__main__":
    Pipeline().run(scans(16), scans(128), epochs=10_000)
