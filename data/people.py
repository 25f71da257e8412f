"""The pose model's dataset: pairs of photos of one person in two poses."""

import functools
import io
import os
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from data.dataset import Dataset, Index, Sample
from data.formats.images import open_picture, to_display_rgb
from data.formats.media import as_unreadable
from data.formats.probe import UnreadableError
from models.pose_map import PoseMap
from models.runtime.config import Shape, Size
from models.runtime.console import InputError, import_extra

_MAX_ZOOM = 1.05


class Photo(NamedTuple):
    name: str  # relative to the dataset's root
    path: Path
    joints: np.ndarray  # (18, 2), as fractions of the width and height


@functools.cache
def open_lmdb(folder: Path) -> Any:
    """The database is read-only and has no locks, so that forked workers can share it."""
    lmdb = import_extra("lmdb", "lmdb", f"reading {folder}")
    try:
        return lmdb.open(os.fspath(folder), readonly=True, lock=False, readahead=False)
    except lmdb.Error as error:
        raise InputError(f"{folder} is not a readable LMDB: {error}") from None


def open_photo(name: str, path: Path, lmdb: Path | None) -> AbstractContextManager[Image.Image]:
    """Open a photo from the LMDB if there is one, else from its file. The pixels are not decoded yet."""
    if not lmdb:
        if not path.is_file():
            raise UnreadableError(path, "no such file")
        return open_picture(path)
    key = os.path.splitext(name)[0].encode(errors="replace") + b".png"
    with open_lmdb(lmdb).begin() as transaction:
        if content := transaction.get(key):
            return Image.open(io.BytesIO(content), formats=["PNG", "JPEG"])
    raise UnreadableError(path, f"no such entry in {lmdb.name}")


@dataclass(eq=False)
class PeopleDataset(Dataset):
    """Pairs of a source and a target photo. Photos are stretched to the training size, not cropped."""

    photos: list[Photo]
    rows: list[tuple[int, list[int]]]  # a target and its possible sources, as indices into `photos`
    pose_map: PoseMap
    lmdb: Path | None
    index: Index
    augment: bool = False

    noun = "pairs"

    def row(self, i: int) -> dict[str, Any]:
        target, _ = self.rows[i]
        return {"path": str(self.photos[target].path), "caption": "", "columns": {}}

    def subset(self, targets: Collection[int]) -> "PeopleDataset":
        rows = [(target, sources) for target, sources in self.rows if target in targets]
        return replace(self, rows=rows, sizes=np.ones((len(rows), 3), int))

    def files(self) -> set[str]:
        """The real paths of the photos that the rows use, as targets or as sources."""
        indices = {target for target, _ in self.rows}
        source_lists = {id(sources): sources for _, sources in self.rows}  # a person's rows share one list
        indices.update(*source_lists.values())
        return {os.path.realpath(self.photos[index].path) for index in indices}

    def load(self, photo: Photo, shape: Shape, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The image (3, H, W) and its pose map. With `augment`, both get a random zoom and crop."""
        _, height, width = shape
        with (
            self.index.reading(str(photo.path)),
            as_unreadable(photo.path),
            open_photo(photo.name, photo.path, self.lmdb) as original,
        ):
            image = to_display_rgb(original).resize((width, height), Image.Resampling.BICUBIC)
        zoom = rng.uniform(1, _MAX_ZOOM) if self.augment else 1
        image = image.resize((int(width * zoom), int(height * zoom)), Image.Resampling.BICUBIC)
        left = rng.integers(image.width - width + 1)
        top = rng.integers(image.height - height + 1)
        pixels = np.asarray(image)[top : top + height, left : left + width]
        joints = photo.joints * image.size - (left, top)
        return pixels.transpose(2, 0, 1), self.pose_map(joints, (height, width))

    def example(self, size: Size) -> tuple[np.ndarray, np.ndarray]:
        """A source photo (H, W, 3), and the joints of a target pose as fractions of the width and height."""
        source = self.sample(0, (1, *size), np.random.default_rng(0))["photos"][0]
        target, _ = self.rows[0]
        return source.permute(1, 2, 0).numpy(), self.photos[target].joints

    def sample(self, i: int, shape: Shape, rng: np.random.Generator) -> Sample:
        """uint8 "photos" (2, 3, H, W) and "poses" (2, 20, H, W): the source, then the target."""
        target, sources = self.rows[i]
        source = target
        while source == target:  # the list of sources may include the target
            source = sources[rng.integers(len(sources))]
        source_image, source_pose = self.load(self.photos[source], shape, rng)
        target_image, target_pose = self.load(self.photos[target], shape, rng)
        photos = torch.from_numpy(np.stack([source_image, target_image]))
        poses = torch.from_numpy(np.stack([source_pose, target_pose]))
        if self.augment and rng.random() < 0.5:  # as in PIDM, left and right joints keep their colours
            photos, poses = photos.flip(-1), poses.flip(-1)
        return {"photos": photos, "poses": poses}
