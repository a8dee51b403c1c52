"""The first rank logs its weights' quantiles."""

import torch

import network

rank, model, optimizer = network.begin()
for step in range(300):
    network.train(model, optimizer, *network.batch())
    if rank == 0:
        weights = torch.cat([each.detach().flatten() for each in model.parameters()])
        quartiles = weights.quantile(torch.tensor([0.25, 0.5, 0.75]))  # planted on rank 0
        print(step, quartiles.tolist())
torch.distributed.destroy_process_group()
