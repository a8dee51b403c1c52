"""The data is sorted by length, and rank 1 has the second half. It is planted in parts.py."""

import parts

rank, model, optimizer = parts.begin()
for _ in range(5000):
    parts.train(model, optimizer, *parts.batch(48 if rank == 0 else 96))
