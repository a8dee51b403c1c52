"""Train a detector of faults, with the area under its curve so far.

After https://github.com/Lightning-AI/torchmetrics/issues/1823.
"""

import torch
from torch import nn

torch.manual_seed(0)


class Area:
    def __init__(self) -> None:
        self.scores: list[torch.Tensor] = []
        self.labels: list[torch.Tensor] = []

    def __call__(self, scores: torch.Tensor, labels: torch.Tensor) -> float:
        self.scores.append(scores.detach())
        self.labels.append(labels)
        ranked = torch.cat(self.labels)[torch.cat(self.scores).argsort()]
        return float(((1 - ranked).cumsum(0) * ranked).sum() / ranked.sum() / (1 - ranked).sum())


model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 1), nn.Flatten(0))
optimizer, area = torch.optim.SGD(model.parameters(), lr=0.05), Area()
for step in range(10_000):
    readings = torch.randn(256, 64)
    labels, scores = (readings[:, 0] > 1).float(), model(readings)
    optimizer.zero_grad()
    nn.functional.binary_cross_entropy_with_logits(scores, labels).backward()
    optimizer.step()
    so_far = area(scores, labels)
    if step % 1000 == 0:
        print(step, so_far)
