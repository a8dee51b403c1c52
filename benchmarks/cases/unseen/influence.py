"""Learn features with which a weighted sum of training examples predicts each query.

After https://github.com/TRAIS-Lab/dattri/issues/154.
"""

import torch
from torch import nn

torch.manual_seed(0)
examples = torch.randn(3000, 64)
targets, confidence = examples[:, :4].tanh(), torch.rand(3000)
features = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 32))
optimizer = torch.optim.Adam(features.parameters())


def influences(queries: torch.Tensor) -> torch.Tensor:
    scores = features(queries) @ features(examples).T
    return scores @ confidence.diag()


for step in range(2000):
    queries = torch.randn(128, 64)
    predicted = influences(queries).softmax(1) @ targets
    loss = nn.functional.mse_loss(predicted, queries[:, :4].tanh())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        print(step, loss.item())
