"""The built-in toy dataset of moving squares and circles, and a scorer of samples against its captions."""

import itertools
import math
from typing import Any

import numpy as np
import torch

from data.buckets import MIN_AREA_FRACTION, Bucket, buckets_key
from data.dataset import Dataset, Sample
from models.runtime.config import Shape, Size
from models.runtime.rng import make_generator
from models.stdit import STILL_FPS

COLOURS = {"red": (230, 60, 60), "green": (60, 200, 80), "blue": (70, 110, 240), "yellow": (240, 210, 60)}
SHAPES = ("square", "circle")
DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}  # (rows, columns)
BACKGROUND = np.array((24, 24, 28), dtype=np.float32)
KINDS = list(itertools.product(COLOURS, SHAPES, DIRECTIONS))
CAPTIONS = [f"a {colour} {shape} moving {direction}" for colour, shape, direction in KINDS]
FPS = 10.0
RADII = (4, 6)  # at 32x32
EPISODE_FRAMES = 16


def coverage(shape: str, rows: np.ndarray, columns: np.ndarray, radius: float) -> np.ndarray:
    """How much of each pixel the shape covers, given the pixels' offsets from its centre."""
    if shape == "circle":
        return (radius + 0.5 - np.hypot(rows, columns)).clip(0, 1)
    return (radius + 0.5 - np.abs(rows)).clip(0, 1) * (radius + 0.5 - np.abs(columns)).clip(0, 1)


def draw_clip(
    colour: tuple[int, int, int], shape: str, direction: str, size: Shape, rng: np.random.Generator
) -> np.ndarray:
    """A uint8 clip (T, H, W, 3) whose object always stays in view.

    At 32x32 the object is 8 to 12 pixels wide and moves 2 pixels a frame, up to 18 pixels in all.
    """
    frames, height, width = size
    scale = min(height, width) / 32
    radius = rng.uniform(*RADII) * scale
    velocity = np.array(DIRECTIONS[direction]) * scale * min(2, 18 / max(frames - 1, 1))
    travel = velocity * (frames - 1)
    low = radius - np.minimum(travel, 0)
    high = (height, width) - np.maximum(travel, 0) - radius
    start = low + (high - low) * rng.random(2)  # rng.uniform is slow with arrays as its bounds
    return draw_path(colour, shape, radius, start + np.arange(frames)[:, None] * velocity, (height, width))


def draw_path(
    colour: tuple[int, int, int], shape: str, radius: float, path: np.ndarray, size: Size
) -> np.ndarray:
    """A uint8 clip (T, H, W, 3) of an object whose centres are `path` (T, 2), as rows and columns."""
    height, width = size
    centres = (path - 0.5).astype(np.float32)[:, :, None, None]
    rows = np.arange(height, dtype=np.float32)[:, None] - centres[:, 0]  # (T, H, 1)
    columns = np.arange(width, dtype=np.float32) - centres[:, 1]  # (T, 1, W)
    alpha = coverage(shape, rows, columns, radius)
    # Blending is far quicker with the channels first.
    background = BACKGROUND[:, None, None, None]
    contrast = np.array(colour, np.float32)[:, None, None, None] - background
    pixels = alpha * contrast
    pixels += background + 0.5
    return pixels.astype(np.uint8).transpose(1, 2, 3, 0)


