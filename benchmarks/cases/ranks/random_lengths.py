"""Each rank is late as often as the other."""

import random

import network

rank, model, optimizer = network.begin()
for _ in range(5000):
    network.train(model, optimizer, *network.batch(random.randint(16, 112)))
