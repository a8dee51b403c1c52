"""Predict where the objects of a picture lie, on average.

After https://github.com/roboflow/rf-detr/pull/1399.
"""

from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Scenes(Dataset):
    def __len__(self) -> int:
        return 2_000_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        boxes = torch.rand(1 + index % 6, 4)
        target = {
            "boxes": boxes,
            "labels": torch.randint(20, (len(boxes),)),
            "area": boxes[:, 2] * boxes[:, 3],
            "picture": torch.tensor([index]),
            "size": torch.tensor([32, 32]),
        }
        return torch.rand(3, 32, 32), target


def collate(samples: list[Any]) -> tuple[torch.Tensor, list[Any]]:
    pictures, targets = zip(*samples, strict=True)
    return torch.stack(pictures), list(targets)


def main() -> None:
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Conv2d(3, 32, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(7200, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    loader = DataLoader(Scenes(), batch_size=24, num_workers=2, collate_fn=collate)
    for pictures, targets in loader:
        centres = torch.stack([t["boxes"].mean(0) for t in targets])
        optimizer.zero_grad()
        nn.functional.l1_loss(model(pictures), centres).backward()
        optimizer.step()


if __name__ == "__main__":
    main()
