"""The jobs on which the rules were worked out. A name starts with the cause that is planted."""

import io
import random
import time
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from parts import Rows, Workload, convolutions, in_memory, perceptron, picture, training


def compute_convolutions(device: str, **fix: Any) -> Workload:
    return training(convolutions(32), Rows(4000, in_memory(3, 32, 32)), fix, shuffle=True)


def compute_two_threads(device: str, **fix: Any) -> Workload:
    return training(perceptron(784, 2048), Rows(4000, in_memory(784)), fix, threads=2)


def compute_hidden_decode(device: str, **fix: Any) -> Workload:
    """Its loader is costly, but a worker hides it."""
    rows = Rows(8000, _decoder(128))
    return training(convolutions(48), rows, fix, num_workers=1, persistent_workers=True)


def compute_four_buckets(device: str, **fix: Any) -> Workload:
    image = torch.randn(3, 40, 40)
    rows = Rows(4000, lambda index: image[:, : 28 + 4 * (index // 16 % 4)])
    return training(convolutions(32), rows, fix)


def input_slow_decode(device: str, **fix: Any) -> Workload:
    return training(convolutions(32), Rows(4000, _decoder(320)), fix, shuffle=True)


def input_list_of_arrays(device: str, **fix: Any) -> Workload:
    array = np.ones(6000, dtype="f4")

    def collate(rows: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.tensor([row[0] for row in rows]), torch.tensor([row[1] for row in rows])

    return training(perceptron(6000, 256), Rows(4000, lambda _: array), fix, collate_fn=collate)


def input_slow_storage(device: str, **fix: Any) -> Workload:
    sample = in_memory(3, 32, 32)

    def read(index: int) -> torch.Tensor:
        time.sleep(0.003)  # stands for slow storage
        return sample(index)

    return training(convolutions(24), Rows(3000, read), fix, num_workers=1)


def input_workers_slower_than_none(device: str, **fix: Any) -> Workload:
    return training(
        perceptron(16, 16), Rows(20000, in_memory(16)), fix, batch_size=4, num_workers=2
    )


def input_occasional_slow_sample(device: str, **fix: Any) -> Workload:
    sample = in_memory(3, 32, 32)

    def read(index: int) -> torch.Tensor:
        if index % 320 == 100:
            time.sleep(0.15)  # stands for a miss in a remote cache
        return sample(index)

    return training(convolutions(24), Rows(6400, read), fix, num_workers=1)


def input_unsharded_stream(device: str, **fix: Any) -> Workload:
    """A second worker would look faster, and would repeat every sample."""

    class Stream(IterableDataset):
        def __iter__(self) -> Any:
            for index in range(1600):
                time.sleep(0.002)  # stands for a network
                yield torch.full((3, 32, 32), index / 1600), index

    return training(convolutions(24), Stream(), fix)


def restart_short_epochs(device: str, **fix: Any) -> Workload:
    return training(convolutions(16), Rows(64, _decoder(96)), fix, num_workers=2, shuffle=True)


def restart_costly_start(device: str, **fix: Any) -> Workload:
    def load_vocabulary(worker: int) -> None:
        sorted(str(number) for number in range(900_000))

    rows = Rows(400, _decoder(160))
    return training(convolutions(32), rows, fix, num_workers=1, worker_init_fn=load_vocabulary)


def threads_sixteen(device: str, **fix: Any) -> Workload:
    return training(convolutions(16), Rows(4000, in_memory(3, 16, 16)), fix, threads=16)


def threads_beside_workers(device: str, **fix: Any) -> Workload:
    rows = Rows(8000, _decoder(200))
    return training(convolutions(32, depth=3), rows, fix, threads=8, num_workers=2)


def shapes_many_sizes(device: str, **fix: Any) -> Workload:
    image = torch.randn(3, 48, 48)

    def crop(index: int) -> torch.Tensor:
        sizes = random.Random(index // 2)
        return image[:, : sizes.randint(12, 48), : sizes.randint(12, 48)]

    return training(convolutions(16, depth=4), Rows(20000, crop), fix, batch_size=2)


def shapes_recompiles(device: str, **fix: Any) -> Workload:
    signal = torch.randn(3, 400)
    model = torch.compile(convolutions(32, dimensions=1), backend="aot_eager", dynamic=False)
    return training(model, Rows(4000, lambda index: signal[:, : 300 + index // 16 % 90]), fix)


def _decoder(side: int) -> Any:
    jpeg = picture(side, "JPEG")

    def decode(index: int) -> torch.Tensor:
        image = Image.open(io.BytesIO(jpeg)).resize((32, 32))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255

    return decode
