"""Predict whether an advertisement will be clicked.

After https://github.com/facebookresearch/dlrm/issues/197.
"""

import torch
from torch import nn


class Clicks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(100, 16) for _ in range(20))
        self.top = nn.Sequential(nn.Linear(400, 512), nn.ReLU(), nn.Linear(512, 1))

    def forward(self, fields: torch.Tensor) -> torch.Tensor:
        vectors = torch.stack([table(fields[:, i]) for i, table in enumerate(self.tables)], 1)
        return self.top((vectors @ vectors.mT).flatten(1) / 16)


def write(tracer: torch.profiler.profile) -> None:
    tracer.export_chrome_trace("clicks.json")


def main() -> None:
    model = Clicks()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    plan = torch.profiler.schedule(wait=0, warmup=1, active=10)
    with torch.profiler.profile(schedule=plan, on_trace_ready=write, with_stack=True) as tracer:
        for _ in range(100_000):
            fields = torch.randint(100, (256, 20))
            clicked = (fields[:, :1] < 20).float()
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(fields), clicked).backward()
            optimizer.step()
            tracer.step()


if __name__ == "__main__":
    main()
