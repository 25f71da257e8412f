"""The dataset of people's photos: pairs of one person in two poses, from files or DeepFashion's LMDB."""

import functools
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from data.buckets import Bucket, Shape
from data.clips import report_problem
from data.media import blaming
from data.pictures import open_picture, shown
from data.pose_map import PoseMap
from data.probe import UnreadableError
from models.messages import InputError, require


class Photo(NamedTuple):
    path: Path
    joints: np.ndarray  # (18, 2), as fractions of the width and height
    key: bytes = b""  # in the LMDB


@functools.cache
def database(folder: Path) -> Any:
    """Read-only and without locks, so forked workers can share it."""
    lmdb = require("lmdb", "lmdb", f"reading {folder}")
    try:
        return lmdb.open(os.fspath(folder), readonly=True, lock=False, readahead=False)
    except lmdb.Error as error:
        raise InputError(f"{folder} is not a readable LMDB: {error}") from None


def open_photo(path: Path, key: bytes, lmdb: Path | None) -> Image.Image:
    """Its pixels are not read yet."""
    if not lmdb:
        if not path.is_file():
            raise UnreadableError(path, "no such file")
        return open_picture(path)
    with database(lmdb).begin() as transaction:
        if content := transaction.get(key):
            return Image.open(io.BytesIO(content), formats=["PNG", "JPEG"])
    raise UnreadableError(path, f"no such entry in {lmdb.name}")


@dataclass
class People:
    """A row is a target photo and the photos that may be its source. Photos are stretched to the size, not cropped."""

    photos: list[Photo]
    rows: list[tuple[int, list[int]]]
    sizes: np.ndarray
    buckets: list[Bucket]
    pose_map: PoseMap
    lmdb: Path | None
    out: Path
    fingerprint: str
    augment: bool
    noun, fps = "pairs", 1.0

    def caption(self, row: int) -> str:
        return ""

    def load(self, photo: Photo, shape: Shape, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The picture (3, H, W) and its pose map. In training, each is zoomed by up to 5 % and cropped back."""
        _, height, width = shape
        try:
            with blaming(photo.path), open_photo(photo.path, photo.key, self.lmdb) as image:
                picture = shown(image).resize((width, height), Image.Resampling.BICUBIC)
        except UnreadableError as error:
            report_problem(self.out, str(photo.path), f"{error.reason}; going on without it")
            raise
        zoom = rng.uniform(1, 1.05) if self.augment else 1
        zoomed = (int(width * zoom), int(height * zoom))
        left, top = rng.integers(zoomed[0] - width + 1), rng.integers(zoomed[1] - height + 1)
        pixels = np.asarray(picture.resize(zoomed, Image.Resampling.BICUBIC))[top : top + height, left : left + width]
        return pixels.transpose(2, 0, 1), self.pose_map(photo.joints * zoomed - (left, top), (height, width))

    def sample(self, row: int, shape: Shape, rng: np.random.Generator) -> dict[str, Any]:
        """uint8 "photos" (2, 3, H, W) and "poses" (2, 20, H, W): the source, then the target."""
        target, sources = self.rows[row]
        while (source := sources[rng.integers(len(sources))]) == target:
            pass
        pair = [self.load(self.photos[index], shape, rng) for index in (source, target)]
        photos, poses = (torch.from_numpy(np.stack(both)) for both in zip(*pair, strict=True))
        if self.augment and rng.random() < 0.5:  # left and right joints keep their colours, as in the original
            photos, poses = photos.flip(-1), poses.flip(-1)
        return {"photos": photos, "poses": poses}
