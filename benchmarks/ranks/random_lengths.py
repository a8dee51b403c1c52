"""Each rank is late as often as the other."""

import random

import parts

rank, model, optimizer = parts.begin()
for _ in range(5000):
    parts.train(model, optimizer, *parts.batch(random.randint(16, 112)))
