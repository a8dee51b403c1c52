"""Batches of JPEG photographs, which are decoded and cropped at random as in ImageNet training."""

import glob
import io
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Dict, Iterator, List, Optional

import numpy as np
import torch
from PIL import Image

GENERATED = 4  # photographs. Each takes longer to make than to decode


class Photos(torch.utils.data.IterableDataset):
    """Endless batches of images, labels, and the times at which loading each began and ended.

    With no `folder` of .jpg files, the photographs are generated: noise at several scales, at a
    size that is typical of ImageNet.
    """

    def __init__(
        self, crop: int = 64, batch_size: int = 16, decoders: int = 1, folder: Optional[str] = None
    ) -> None:
        self.crop, self.batch_size, self.decoders = crop, batch_size, decoders
        self.seed, self.files = random.random(), _read(folder) if folder else _generate()

    def __iter__(self) -> Iterator[List[Any]]:
        rng = random.Random(self.seed)
        for_each: Any = ThreadPoolExecutor(self.decoders).map if self.decoders > 1 else map
        while True:
            began = time.perf_counter()
            chosen = rng.choices(range(len(self.files)), k=self.batch_size)
            places, scales = ([rng.random() for _ in chosen] for _ in range(2))
            pixels = np.stack(list(for_each(self._decode, chosen, places, scales)))
            images = torch.from_numpy(pixels.transpose(0, 3, 1, 2).astype("float32", "C") / 255)
            times: Dict[str, float] = {"began": began, "ended": time.perf_counter()}
            yield [images, torch.tensor(chosen) % 10, times]

    def _decode(self, index: int, place: float, scale: float) -> Any:
        with Image.open(io.BytesIO(self.files[index])) as photo:
            side = min(photo.size) * (0.6 + 0.4 * scale)
            left, top = (place * (extent - side) for extent in photo.size)
            box = left, top, left + side, top + side
            cropped = photo.resize((self.crop, self.crop), Image.Resampling.BILINEAR, box)
        return np.asarray(cropped.convert("RGB"))


def _read(folder: str) -> List[bytes]:
    files = []
    for path in sorted(glob.glob(glob.escape(folder) + "/*.jpg")):
        with open(path, "rb") as file:
            files.append(file.read())
    return files


def _generate() -> List[bytes]:
    rng, files = np.random.default_rng(0), []
    for _ in range(GENERATED):
        pixels = np.zeros((375, 500, 3), "float32")
        for side, share in {6: 0.5, 40: 0.3, 250: 0.2}.items():
            noise = Image.fromarray(rng.integers(256, size=(side, side, 3), dtype="u1"))
            pixels += share * np.asarray(noise.resize((500, 375)), "float32")
        file = io.BytesIO()
        Image.fromarray(pixels.astype("u1")).save(file, "JPEG", quality=90)
        files.append(file.getvalue())
    return files
