"""Pool rows of different lengths by attention, with the scores past each length masked.

After https://github.com/d2l-ai/d2l-en/issues/1435.
"""

import torch
from torch import nn

torch.manual_seed(0)


def masked(scores: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    for row, length in enumerate(lengths):
        scores[row, length:] = -1e6
    return scores


words, keys, output = nn.Embedding(500, 32), nn.Linear(32, 32), nn.Linear(32, 2)
optimizer = torch.optim.SGD(nn.ModuleList([words, keys, output]).parameters(), lr=0.1)
for _ in range(20_000):
    tokens, lengths = torch.randint(500, (64, 10)), torch.randint(5, 11, (64,))
    states = words(tokens)
    scores = (keys(states) @ states.mT).flatten(0, 1).clone()
    weights = masked(scores, lengths.repeat_interleave(10)).softmax(-1).view(64, 10, 10)
    loss = nn.functional.cross_entropy(output((weights @ states).mean(1)), tokens[:, 0] % 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
