"""Buckets: the resolutions, aspect ratios and lengths that a run trains at, and which clips go to each.

A bucket file is {resolution: {frames: [probability, batch size]}}, as JSON or in an Open-Sora config.
"""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from data.formats.parsers import read_settings, shorten, unique_dict
from data.resolutions import FRAME_NAMES, aspect_table, resolution_name
from models.runtime.config import MAX_FRAMES, Shape, Size
from models.runtime.console import InputError, print0
from models.vae.base import Grid

MAX_BATCH = 65536
MAX_BUCKETS = 1000
MIN_PROBABILITY = 1e-9  # a probability below this is rounding error

MIN_AREA_FRACTION = 0.8  # a bucket takes clips down to this share of its area


@dataclass(frozen=True)
class Bucket:
    resolution: str
    frames: int
    batch_size: int
    sizes: tuple[tuple[float, Size], ...]  # pairs of an aspect ratio H / W and its size
    lengths: tuple[int, float]  # the shortest and longest clip that it takes, in frames
    min_area: float = 0  # the smallest H * W that it takes
    keep: float = 1  # the probability that a taken clip stays, and does not go to the next resolution
    take: float = 1  # the probability that a clip is taken, and does not go to the next shorter length

    @property
    def from_file(self) -> bool:
        """Whether a bucket file lists it. The buckets of --size take clips of any area."""
        return self.min_area > 0


def single_size_buckets(
    size: Size, frames: int, batch_size: int, pad: bool = False, turns: bool = False
) -> list[Bucket]:
    """The buckets of a run without a bucket file: every clip that is long enough, and stills, at one size.

    With `pad`, every file is taken, and a short one repeats its last frame. With `turns`, a clip of the other
    orientation has its height and width swapped.
    """
    height, width = size
    name = f"{height}x{width}"
    sizes: tuple[tuple[float, Size], ...] = ((height / width, size),)
    if turns and height != width:
        sizes += ((width / height, (width, height)),)
    if frames == 1 or pad:
        return [Bucket(name, frames, batch_size, sizes, lengths=(0, math.inf))]
    return [
        Bucket(name, frames, batch_size, sizes, lengths=(frames, math.inf)),
        Bucket(name, 1, batch_size, sizes, lengths=(1, 1)),
    ]


def snap_buckets(buckets: list[Bucket], grid: Grid) -> list[Bucket]:
    """Round a bucket file's sizes to those that the model takes. Any other size, or a length, must fit as it is."""
    # A model that takes no stills leaves their buckets out. If there are no others, `check_frames` refuses them.
    buckets = [bucket for bucket in buckets if bucket.frames > 1 or grid.stills] or buckets
    snapped = []
    for bucket in buckets:
        if bucket.keep:
            grid.check_frames(bucket.frames)
        if not bucket.from_file:
            grid.check_size(bucket.sizes[0][1])
        snapped.append(
            replace(bucket, sizes=tuple((ratio, grid.round_size(size)) for ratio, size in bucket.sizes))
        )
    if snapped != buckets:
        print0(f"the buckets' sizes are rounded to multiples of {grid.side}, as this model needs")
    return snapped


def buckets_key(buckets: list[Bucket]) -> str:
    """Changes when an epoch's batches would. It omits --batch-size, as a resume converts its position."""
    rules = []
    for bucket in buckets:  # checkpoints hold the hash of this text, so it must never change
        batch_size = bucket.batch_size if bucket.from_file else 1
        rules.append(
            f"('{bucket.resolution}', {bucket.frames}, {batch_size}, {bucket.sizes}, {bucket.lengths}, "
            f"{bucket.min_area}, {bucket.keep}, {bucket.take})"
        )
    return hashlib.sha256(f"[{', '.join(rules)}]".encode()).hexdigest()[:16]


def bucket_probabilities(sizes: np.ndarray, buckets: list[Bucket]) -> Iterator[tuple[Bucket, np.ndarray]]:
    """Each bucket, with the probability (N,) that it gets each row of `sizes` (N, 3: T, H, W).

    A clip is offered to resolutions from large to small, and within each to lengths from long to short.
    """
    frames = sizes[:, 0]
    area = sizes[:, 1].astype(np.int64) * sizes[:, 2]
    unassigned = np.ones(len(sizes))
    for _, same_resolution in itertools.groupby(buckets, lambda bucket: bucket.resolution):
        offered = unassigned.copy()
        for bucket in same_resolution:
            shortest, longest = bucket.lengths
            fits = (area >= bucket.min_area) & (shortest <= frames) & (frames <= longest)
            taken = offered * fits * bucket.take
            offered -= taken
            unassigned -= taken * bucket.keep
            yield bucket, taken * bucket.keep


