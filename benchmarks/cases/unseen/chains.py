"""Tag sequences with a conditional random field, whose transitions depend on the position.

After https://github.com/pytorch/pytorch/issues/9701.
"""

import torch
from torch import nn

torch.manual_seed(0)
BATCH, LENGTH, TAGS = 32, 100, 20


def log_partition(potentials: torch.Tensor) -> torch.Tensor:
    totals = torch.zeros(BATCH, TAGS)
    by_position = [potentials[:, position] for position in range(LENGTH)]
    for potential in by_position:
        totals = (totals[:, :, None] + potential).logsumexp(1)
    return totals.logsumexp(1)


model = nn.Sequential(nn.Embedding(1000, 64), nn.Tanh(), nn.Linear(64, TAGS * TAGS))
optimizer = torch.optim.Adam(model.parameters())
for step in range(1500):
    words = torch.randint(1000, (BATCH, LENGTH + 1))
    transitions = (words[:, :-1] % TAGS) * TAGS + words[:, 1:] % TAGS
    scores = model(words[:, 1:])
    true_path = scores.gather(2, transitions[:, :, None]).sum((1, 2))
    loss = (log_partition(scores.view(BATCH, LENGTH, TAGS, TAGS)) - true_path).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(step, loss.item())
