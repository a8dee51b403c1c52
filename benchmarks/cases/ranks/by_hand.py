"""Gradients are averaged by hand. With an argument, rank 1 alone computes a penalty."""

import sys

import torch
from torch import distributed

import network

distributed.init_process_group("gloo")
torch.manual_seed(0)
model = network.Network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(5000):
    rows, labels = network.batch()
    loss = torch.nn.functional.cross_entropy(model(rows), labels)
    if sys.argv[1:] and distributed.get_rank() == 1:
        loss += 1e-4 * torch.linalg.svdvals(model.middle[0].weight).sum()  # planted on rank 1
    optimizer.zero_grad()
    loss.backward()
    for work in [distributed.all_reduce(each.grad, async_op=True) for each in model.parameters()]:
        work.wait()
    optimizer.step()
