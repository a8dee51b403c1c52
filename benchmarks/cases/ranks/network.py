"""What the two-rank jobs share. In each job, a comment marks the line that is planted."""

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel


class Network(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(64, width), nn.Linear(width, 10)
        self.middle = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        hidden = self.first(rows).relu()
        hidden = self.middle(hidden)  # where more rows cost most
        return self.last(hidden.mean(1))


def begin(width: int = 256) -> tuple[int, nn.Module, torch.optim.Optimizer]:
    distributed.init_process_group("gloo")
    torch.set_num_threads(1)
    model = DistributedDataParallel(Network(width))
    return distributed.get_rank(), model, torch.optim.SGD(model.parameters(), lr=0.01)


def batch(length: int = 64) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.rand(32, length, 64), torch.randint(10, (32,))


def train(model: nn.Module, optimizer: torch.optim.Optimizer, *given: torch.Tensor) -> None:
    loss = nn.functional.cross_entropy(model(given[0]), given[1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
