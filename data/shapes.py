"""The built-in clips, a coloured square or circle that moves, and a scorer that reads the caption back from pixels."""

import itertools
import math
from typing import Any

import numpy as np
import torch

from data.buckets import Bucket, Shape, buckets_key
from models.compat import keep_old_names
from models.runtime.rng import make_generator
from models.stdit import STILL_FPS

COLOURS = {"red": (230, 60, 60), "green": (60, 200, 80), "blue": (70, 110, 240), "yellow": (240, 210, 60)}
SHAPES = ("square", "circle")
DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}  # (rows, columns)
BACKGROUND = np.array((24, 24, 28), dtype=np.float32)
KINDS = list(itertools.product(COLOURS, SHAPES, DIRECTIONS))
CAPTIONS = [f"a {colour} {shape} moving {direction}" for colour, shape, direction in KINDS]
FPS = 10.0


def coverage(shape: str, rows: np.ndarray, columns: np.ndarray, radius: float) -> np.ndarray:
    """How much of each pixel the shape covers, given the pixels' offsets from its centre."""
    if shape == "circle":
        return np.clip(radius + 0.5 - np.hypot(rows, columns), 0, 1)
    return np.clip(radius + 0.5 - np.abs(rows), 0, 1) * np.clip(radius + 0.5 - np.abs(columns), 0, 1)


def draw_clip(
    colour: tuple[int, int, int], shape: str, direction: str, size: Shape, rng: np.random.Generator
) -> np.ndarray:
    """uint8 (T, H, W, 3). At 32x32 the object is 8 to 12 pixels wide and moves 2 a frame; it always stays inside."""
    frames, height, width = size
    unit = min(height, width) / 32
    radius = rng.uniform(4, 6) * unit
    velocity = np.array(DIRECTIONS[direction]) * unit * min(2, 18 / max(frames - 1, 1))
    travel = velocity * (frames - 1)
    start = rng.uniform(radius - travel.clip(max=0), (height, width) - travel.clip(min=0) - radius)
    centres = (start + np.arange(frames)[:, None] * velocity - 0.5).astype(np.float32)[:, :, None, None]
    rows, columns = np.arange(height, dtype=np.float32)[:, None], np.arange(width, dtype=np.float32)
    alpha = coverage(shape, rows - centres[:, 0], columns - centres[:, 1], radius)
    ground, contrast = (
        x[:, None, None, None] for x in (BACKGROUND, np.array(colour, np.float32) - BACKGROUND)
    )
    return (
        (ground + 0.5 + alpha * contrast).astype(np.uint8).transpose(1, 2, 3, 0)
    )  # channels first is far quicker


class ShapesDataset:
    """A dataset of `count` clips, drawn at any size. `name` keeps training and validation apart."""

    def __init__(self, name: str, count: int, buckets: list[Bucket]) -> None:
        self.name, self.buckets, self.fps = name, buckets, FPS
        # Rows pose as square files of each bucket's area and length in turn, so that every bucket gets some.
        sides = [(b.frames, math.ceil(math.sqrt(b.min_area / 0.8)) or 1) for b in buckets if b.keep]
        sizes = [(frames, side, side) for frames, side in (sides if buckets[0].min_area else sides[:1])]
        self.sizes = np.array(sizes)[np.arange(count) // len(CAPTIONS) % len(sizes)]
        self.fingerprint = f"shapes {count} {buckets_key(buckets)}"

    def caption(self, row: int) -> str:
        return CAPTIONS[row % len(CAPTIONS)]

    def text(self, row: int, shape: Shape, start: float) -> str:
        return self.caption(row)

    def identity(self, row: int) -> str:
        return f"shapes/{self.name} {row}"

    def window(self, row: int, shape: Shape, start: float) -> dict[str, Any]:
        colour, outline, direction = KINDS[row % len(KINDS)]
        frames = draw_clip(
            COLOURS[colour], outline, direction, shape, make_generator(0, f"shapes/{self.name}", row)
        )
        video = torch.from_numpy(frames).permute(3, 0, 1, 2)
        return {"video": video, "text": self.caption(row), "fps": STILL_FPS if len(frames) == 1 else FPS}

    def sample(self, row: int, shape: Shape, rng: np.random.Generator) -> dict[str, Any]:
        return self.window(row, shape, 0)


def classify_clip(
    frames: np.ndarray, colours: dict[str, tuple[int, int, int]] = COLOURS
) -> dict[str, str | None]:
    """The colour, shape and direction seen in uint8 (T, H, W, 3). None means that there is no clear answer."""
    seen: dict[str, str | None] = {"colour": None, "shape": None, "direction": None}
    unit = min(frames.shape[1:3]) / 32
    offsets = frames - BACKGROUND
    strength = np.linalg.norm(offsets, axis=-1)
    inside = strength > 100
    area = inside.sum((1, 2))
    if area.min() < 16 * unit**2 or area.max() > 300 * unit**2:  # the data's objects cover 50 to 144
        return seen

    core = frames[strength >= np.median(strength[inside])].mean(0)
    distances = {name: np.linalg.norm(core - colour) for name, colour in colours.items()}
    nearest = min(distances, key=lambda name: distances[name])
    seen["colour"] = nearest if distances[nearest] < 70 else None

    grid = np.indices(frames.shape[1:3])
    alpha = (strength / np.linalg.norm(core - BACKGROUND)).clip(0, 1) * (strength > 40)
    centres = np.einsum("thw,ahw->ta", alpha, grid) / alpha.sum((1, 2))[:, None]
    travel = centres[-1] - centres[0]
    for name, (down, across) in DIRECTIONS.items():
        along, aside = travel @ (down, across), abs(travel @ (across, down))
        if along > max(2 * aside, unit * min(len(frames) - 1, 9), 0):  # at least half the data's speed
            seen["direction"] = name

    # Compare each frame with a crisp square and circle of the same area and centre. A blur is near neither.
    rows, columns = np.moveaxis(grid - centres[:, :, None, None], 1, 0)
    mass = alpha.sum((1, 2))[:, None, None]
    radii = {"square": np.sqrt(mass) / 2, "circle": np.sqrt(mass / np.pi)}
    errors = {
        name: np.square(alpha - coverage(name, rows, columns, r)).sum() / mass.sum()
        for name, r in radii.items()
    }
    best = min(errors, key=lambda name: errors[name])
    seen["shape"] = best if errors[best] < 0.04 else None
    return seen


def score(clips: list[np.ndarray], captions: list[str]) -> dict[str, int]:
    """How many clips have the colour, the shape and the direction that their caption names."""
    seen = [(classify_clip(clip), caption.split()) for clip, caption in zip(clips, captions, strict=True)]
    return {
        part: sum(found[part] in words for found, words in seen)
        for part in ("colour", "shape", "direction")
    }


def score_text(clips: list[np.ndarray], captions: list[str]) -> str:
    """The score as a line of text, or nothing if these are not built-in captions."""
    if not set(captions) <= set(CAPTIONS):
        return ""
    return ", ".join(f"{part} {right}/{len(clips)}" for part, right in score(clips, captions).items())


keep_old_names(__name__)  # release 0.1's names still import from here
