"""PIDM's pose map, which is how the UNet sees a pose of 18 joints in OpenPose's COCO-18 order.

It has 20 channels: an RGB skeleton, and each pixel's distance to each of the 17 limbs.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from PIL import Image, ImageDraw

from models.runtime.config import Amount, Config, number

# fmt: off
# The two joints that each limb connects.
LIMBS = np.array([(1, 2), (1, 5), (2, 3), (3, 4), (5, 6), (6, 7), (1, 8), (8, 9), (9, 10),
                  (1, 11), (11, 12), (12, 13), (1, 0), (0, 14), (14, 16), (0, 15), (15, 17)])
# OpenPose's palette with red and blue swapped, which is what the released weights were trained on.
COLOURS = 85 * np.array([(0, 0, 3), (0, 1, 3), (0, 2, 3), (0, 3, 3), (0, 3, 2), (0, 3, 1),
                         (0, 3, 0), (1, 3, 0), (2, 3, 0), (3, 3, 0), (3, 2, 0), (3, 1, 0),
                         (3, 0, 0), (3, 0, 1), (3, 0, 2), (3, 0, 3), (2, 0, 3), (1, 0, 3)])
# fmt: on
CIRCLE = np.exp(1j * np.radians(np.arange(361)))  # the unit circle as x + iy, with a point per degree
MAX_DISTANCE = 16384  # further than any pixel, and small enough for int16


def l1_distance_transform(shapes: np.ndarray) -> np.ndarray:
    """Boolean masks (N, H, W) -> each pixel's L1 distance to the nearest true pixel.

    The transform is separable, so it runs along one axis and then the other. Each pass doubles its reach.
    """
    distance = np.where(shapes, np.int16(0), np.int16(MAX_DISTANCE))
    for _ in range(2):
        for power in range((distance.shape[1] - 1).bit_length()):
            reach = 2**power
            np.minimum(distance[:, reach:], distance[:, :-reach] + reach, out=distance[:, reach:])
            np.minimum(distance[:, :-reach], distance[:, reach:] + reach, out=distance[:, :-reach])
        distance = distance.transpose(0, 2, 1).copy()
    return distance


@dataclass(frozen=True)
class PoseMap(Config):
    """Draws pose maps. The defaults are the released model's, at every image size."""

    radius: Annotated[int, number(int, 1, 256)] = 4  # of a joint's disc and of a limb, in pixels
    distance_scale: Amount = 1.0

    def __call__(self, joints: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Joints (18, 2) in pixels, NaN if missing -> uint8 (20, H, W)."""
        height, width = size
        canvas = np.zeros((height * width, 3))

        # A joint is a disc. Where discs overlap, the last joint is on top.
        offsets = np.arange(-self.radius, self.radius + 1)
        disc = np.argwhere(offsets[:, None] ** 2 + offsets**2 <= self.radius**2) - self.radius
        present = np.flatnonzero(~np.isnan(joints[:, 0]))
        x, y = (disc + joints[present, None].astype(int)).reshape(-1, 2).T
        colours = COLOURS[present].repeat(len(disc), axis=0)
        in_bounds = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        canvas[(y * width + x)[in_bounds]] = colours[in_bounds]

        # A limb is an ellipse between its joints a and b, with its centre, length and angle truncated to
        # integers. Points are complex numbers x + iy, so that a rotation is a product.
        a, b = (joints[LIMBS] @ (1, 1j)).T
        centres = np.trunc((a + b).real / 2) + 1j * np.trunc((a + b).imag / 2)
        rotations = np.exp(1j * np.radians(np.trunc(np.angle(a - b, deg=True))))
        ellipses = np.trunc(abs(a - b) / 2)[:, None] * CIRCLE.real + 1j * self.radius * CIRCLE.imag
        outlines = (centres[:, None] + rotations[:, None] * ellipses).round()
        is_vertex = np.diff(outlines, prepend=np.inf) != 0  # drop repeated points
        is_vertex[:, -1] = True  # the last point closes the outline
        limb_masks = np.zeros((len(LIMBS), height, width), bool)
        for limb in np.flatnonzero(~np.isnan(centres)):
            image = Image.new("L", (width, height))
            vertices = outlines[limb, is_vertex[limb]]
            ImageDraw.Draw(image).polygon(vertices.view(float).tolist(), fill=1, outline=1)
            limb_masks[limb] = np.frombuffer(image.tobytes(), bool).reshape(size)
            inside = np.flatnonzero(limb_masks[limb])
            canvas[inside] = (0.4 * canvas[inside] + 0.6 * COLOURS[limb]).round()

        skeleton = canvas.T.reshape(3, height, width)
        distances = l1_distance_transform(limb_masks) * np.float32(self.distance_scale) / 3
        distances = np.minimum(distances, 255)  # a missing limb's channel is 255 everywhere
        return np.concatenate([skeleton, distances], dtype=np.uint8, casting="unsafe")
