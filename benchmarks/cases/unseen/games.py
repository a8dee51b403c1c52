"""Train a value network on positions from stored games, which are drawn by their priority.

After https://github.com/werner-duvaud/muzero-general/pull/117.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
random = np.random.default_rng(0)


@dataclass
class Game:
    boards: np.ndarray
    priority: float


def draw_games(count: int) -> list[Game]:
    priorities = np.array([game.priority for game in games])
    return [games[n] for n in random.choice(len(games), count, p=priorities / priorities.sum())]


def draw_batch(size: int) -> tuple[list[Game], torch.Tensor]:
    drawn = [draw_games(1)[0] for _ in range(size)]
    return drawn, torch.from_numpy(np.stack([game.boards[random.integers(20)] for game in drawn]))


games = [Game(random.standard_normal((20, 42), dtype=np.float32), 1.0) for _ in range(3000)]
model = nn.Sequential(nn.Linear(42, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU())
model.append(nn.Linear(512, 1))
optimizer = torch.optim.Adam(model.parameters())
for step in range(10_000):
    drawn, boards = draw_batch(256)
    errors = (model(boards)[:, 0] - boards[:, :7].sum(1).tanh()).abs()
    optimizer.zero_grad()
    errors.mean().backward()
    optimizer.step()
    for game, error in zip(drawn, errors.tolist(), strict=True):
        game.priority = error + 0.01
    if step % 200 == 0:
        print(step, errors.mean().item())
