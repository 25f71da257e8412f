"""The built-in people, stick figures in a top and trousers of random colours, and a scorer for pictures of them."""

from typing import Any

import numpy as np
import torch

from data.buckets import Shape, Size, single_size_buckets
from data.keypoints import PoseMap
from data.shapes import BACKGROUND
from models.compat import keep_old_names
from models.runtime.rng import make_generator

SKIN = (225, 185, 150)
# In drawing order: the joints that each part runs between, and its half-width in 32nds of the picture.
PARTS = {
    "trousers": ([(8, 9), (9, 10), (11, 12), (12, 13), (8, 11)], 1.7),
    "top": ([(2, 3), (3, 4), (5, 6), (6, 7), (2, 5), (2, 8), (5, 11), (1, 8), (1, 11)], 1.5),
    "head": ([(0, 0)], 2.3),
}


def random_pose(rng: np.random.Generator) -> np.ndarray:
    """(18, 2) as fractions of the picture. Points are complex here, so that a turn is a product."""
    down = 1j * np.exp(1j * rng.uniform(-0.25, 0.25))
    joints = np.zeros(18, complex)
    joints[1] = rng.uniform(11, 21) + 1j * rng.uniform(7, 10)
    joints[0] = joints[1] - 3 * down
    for side, shoulder, hip, eye, ear in ((1, 2, 8, 14, 16), (-1, 5, 11, 15, 17)):
        outward = 1j * down * side
        joints[shoulder], joints[hip] = joints[1] + 2.5 * outward, joints[1] + 8 * down + 1.7 * outward
        joints[eye], joints[ear] = joints[0] + 0.9 * outward - 0.7 * down, joints[0] + 2 * outward
        for first, length, spread in ((shoulder, 4.2, (0.2, 2.4)), (hip, 5.2, (0, 0.8))):
            angle = rng.uniform(*spread)
            for joint, turn in ((first + 1, angle), (first + 2, angle + rng.uniform(-0.7, 0.7))):
                joints[joint] = joints[joint - 1] + length * down * np.exp(1j * side * turn)
    return np.stack([joints.real, joints.imag], axis=1) / 32


def coverages(pose: np.ndarray, size: Size) -> dict[str, np.ndarray]:
    """How much of each pixel (H, W) each part covers, before any is drawn over another."""
    joints, unit = (pose * size[::-1]) @ (1, 1j), min(size) / 32
    pixels = np.arange(size[1]) + 0.5 + 1j * (np.arange(size[0])[:, None] + 0.5)
    found = {}
    for name, (bones, half_width) in PARTS.items():
        a, b = joints[bones].T[:, :, None, None]
        along = (((pixels - a) * (b - a).conj()).real / np.maximum(abs(b - a) ** 2, 1e-9)).clip(0, 1)
        found[name] = (half_width * unit + 0.5 - abs(pixels - a - along * (b - a)).min(0)).clip(0, 1)
    return found


def draw_figure(colours: np.ndarray, pose: np.ndarray, size: Size) -> np.ndarray:
    """uint8 (H, W, 3), for the colours (2, 3) of the trousers and the top."""
    picture = BACKGROUND
    for cover, colour in zip(coverages(pose, size).values(), [*colours, SKIN], strict=True):
        picture = picture + cover[..., None] * (colour - picture)
    return picture.round().astype(np.uint8)


def random_figure(rng: np.random.Generator) -> tuple[np.ndarray, list[np.ndarray]]:
    """Its colours, and two poses."""
    return rng.uniform(40, 255, (2, 3)), [random_pose(rng) for _ in range(2)]


class FiguresDataset:
    """A dataset of `count` figures, each in two poses. `name` keeps training and validation apart."""

    noun, fps = "pairs", 1.0

    def __init__(self, name: str, count: int, size: Size, batch_size: int, pose_map: PoseMap) -> None:
        self.name, self.pose_map, self.fingerprint = name, pose_map, f"figures {count} {size}"
        self.sizes, self.buckets = np.ones((count, 3), int), single_size_buckets(size, 1, batch_size)

    def caption(self, row: int) -> str:
        return ""

    def sample(self, row: int, shape: Shape, rng: np.random.Generator) -> dict[str, Any]:
        (colours, poses), size = random_figure(make_generator(0, f"figures/{self.name}", row)), shape[1:]
        photos = np.stack([draw_figure(colours, pose, size) for pose in poses])
        maps = np.stack([self.pose_map(pose * size[::-1], size) for pose in poses])
        return {"photos": torch.from_numpy(photos).permute(0, 3, 1, 2), "poses": torch.from_numpy(maps)}


def matches_figure(picture: np.ndarray, colours: np.ndarray, pose: np.ndarray) -> bool:
    """Whether 75 % of each garment's pixels, and 90 % of the ground, are within 48 levels of their colour."""
    trousers, top, head = coverages(pose, picture.shape[:2]).values()
    regions = [(trousers == 1) & (top + head == 0), (top == 1) & (head == 0), trousers + top + head == 0]
    wanted = zip(regions, [*colours, BACKGROUND], (0.75, 0.75, 0.9), strict=True)
    return all(
        (np.abs(picture[region] - colour).max(-1) <= 48).mean() >= share for region, colour, share in wanted
    )


keep_old_names(__name__)  # release 0.1's names still import from here
