"""The networks of the workbook's original issues, and a plain training step."""

import os
from typing import Any, Callable, List, Sequence, Tuple

import torch
from torch import nn

RESNET_BLOCKS = {14: (1, 1, 1, 1), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


def mlp(width: int) -> nn.Module:
    """Return a three-layer network for 784 features and 10 classes."""
    hidden = [nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, 10))


def five_convolutions(shrink: int = 1) -> nn.Module:
    """Return the network of microsoft/CNTK#3398, with its filters divided by `shrink`."""
    layers: List[nn.Module] = []
    inputs = 3
    for filters in (128, 256, 512, 512, 512):
        layers += [nn.Conv2d(inputs, filters // shrink, 3, padding=1), nn.ReLU(inplace=True)]
        inputs = filters // shrink
    return nn.Sequential(*layers)


def resnet(depth: int, width: int = 64) -> nn.Module:
    """Return a ResNet of 14, 50 or 101 layers, for 10 classes."""
    layers = _resnet_layers(depth, width, [(1, 1), (2, 1), (2, 1), (2, 1)])
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32 * width, 10))


def dilated_resnet101() -> nn.Module:
    """Return a fully convolutional ResNet-101, whose last two stages dilate and do not stride."""
    layers = _resnet_layers(101, 64, [(1, 1), (2, 1), (1, 2), (1, 4)])
    return nn.Sequential(*layers, nn.Conv2d(2048, 21, 1))


def training_step(model: nn.Module, device: str) -> Callable[[Any], Any]:
    """Return a function that takes one step of SGD on a batch, and returns the loss.

    It computes on one thread, so that whatever loads the data has a core to itself.
    """
    torch.set_num_threads(1)
    model.to(device)

    def train(batch: Any) -> Any:
        inputs, labels = batch[0].to(device), batch[1].to(device)
        loss = nn.functional.cross_entropy(model(inputs), labels)
        model.zero_grad()
        loss.backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight.sub_(weight.grad, alpha=1e-4)
        return loss.detach()

    return train


def inference_step(model: Any) -> Callable[[Any], Any]:
    """Return a function that runs the model on one thread, and waits for its answer."""
    torch.set_num_threads(1)

    @torch.no_grad()
    def infer(inputs: Any) -> Any:
        output = model(inputs)
        output[(0,) * output.dim()].item()
        return output

    return infer


def use_one_core() -> None:
    """Pin this process to a single core."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            _convolution(width, width, 3, stride, dilation),
            nn.ReLU(inplace=True),
            _convolution(width, 4 * width, 1),
        )
        same = inputs == 4 * width
        self.shortcut = nn.Identity() if same else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Any) -> Any:
        return (self.body(x) + self.shortcut(x)).relu_()


def _resnet_layers(depth: int, width: int, stages: Sequence[Tuple[int, int]]) -> List[nn.Module]:
    """`stages` has the stride and the dilation of each."""
    layers, inputs = [_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for blocks, (stride, dilation) in zip(RESNET_BLOCKS[depth], stages):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 1 if block else stride, dilation))
            inputs = 4 * width
        width *= 2
    return layers


def _convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, dilation: int = 1
) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2 * dilation, dilation, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))
