"""Even work, but a wide model whose gradients are all-reduced after each of four batches."""

import torch

import network

BATCHES = 4
rank, model, optimizer = network.begin(width=1536)
for number in range(20000):
    rows, labels = network.batch(length=1)
    loss = torch.nn.functional.cross_entropy(model(rows), labels) / BATCHES
    loss.backward()
    if (number + 1) % BATCHES == 0:
        optimizer.step()
        optimizer.zero_grad()
