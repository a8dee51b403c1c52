"""Classify rows of a table, with the accuracy on the training set at every checkpoint.

After https://github.com/ludwig-ai/ludwig/issues/2856.
"""

import torch
from torch import nn

torch.manual_seed(0)
rows = torch.randn(120_000, 64)
labels = (rows[:, 0] * rows[:, 1] > 0).long()
model = nn.Sequential(
    nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 2)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


@torch.no_grad()
def accuracy() -> float:
    guesses = [model(batch).argmax(1) for batch in rows.split(256)]
    return (torch.cat(guesses) == labels).float().mean().item()


for step in range(1, 50_000):
    chosen = torch.randint(len(rows), (256,))
    loss = nn.functional.cross_entropy(model(rows[chosen]), labels[chosen])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        print(step, accuracy())
