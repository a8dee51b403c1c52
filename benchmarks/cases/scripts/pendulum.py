"""Learn to balance pendulums by differentiating through their motion.

After https://github.com/Xingyu-Lin/mbpo_pytorch/issues/8.
"""

import torch
from torch import nn

torch.manual_seed(0)
torch.autograd.set_detect_anomaly(True)


def swing(state: torch.Tensor, torque: torch.Tensor) -> torch.Tensor:
    angle, speed = state.unbind(1)
    speed = speed + 0.05 * (9.8 * angle.sin() + 4 * torque[:, 0])
    return torch.stack([angle + 0.05 * speed, speed], 1)


class Agent:
    def __init__(self) -> None:
        self.actor = nn.Sequential(
            nn.Linear(2, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)
        )
        self.optimizer = torch.optim.SGD(self.actor.parameters(), lr=1e-3)

    def improve(self, state: torch.Tensor) -> float:
        for _ in range(8):
            state = swing(state, self.actor(state).tanh())
        cost = state.square().mean()
        self.optimizer.zero_grad()
        cost.backward()
        self.optimizer.step()
        return cost.item()


if __name__ == "__main__":
    agent = Agent()
    for episode in range(100_000):
        result = agent.improve(0.3 * torch.randn(96, 2))
        if episode % 500 == 0:
            print(episode, result)
