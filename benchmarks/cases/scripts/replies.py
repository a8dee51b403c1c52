"""Train a small language model on the replies of a help desk.

After https://github.com/allenai/open-instruct/issues/605.
"""

import argparse
import random

import torch
from torch import nn


def batch(replies: list[list[int]], length: int) -> torch.Tensor:
    rows = [reply + [0] * (length - len(reply)) for reply in random.sample(replies, 12)]
    return torch.tensor(rows)


def spread(model: nn.Module) -> list[float]:
    weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    return weights[::6].quantile(torch.tensor([0.01, 0.5, 0.99])).tolist()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    replies = [random.choices(range(1, 600), k=random.randint(6, 28)) for _ in range(5000)]
    model = nn.Sequential(
        nn.Embedding(600, 96, padding_idx=0), nn.Linear(96, 512), nn.GELU(), nn.Linear(512, 600)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with open("replies.log", "w") as log:
        for step in range(args.steps):
            tokens = batch(replies, args.length)
            scores = model(tokens[:, :-1]).flatten(0, 1)
            loss = nn.functional.cross_entropy(scores, tokens[:, 1:].flatten(), ignore_index=0)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(step, loss.item(), spread(model), file=log)


if __name__ == "__main__":
    main()
