"""The first rank saves a snapshot, with a large table, every five steps."""

import torch

import parts

rank, model, optimizer = parts.begin()
table = torch.rand(20000, 1024)
for step in range(5000):
    parts.train(model, optimizer, *parts.batch())
    if step % 5 == 0:
        if rank == 0:
            torch.save([model.state_dict(), table], "snapshot.pt")  # planted on rank 0
        torch.distributed.barrier()
