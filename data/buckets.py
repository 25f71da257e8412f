"""Buckets: the sizes and lengths that a run trains at, and the chance that each takes a given clip."""

import functools
import hashlib
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from data.formats.parsers import read_settings, unique_dict
from models.compat import keep_old_names
from models.runtime.console import InputError

MAX_SIDE = 16384
MAX_FRAMES = 100_000

Size = tuple[int, int]  # height, width
Shape = tuple[int, int, int]  # frames, height, width
MIN_PROBABILITY = 1e-9  # a chance below this is rounding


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


def single_size_buckets(size: Size, frames: int, batch_size: int, pad: bool = False) -> list[Bucket]:
    """The buckets of a run without a bucket file: every clip that is long enough, and stills, at one size.

    With `pad`, every file is taken, and a short one repeats its last frame.
    """
    name, sizes = f"{size[0]}x{size[1]}", ((size[0] / size[1], size),)
    if frames == 1 or pad:
        return [Bucket(name, frames, batch_size, sizes, (0, math.inf))]
    return [
        Bucket(name, frames, batch_size, sizes, (frames, math.inf)),
        Bucket(name, 1, batch_size, sizes, (1, 1)),
    ]


def buckets_key(buckets: list[Bucket]) -> str:
    """Changes when an epoch's batches would. --batch-size is left out: a resume converts its place to a new one."""
    rules = [astuple(bucket if bucket.min_area else replace(bucket, batch_size=1)) for bucket in buckets]
    return hashlib.sha256(repr(rules).encode()).hexdigest()[:16]


def bucket_probabilities(sizes: np.ndarray, buckets: list[Bucket]) -> Iterator[tuple[Bucket, np.ndarray]]:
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


def group_by_shape(
    sizes: np.ndarray, rows: np.ndarray, bucket: Bucket
) -> Iterator[tuple[Shape, np.ndarray]]:
    """Split rows among a bucket's sizes by the nearest aspect ratio, keeping their order."""
    ratios, inverse = np.unique(sizes[rows, 1] / sizes[rows, 2], return_inverse=True)
    nearest = np.abs(ratios[:, None] - [ratio for ratio, _ in bucket.sizes]).argmin(1)
    for index in np.unique(nearest):
        yield (bucket.frames, *bucket.sizes[index][1]), rows[nearest[inverse] == index]


def reachable_shapes(
    sizes: np.ndarray, buckets: list[Bucket]
) -> Iterator[tuple[Bucket, Shape, np.ndarray]]:
    """Every shape that some epoch can use, with the rows that can have it."""
    for bucket, chance in bucket_probabilities(sizes, buckets):
        for shape, rows in group_by_shape(sizes, np.flatnonzero(chance > MIN_PROBABILITY), bucket):
            yield bucket, shape, rows


# Open-Sora's resolution names and the sizes that each stands for. Its released weights were trained at these.


VIDEO_AREAS = {
    "144p": 36864,
    "240p": 102240,
    "360p": 230400,
    "480p": 409920,
    "720p": 921600,
    "1080p": 2073600,
}
VIDEO_AREAS |= {"2k": 3686400, "4k": 8294400}
RESOLUTIONS = VIDEO_AREAS | {str(side): side**2 for side in (256, 512, 1024, 2048, 2880)}  # areas in pixels
FRAME_NAMES = {name: 51 * 2**k for k in range(5) for name in (f"{2 * 2**k}s", f"{2**k}x")}

# H / W under the original's labels. Its "50:27" is really 1 / 0.48.
ASPECTS = {
    "3:8": 3 / 8,
    "9:21": 9 / 21,
    "12:25": 0.48,
    "1:2": 1 / 2,
    "9:17": 9 / 17,
    "27:50": 1 / 1.85,
    "9:16": 9 / 16,
}
ASPECTS |= {"5:8": 5 / 8, "2:3": 2 / 3, "3:4": 3 / 4, "1:1": 1, "4:3": 4 / 3, "3:2": 3 / 2, "16:9": 16 / 9}
ASPECTS |= {"17:9": 17 / 9, "2:1": 2, "50:27": 1 / 0.48}
NARROWER = {("240p", 0.67), ("480p", 0.48), ("480p", 1.33)}  # by one pixel than the formula gives

# The wide half of the square family, in sixteenths of the side, and in units of 64 pixels for 2880.
WIDE = "8x32 8x31 8x30 8x29 9x28 9x27 9x26 10x25 10x24 11x23 11x22 11x21 12x21 12x20 13x19 13x18 14x18 14x17 15x17 15x16"
WIDE_2880 = (
    "22x90 22x87 22x84 22x81 25x78 25x75 25x73 28x70 28x67 30x64 30x61 30x59 33x60 33x56 36x53 36x50 39x50 39x47 "
    "42x47 42x45"
)


