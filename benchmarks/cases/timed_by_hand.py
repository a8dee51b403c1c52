"""A script with a timer around each phase. Given a number of seconds, it prints their shares."""

import json
import sys
import time
from collections import defaultdict

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

style, seconds = sys.argv[1], float(sys.argv[2]) if sys.argv[2:] else float("inf")
spent: dict[str, float] = defaultdict(float)
last = time.perf_counter()


def lap(phase: str) -> None:
    global last
    before, last = last, time.perf_counter()
    spent[phase] += last - before


pictures, labels = torch.randn(8000, 3, 16, 16), torch.randint(10, (8000,))
loader = DataLoader(TensorDataset(pictures, labels), 64, shuffle=True)
held_out = DataLoader(TensorDataset(pictures[:1600], labels[:1600]), 64)
model = nn.Sequential(nn.Conv2d(3, 24, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4704, 256))
optimizer = torch.optim.Adam(model.parameters())
batches = iter(loader)
for step in range(10**9):
    if style == "no_loader":
        chosen = np.random.randint(len(pictures), size=64)
        x = torch.stack([pictures[i].flip(2) + torch.randn(3, 16, 16) for i in chosen])
        y = labels[chosen]
    else:
        if step % len(loader) == 0:
            batches = iter(loader)
        x, y = next(batches)
    lap("data")
    loss = nn.functional.cross_entropy(model(x), y)
    lap("forward")
    loss.backward()
    lap("backward")
    optimizer.step()
    optimizer.zero_grad()
    lap("optimizer")
    if style == "logging":
        np.histogram(model[3].weight.detach().numpy()[:64], bins=30)
        lap("other")
    if style == "validating" and step % 50 == 49:
        with torch.no_grad():
            score = sum(model(v).argmax(1).eq(w).sum() for v, w in held_out)
        lap("validation")
    if style == "no_loader" and step % 50 == 49:
        with torch.no_grad():
            score = sum(model(part).mean() for part in pictures[:1600].split(64))
        lap("validation")
    if style == "validating" and step % 10 == 9:
        torch.save([model.state_dict(), optimizer.state_dict()], "last.pt")
        lap("checkpoint")
    if step == 49:
        spent.clear()
    elif step % 50 == 49 and sum(spent.values()) > seconds:
        print(json.dumps({phase: each / sum(spent.values()) for phase, each in spent.items()}))
        break
