"""The data is sorted by length, and rank 1 has the second half. It is planted in network.py."""

import network

rank, model, optimizer = network.begin()
for _ in range(5000):
    network.train(model, optimizer, *network.batch(48 if rank == 0 else 96))