def video_size(name: str, aspect: float) -> Size:
    def whole(side: float) -> int:
        return math.floor(side + 1e-4) if name == "144p" else 2 * (math.ceil(side + 1e-4) // 2)

    height = whole(math.sqrt(VIDEO_AREAS[name] * aspect))
    return height, whole(height / aspect) - ((name, round(aspect, 2)) in NARROWER)


def square_sizes(side: int) -> list[tuple[float, Size]]:
    text, unit = (WIDE_2880, 64) if side == 2880 else (WIDE, side // 16)
    wide = [(int(h) * unit, int(w) * unit) for h, w in (pair.split("x") for pair in text.split())]
    tall = [(w, h) for h, w in reversed(wide) if (h, w) != wide[11]]  # that one has no transpose
    sizes = [*wide, (side, side), *tall]
    keys = [round(h / w, 2) for h, w in sizes]
    if side == 2880:
        keys[:4], keys[-1] = [0.25, 0.26, 0.27, 0.28], 4.0
    return list(zip(keys, sizes, strict=True))


@functools.cache
def aspect_table(name: str) -> tuple[int, tuple[tuple[float, Size], ...]]:
    """The area of a resolution name or an exact HxW, and its sizes under their two-decimal H / W keys."""
    if name in VIDEO_AREAS:
        return VIDEO_AREAS[name], tuple(
            (round(aspect, 2), video_size(name, aspect)) for aspect in ASPECTS.values()
        )
    if name in RESOLUTIONS:
        return RESOLUTIONS[name], tuple(square_sizes(int(name)))
    height, width = map(int, name.split("x"))
    return height * width, ((height / width, (height, width)),)


def named_size(resolution: str, aspect_ratio: str) -> Size:
    """The size of a resolution name at an aspect ratio H:W."""
    if resolution.lower() not in RESOLUTIONS or aspect_ratio not in ASPECTS:
        raise InputError(
            f"--resolution is one of {', '.join(RESOLUTIONS)}; --aspect-ratio (H:W) of {', '.join(ASPECTS)}"
        )
    return min(
        aspect_table(resolution.lower())[1], key=lambda entry: abs(entry[0] - ASPECTS[aspect_ratio])
    )[1]


# Bucket files, {resolution: {frames: [probability, batch size]}}, as JSON or in an Open-Sora config.


MAX_BATCH, MAX_BUCKETS = 65536, 1000
EXAMPLE = '{"240p": {"51": [1.0, 8]}}'
BucketTable = dict[str, dict[int, Any]]  # the entries as written, under checked names


def resolution_name(key: object) -> str:
    name = re.sub(r"\s", "", str(key).lower().replace("×", "x"))
    exact = re.fullmatch(r"([1-9][0-9]{0,4})x([1-9][0-9]{0,4})", name)
    if name in RESOLUTIONS or (exact and max(map(int, exact.groups())) <= MAX_SIDE):
        return name
    raise InputError(
        f"{key!r} is not a resolution: use HxW up to {MAX_SIDE:,} a side, or {', '.join(RESOLUTIONS)}"
    )


def frame_count(key: object) -> int:
    name = str(key).strip().lower()
    frames = FRAME_NAMES.get(name) or (int(name) if re.fullmatch("[0-9]{1,9}", name) else 0)
    if not 1 <= frames <= MAX_FRAMES:
        raise InputError(
            f"{key!r} is not a number of frames from 1 to {MAX_FRAMES:,}, nor one of {', '.join(FRAME_NAMES)}"
        )
    return frames


def parse_bucket_table(content: Any) -> BucketTable:
    content = content.get("bucket_config", content) if isinstance(content, dict) else None
    if (
        not content
        or not isinstance(content, dict)
        or not all(isinstance(v, dict) for v in content.values())
    ):
        raise InputError(f"expected a bucket_config such as {EXAMPLE}")
    if sum(map(len, content.values())) > MAX_BUCKETS:
        raise InputError(f"more than the limit of {MAX_BUCKETS:,} buckets")
    return unique_dict(
        [
            (
                resolution_name(key),
                unique_dict([(frame_count(frames), entry) for frames, entry in entries.items()]),
            )
            for key, entries in content.items()
        ]
    )


def parse_bucket(name: str, frames: int, entry: Any) -> Bucket:
    match entry:
        case [[keep, take], batch]:
            pass
        case [keep, batch]:
            take = 1
        case _:
            keep = take = batch = -1
    chances_fit = all(type(p) in (int, float) and 0 <= p <= 1 for p in (keep, take))
    batch_fits = batch is None or (
        type(batch) in (int, float) and bool(keep) <= batch <= MAX_BATCH and batch % 1 == 0
    )
    if not (chances_fit and batch_fits):
        raise InputError(
            f"{name}, {frames} frames: {str(entry)[:60]} is not [probability from 0 to 1, batch size from 1 to "
            f"{MAX_BATCH:,} or null]. bench_buckets.py turns ranges into batch sizes"
        )
    area, sizes = aspect_table(name)
    lengths = (1, 1) if frames == 1 else (frames, math.inf)
    return Bucket(
        name, frames, int(batch or 1), sizes, lengths, 0.8 * area, float(keep if batch else 0), float(take)
    )


def parse_buckets(table: BucketTable) -> list[Bucket]:
    """From the largest resolution to the smallest, and within each from long to short."""
    names = sorted(table, key=lambda name: -aspect_table(name)[0])
    buckets = [
        parse_bucket(name, n, table[name][n]) for name in names for n in sorted(table[name], reverse=True)
    ]
    if not any(bucket.keep * bucket.take for bucket in buckets):
        raise InputError("no bucket has both a probability above 0 and a batch size")
    return buckets


def read_buckets(path: Path) -> list[Bucket]:
    content = read_settings(path, ("bucket_config",))
    try:
        return parse_buckets(parse_bucket_table(content))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


keep_old_names(__name__)  # release 0.1's names still import from here