class ShapesDataset(Dataset):
    """`count` clips, drawn at any size. `name` seeds them, which keeps training and validation apart."""

    built_in = True

    def __init__(self, name: str, count: int, buckets: list[Bucket]) -> None:
        # Rows pose as square files of each bucket's area and length in turn, so every bucket gets some.
        sizes = []
        for bucket in buckets:
            if bucket.keep:
                side = max(1, math.ceil(math.sqrt(bucket.min_area / MIN_AREA_FRACTION)))
                sizes.append((bucket.frames, side, side))
        if not buckets[0].from_file:  # without a bucket file, the bucket for stills stays empty
            sizes = sizes[:1]
        row_sizes = np.array(sizes)[np.arange(count) // len(CAPTIONS) % len(sizes)]
        super().__init__(row_sizes, buckets, f"shapes {count} {buckets_key(buckets)}", FPS)
        self.name = f"shapes/{name}"

    def row(self, i: int) -> dict[str, Any]:
        radius = make_generator(0, self.name, i).uniform(*RADII)  # at 32x32; the clip's first random draw
        return {"path": self.key(i), "caption": self.caption(i), "columns": {"radius": radius}}

    def caption(self, i: int) -> str:
        return CAPTIONS[i % len(CAPTIONS)]

    def key(self, i: int) -> str:
        return f"{self.name} {i}"

    def locate(self, i: int, length: int, starts: list[float]) -> list[Sample]:
        """A clip is drawn as long as it is asked for, so it has one window."""
        row = self.row(i)
        fps = STILL_FPS if length == 1 else FPS
        sample = {
            "frames": np.arange(length),
            "text": row["caption"],
            "fps": fps,
            "columns": row["columns"],
        }
        return [dict(sample) for _ in starts]

    def read(self, i: int, frames: list[int], size: Size) -> np.ndarray:
        colour, outline, direction = KINDS[i % len(KINDS)]
        rng = make_generator(0, self.name, i)
        clip = draw_clip(COLOURS[colour], outline, direction, (max(frames) + 1, *size), rng)
        return clip if frames == list(range(len(clip))) else clip[frames]  # a whole clip needs no copy

    def sample(self, i: int, shape: Shape, rng: np.random.Generator) -> Sample:
        return self.window(i, shape, start=0)  # with no draw, which would shift those of an augmentation


class SteeredShapes(ShapesDataset):
    """Episodes without captions. An action is a step down and to the right, and walls stop the object."""

    def __init__(self, name: str, count: int, buckets: list[Bucket]) -> None:
        super().__init__(f"steered {name}", count, buckets)
        self.sizes[:, 0] = self.sizes[:, 0].clip(min=EPISODE_FRAMES)
        self.fingerprint = f"steered {self.fingerprint}"

    def caption(self, i: int) -> str:
        return ""

    def steps(self, i: int, frames: int) -> np.ndarray:
        """In pixels of 32x32. Row k led to frame k."""
        return make_generator(0, f"{self.name} steps", i).uniform(-3, 3, (frames, 2)).astype(np.float32)

    def actions(self, i: int, frames: np.ndarray) -> Sample:
        return {"actions": torch.from_numpy(self.steps(i, frames[-1] + 1)[frames[0] + 1 :])}

    def locate(self, i: int, length: int, starts: list[float]) -> list[Sample]:
        return [sample | self.actions(i, sample["frames"]) for sample in super().locate(i, length, starts)]

    def read(self, i: int, frames: list[int], size: Size) -> np.ndarray:
        colour, outline, _ = KINDS[i % len(KINDS)]
        rng = make_generator(0, self.name, i)
        scale = min(size) / 32
        radius = rng.uniform(*RADII) * scale
        low, high = radius, np.array(size) - radius
        path = [low + (high - low) * rng.random(2)]
        for step in self.steps(i, max(frames) + 1)[1:]:
            path.append((path[-1] + scale * step).clip(low, high))
        return draw_path(COLOURS[colour], outline, radius, np.array(path)[frames], size)


def classify_clip(
    frames: np.ndarray, colours: dict[str, tuple[int, int, int]] = COLOURS
) -> dict[str, str | None]:
    """The colour, shape and direction seen in uint8 (T, H, W, 3), each None if there is no clear answer."""
    labels: dict[str, str | None] = {"colour": None, "shape": None, "direction": None}
    scale = min(frames.shape[1:3]) / 32
    contrast = np.linalg.norm(frames - BACKGROUND, axis=-1)  # (T, H, W)
    foreground = contrast > 100
    area = foreground.sum((1, 2))
    if area.min() < 16 * scale**2 or area.max() > 300 * scale**2:  # the dataset's objects cover 50 to 144
        return labels

    core_colour = frames[contrast >= np.median(contrast[foreground])].mean(0)
    distances = {name: np.linalg.norm(core_colour - colour) for name, colour in colours.items()}
    nearest = min(distances, key=lambda name: distances[name])
    labels["colour"] = nearest if distances[nearest] < 70 else None

    grid = np.indices(frames.shape[1:3])
    alpha = (contrast / np.linalg.norm(core_colour - BACKGROUND)).clip(0, 1) * (contrast > 40)
    centres = np.einsum("thw,ahw->ta", alpha, grid) / alpha.sum((1, 2))[:, None]
    travel = centres[-1] - centres[0]
    min_travel = scale * min(len(frames) - 1, 9)  # half as far as the dataset's objects move
    for name, (down, across) in DIRECTIONS.items():
        along = travel @ (down, across)
        sideways = abs(travel @ (across, down))
        if along > max(2 * sideways, min_travel, 0):
            labels["direction"] = name

    # Compare each frame with a crisp square and circle of the same area and centre. A blur is near neither.
    rows, columns = np.moveaxis(grid - centres[:, :, None, None], 1, 0)
    mass = alpha.sum((1, 2))[:, None, None]
    radii = {"square": np.sqrt(mass) / 2, "circle": np.sqrt(mass / np.pi)}
    errors = {
        name: np.square(alpha - coverage(name, rows, columns, radius)).sum() / mass.sum()
        for name, radius in radii.items()
    }
    best = min(errors, key=lambda name: errors[name])
    labels["shape"] = best if errors[best] < 0.04 else None
    return labels


def score(clips: list[np.ndarray], captions: list[str]) -> dict[str, int]:
    """How many clips have the colour, the shape and the direction that their caption names."""
    correct = {"colour": 0, "shape": 0, "direction": 0}
    for clip, caption in zip(clips, captions, strict=True):
        for attribute, label in classify_clip(clip).items():
            correct[attribute] += label in caption.split()
    return correct


def score_text(clips: list[np.ndarray], captions: list[str]) -> str:
    """The score as a line of text, or "" if these are not built-in captions."""
    if not captions or not set(captions) <= set(CAPTIONS):
        return ""
    return ", ".join(f"{name} {correct}/{len(clips)}" for name, correct in score(clips, captions).items())
