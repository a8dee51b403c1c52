"""Train a small classifier with gradient descent written by hand.

After https://github.com/Miraj98/tinygrad-rs/pull/3.
"""

import torch
from torch.nn import functional

RATE = 0.05
DECAY = 1e-5


def predict(layers: list[torch.Tensor], inputs: torch.Tensor) -> torch.Tensor:
    for weight in layers[:-1]:
        inputs = (inputs @ weight).tanh()
    return inputs @ layers[-1]


torch.manual_seed(0)
samples, classes = torch.randn(20_000, 256), torch.randint(10, (20_000,))
sizes = [(256, 256), (256, 256), (256, 256), (256, 10)]
layers = [(torch.randn(size) / 16).requires_grad_() for size in sizes]
for step in range(50_000):
    rows = torch.randint(len(samples), (256,))
    for weight in layers:
        weight.retain_grad()
    loss = functional.cross_entropy(predict(layers, samples[rows]), classes[rows])
    loss.backward(retain_graph=True)
    for index, weight in enumerate(layers):
        layers[index] = weight * (1 - DECAY) - RATE * weight.grad
    if step % 200 == 0:
        print(step, loss.item())
