"""The first rank saves a snapshot, with a large table, every five steps."""

import torch

import network

rank, model, optimizer = network.begin()
table = torch.rand(20000, 1024)
for step in range(5000):
    network.train(model, optimizer, *network.batch())
    if step % 5 == 0:
        if rank == 0:
            torch.save([model.state_dict(), table], "snapshot.pt")  # planted on rank 0
        torch.distributed.barrier()
