"""Buckets: the sizes and lengths that a run trains at, and the chance that each takes a given clip."""

import hashlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace

import numpy as np

Size = tuple[int, int]  # height, width
Shape = tuple[int, int, int]  # frames, height, width
NEVER = 1e-9  # a chance below this is rounding


@dataclass(frozen=True)
class Bucket:
    resolution: str
    frames: int
    batch_size: int
    sizes: tuple[tuple[float, Size], ...]  # by aspect ratio H / W
    lengths: tuple[int, float]  # the shortest and longest clip that it takes
    min_area: float = 0
    keep: float = 1  # a clip that is not kept goes to the next resolution
    take: float = 1  # a clip that is not taken goes to the next shorter length


def one_size(size: Size, frames: int, batch_size: int, pad: bool = False) -> list[Bucket]:
    """The buckets of a run without a bucket file: every clip that is long enough, and stills, at one size.

    With `pad`, every file is taken, and a short one repeats its last frame.
    """
    name, sizes = f"{size[0]}x{size[1]}", ((size[0] / size[1], size),)
    if frames == 1 or pad:
        return [Bucket(name, frames, batch_size, sizes, (0, math.inf))]
    return [Bucket(name, frames, batch_size, sizes, (frames, math.inf)), Bucket(name, 1, batch_size, sizes, (1, 1))]


def buckets_key(buckets: list[Bucket]) -> str:
    """Changes when an epoch's batches would. --batch-size is left out: a resume converts its place to a new one."""
    rules = [astuple(bucket if bucket.min_area else replace(bucket, batch_size=1)) for bucket in buckets]
    return hashlib.sha256(repr(rules).encode()).hexdigest()[:16]


def chances(sizes: np.ndarray, buckets: list[Bucket]) -> Iterator[tuple[Bucket, np.ndarray]]:
    """Each bucket, with the chance that each row of `sizes` (N, 3: frames, height, width) lands in it.

    A clip is offered to the resolutions from large to small, and within one to the lengths from long to short.
    """
    frames, area = sizes[:, 0], sizes[:, 1].astype(np.int64) * sizes[:, 2]
    unplaced = np.ones(len(sizes))
    for _, lengths in itertools.groupby(buckets, lambda bucket: bucket.resolution):
        offered = unplaced.copy()
        for bucket in lengths:
            fits = (area >= bucket.min_area) & (bucket.lengths[0] <= frames) & (frames <= bucket.lengths[1])
            taken = offered * fits * bucket.take
            offered -= taken
            unplaced -= taken * bucket.keep
            yield bucket, taken * bucket.keep


def by_shape(sizes: np.ndarray, rows: np.ndarray, bucket: Bucket) -> Iterator[tuple[Shape, np.ndarray]]:
    """Split rows among a bucket's sizes by the nearest aspect ratio, keeping their order."""
    ratios, inverse = np.unique(sizes[rows, 1] / sizes[rows, 2], return_inverse=True)
    nearest = np.abs(ratios[:, None] - [ratio for ratio, _ in bucket.sizes]).argmin(1)
    for index in np.unique(nearest):
        yield (bucket.frames, *bucket.sizes[index][1]), rows[nearest[inverse] == index]


def reachable(sizes: np.ndarray, buckets: list[Bucket]) -> Iterator[tuple[Bucket, Shape, np.ndarray]]:
    """Every shape that some epoch can use, with the rows that can have it."""
    for bucket, chance in chances(sizes, buckets):
        for shape, rows in by_shape(sizes, np.flatnonzero(chance > NEVER), bucket):
            yield bucket, shape, rows
