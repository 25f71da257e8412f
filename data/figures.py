"""The pose model's built-in dataset: stick figures in a top and trousers of random colours, and a scorer.

Points are often complex numbers x + iy here, so that a rotation is a product.
"""

from typing import Any

import numpy as np
import torch

from data.buckets import single_size_buckets
from data.dataset import Dataset, Sample
from data.shapes import BACKGROUND
from models.pose_map import PoseMap
from models.runtime.config import Shape, Size
from models.runtime.rng import make_generator

SKIN = (225, 185, 150)
# In drawing order: each part's bones as pairs of joints, and its half-width in 32nds of the image.
PARTS = {
    "trousers": ([(8, 9), (9, 10), (11, 12), (12, 13), (8, 11)], 1.7),
    "top": ([(2, 3), (3, 4), (5, 6), (6, 7), (2, 5), (2, 8), (5, 11), (1, 8), (1, 11)], 1.5),
    "head": ([(0, 0)], 2.3),
}


def random_pose(rng: np.random.Generator) -> np.ndarray:
    """Joints (18, 2) as fractions of the image's width and height. Lengths below are in 32nds of those."""
    down = 1j * np.exp(1j * rng.uniform(-0.25, 0.25))
    neck = rng.uniform(11, 21) + 1j * rng.uniform(7, 10)
    nose = neck - 3 * down
    joints = np.zeros(18, complex)
    joints[:2] = nose, neck
    for side, shoulder, hip, eye, ear in ((1, 2, 8, 14, 16), (-1, 5, 11, 15, 17)):  # right, then left
        outward = 1j * down * side
        joints[shoulder] = neck + 2.5 * outward
        joints[hip] = neck + 8 * down + 1.7 * outward
        joints[eye] = nose + 0.9 * outward - 0.7 * down
        joints[ear] = nose + 2 * outward
        # An arm or a leg has two bones, which end at the two joints that follow its root.
        for root, length, angle_range in ((shoulder, 4.2, (0.2, 2.4)), (hip, 5.2, (0, 0.8))):
            upper_angle = rng.uniform(*angle_range)
            lower_angle = upper_angle + rng.uniform(-0.7, 0.7)
            joints[root + 1] = joints[root] + length * down * np.exp(1j * side * upper_angle)
            joints[root + 2] = joints[root + 1] + length * down * np.exp(1j * side * lower_angle)
    return np.stack([joints.real, joints.imag], axis=1) / 32


def coverages(pose: np.ndarray, size: Size) -> dict[str, np.ndarray]:
    """Each part's alpha mask (H, W), from 0 to 1, before any part is drawn over another."""
    height, width = size
    unit = min(size) / 32
    joints = (pose * (width, height)) @ (1, 1j)
    pixels = np.arange(width) + 0.5 + 1j * (np.arange(height)[:, None] + 0.5)
    alphas = {}
    for name, (bones, half_width) in PARTS.items():
        a, b = joints[bones].T[:, :, None, None]
        # The point of a bone that is nearest to a pixel is a + along (b - a).
        along = (((pixels - a) * (b - a).conj()).real / np.maximum(abs(b - a) ** 2, 1e-9)).clip(0, 1)
        distance = abs(pixels - a - along * (b - a)).min(0)
        alphas[name] = (half_width * unit + 0.5 - distance).clip(0, 1)
    return alphas


def draw_figure(colours: np.ndarray, pose: np.ndarray, size: Size) -> np.ndarray:
    """A uint8 image (H, W, 3), for the colours (2, 3) of the trousers and the top."""
    image = BACKGROUND
    for alpha, colour in zip(coverages(pose, size).values(), [*colours, SKIN], strict=True):
        image = image + alpha[..., None] * (colour - image)
    return image.round().astype(np.uint8)


def random_figure(rng: np.random.Generator) -> tuple[np.ndarray, list[np.ndarray]]:
    """A figure's colours (2, 3), and its source and target poses."""
    return rng.uniform(40, 255, (2, 3)), [random_pose(rng) for _ in range(2)]


class FiguresDataset(Dataset):
    """`count` figures, each in two poses. `name` seeds them, so that training and validation differ."""

    noun = "pairs"

    def __init__(self, name: str, count: int, size: Size, batch_size: int, pose_map: PoseMap) -> None:
        buckets = single_size_buckets(size, 1, batch_size)
        super().__init__(np.ones((count, 3), int), buckets, f"figures {count} {size}", fps=1.0)
        self.name = f"figures/{name}"
        self.pose_map = pose_map

    def row(self, i: int) -> dict[str, Any]:
        return {"path": f"{self.name} {i}", "caption": "", "columns": {}}

    def example(self, size: Size) -> tuple[np.ndarray, np.ndarray]:
        """A source photo (H, W, 3), and the joints of a target pose as fractions of the width and height."""
        colours, (source, target) = random_figure(make_generator(0, self.name))
        return draw_figure(colours, source, size), target

    def sample(self, i: int, shape: Shape, rng: np.random.Generator) -> Sample:
        size = shape[1:]
        colours, poses = random_figure(make_generator(0, self.name, i))
        photos = np.stack([draw_figure(colours, pose, size) for pose in poses])
        maps = np.stack([self.pose_map(pose * size[::-1], size) for pose in poses])
        return {"photos": torch.from_numpy(photos).permute(0, 3, 1, 2), "poses": torch.from_numpy(maps)}