def group_by_shape(
    sizes: np.ndarray, rows: np.ndarray, bucket: Bucket
) -> Iterator[tuple[Shape, np.ndarray]]:
    """Split rows among a bucket's sizes by the nearest aspect ratio, keeping their order."""
    ratios, inverse = np.unique(sizes[rows, 1] / sizes[rows, 2], return_inverse=True)
    nearest = np.abs(ratios[:, None] - [ratio for ratio, _ in bucket.sizes]).argmin(1)
    for index in np.unique(nearest):
        _, size = bucket.sizes[index]
        yield (bucket.frames, *size), rows[nearest[inverse] == index]


def reachable_shapes(
    sizes: np.ndarray, buckets: list[Bucket]
) -> Iterator[tuple[Bucket, Shape, np.ndarray]]:
    """Every shape that some epoch can use, with its bucket and the rows that can have it."""
    for bucket, probability in bucket_probabilities(sizes, buckets):
        for shape, rows in group_by_shape(sizes, np.flatnonzero(probability > MIN_PROBABILITY), bucket):
            yield bucket, shape, rows


EXAMPLE = '{"240p": {"51": [1.0, 8]}}'
BucketTable = dict[str, dict[int, Any]]  # a bucket file whose keys are checked, but not yet its entries


def frame_count(key: object) -> int:
    name = str(key).strip().lower()
    frames = int(name) if re.fullmatch("[0-9]{1,9}", name) else FRAME_NAMES.get(name, 0)
    if not 1 <= frames <= MAX_FRAMES:
        raise InputError(
            f"{shorten(repr(key))} is not a number of frames from 1 to {MAX_FRAMES:,}, "
            f"nor one of {', '.join(FRAME_NAMES)}"
        )
    return frames


def parse_bucket_table(content: Any) -> BucketTable:
    config = content.get("bucket_config", content) if isinstance(content, dict) else None
    if not (config and isinstance(config, dict) and all(isinstance(v, dict) for v in config.values())):
        raise InputError(f"expected a bucket_config such as {EXAMPLE}")
    if sum(map(len, config.values())) > MAX_BUCKETS:
        raise InputError(f"more than the limit of {MAX_BUCKETS:,} buckets")
    table = []
    for key, entries in config.items():
        name = resolution_name(key)
        by_length = unique_dict([(frame_count(frames), entry) for frames, entry in entries.items()])
        table.append((name, by_length))
    return unique_dict(table)


def parse_bucket(name: str, frames: int, entry: Any) -> Bucket:
    """`entry` is [keep, batch size] or [[keep, take], batch size]. A null batch size keeps no clip."""
    match entry:
        case [[keep, take], batch_size]:
            pass
        case [keep, batch_size]:
            take = 1
        case _:
            keep = take = batch_size = -1  # refused below
    probabilities_ok = all(type(p) in (int, float) and 0 <= p <= 1 for p in (keep, take))
    is_whole = type(batch_size) in (int, float) and batch_size % 1 == 0
    min_batch_size = 1 if keep else 0
    batch_size_ok = batch_size is None or (is_whole and min_batch_size <= batch_size <= MAX_BATCH)
    if not (probabilities_ok and batch_size_ok):
        raise InputError(
            f"{name}, {frames} frames: {shorten(entry)} is not [probability from 0 to 1, batch size from "
            f"1 to {MAX_BATCH:,} or null]. bench_buckets.py turns ranges into batch sizes"
        )
    area, sizes = aspect_table(name)
    return Bucket(
        resolution=name,
        frames=frames,
        batch_size=int(batch_size or 1),
        sizes=sizes,
        lengths=(1, 1) if frames == 1 else (frames, math.inf),
        min_area=MIN_AREA_FRACTION * area,
        keep=float(keep) if batch_size else 0.0,
        take=float(take),
    )


def parse_buckets(table: BucketTable) -> list[Bucket]:
    """The buckets from the largest resolution to the smallest, and within each from long to short."""
    buckets = []
    for name in sorted(table, key=lambda name: -aspect_table(name)[0]):
        for frames in sorted(table[name], reverse=True):
            buckets.append(parse_bucket(name, frames, table[name][frames]))
    if not any(bucket.keep * bucket.take for bucket in buckets):
        raise InputError("no bucket has both a probability above 0 and a batch size")
    return buckets


def read_buckets(path: Path) -> list[Bucket]:
    content = read_settings(path, ("bucket_config",))
    try:
        return parse_buckets(parse_bucket_table(content))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
