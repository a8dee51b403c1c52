"""Classify patients from several groups of measurements, and keep an epoch's results to score.

After https://github.com/BiomedSciAI/fuse-med-ml/issues/267.
"""

import torch
from torch import nn

torch.manual_seed(0)
GROUPS = [f"group_{number}" for number in range(10)]
data = {name: torch.randn(50_000, 8) for name in GROUPS}
data["label"] = (data["group_0"].sum(1) > 0).long()


class Collector:
    def __init__(self) -> None:
        self.kept: list[dict[str, torch.Tensor]] = []

    def add(self, batch: dict[str, torch.Tensor]) -> None:
        size = len(batch["label"])
        samples = [{name: batch[name][row] for name in batch} for row in range(size)]
        self.kept += [{name: each[name] for name in ("label", "guess")} for each in samples]

    def accuracy(self) -> float:
        matches = [(each["label"] == each["guess"]).flatten() for each in self.kept]
        return torch.cat(matches).float().mean().item()


model = nn.Sequential(nn.Linear(80, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
model.append(nn.Linear(256, 2))
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(50):
    collector = Collector()
    for rows in torch.randperm(50_000).split(256):
        batch = {name: values[rows] for name, values in data.items()}
        logits = model(torch.cat([batch[name] for name in GROUPS], 1))
        loss = nn.functional.cross_entropy(logits, batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        collector.add(batch | {"guess": logits.argmax(1)})
    print(epoch, collector.accuracy())
