"""Jobs written once the rules were final, and scored apart. A name starts with its cause."""

import io
import random
import zipfile
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageFilter
from torch import nn

from parts import Rows, Workload, convolutions, in_memory, perceptron, picture, training


def compute_attention(device: str, **fix: Any) -> Workload:
    layer = nn.TransformerEncoderLayer(96, 4, 384, batch_first=True)
    model = nn.Sequential(layer, nn.Flatten(), nn.Linear(40 * 96, 10))
    return training(model, Rows(5000, in_memory(40, 96)), fix, shuffle=True)


def compute_long_epochs_with_a_worker(device: str, **fix: Any) -> Workload:
    """Its worker starts again each epoch, but seldom enough not to matter."""
    rows = Rows(16000, in_memory(8, 600))
    model = nn.Sequential(nn.Conv1d(8, 3, 1), convolutions(64, dimensions=1))
    return training(model, rows, fix, num_workers=1, shuffle=True)


def input_frame_by_rows(device: str, **fix: Any) -> Workload:
    frame = pd.DataFrame(np.random.default_rng(0).random((6400, 40), dtype="f4")).assign(name="x")

    def row(index: int) -> torch.Tensor:
        return torch.tensor(frame.iloc[index].drop("name").to_numpy("f4"))

    return training(perceptron(40, 1024), Rows(6400, row), fix, batch_size=64)


def input_archive_opened_for_each_sample(device: str, **fix: Any) -> Workload:
    stored = io.BytesIO()
    with zipfile.ZipFile(stored, "w") as archive:
        for number in range(250):
            archive.writestr(str(number), np.full(3072, number, "f4").tobytes())

    def read(index: int) -> torch.Tensor:
        with zipfile.ZipFile(stored) as archive:
            values = np.frombuffer(archive.read(str(index % 250)), "f4")
        return torch.tensor(values).view(3, 32, 32) / 250

    return training(convolutions(32), Rows(3200, read), fix, shuffle=True)


def input_augmentation_beyond_one_worker(device: str, **fix: Any) -> Workload:
    png = picture(160, "PNG")

    def augment(index: int) -> torch.Tensor:
        image = Image.open(io.BytesIO(png)).rotate(random.uniform(-20, 20))
        image = image.filter(ImageFilter.GaussianBlur(2)).resize((24, 24))
        return torch.tensor(np.array(image)).permute(2, 0, 1) / 255

    return training(convolutions(16), Rows(3200, augment), fix, num_workers=1)


def restart_four_workers_on_a_small_set(device: str, **fix: Any) -> Workload:
    rows = Rows(192, in_memory(3, 24, 24))
    return training(convolutions(24), rows, fix, num_workers=4, shuffle=True)


def threads_as_on_a_larger_machine(device: str, **fix: Any) -> Workload:
    return training(perceptron(512, 768), Rows(6400, in_memory(512)), fix, threads=32)


def shapes_clips_of_any_length(device: str, **fix: Any) -> Workload:
    signal = torch.randn(3, 3000)

    def clip(index: int) -> torch.Tensor:
        return signal[:, : random.Random(index // 2).randint(200, 3000)]

    return training(convolutions(8, depth=6, dimensions=1), Rows(20000, clip), fix, batch_size=2)
