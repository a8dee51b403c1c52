"""Fine-tune a pruned network, keeping its removed weights at zero.

After https://github.com/pytorch/pytorch/issues/191191.
"""

import torch
from torch import nn


def prune(model: nn.Module) -> dict[torch.Tensor, torch.Tensor]:
    masks = {}
    for weight in model.parameters():
        if weight.dim() == 2:
            masks[weight] = (weight.abs() > weight.abs().median()).float()
            weight.data *= masks[weight]
    return masks


def protect(masks: dict[torch.Tensor, torch.Tensor]) -> None:
    for weight, mask in masks.items():
        weight.register_hook(mask.mul)


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(256, 384), nn.ReLU(), nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, 10)
    )
    masks = prune(model)
    protect(masks)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    inputs, labels = torch.randn(16_384, 256), torch.randint(10, (16_384,))
    for _ in range(100_000):
        rows = torch.randint(len(inputs), (256,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        optimizer.step()


if __name__ == "__main__":
    main()
