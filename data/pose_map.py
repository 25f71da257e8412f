"""PIDM's 20-channel picture of a pose: a coloured skeleton, and the distance to each of its 17 limbs."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

# fmt: off
LIMBS = np.array([(1, 2), (1, 5), (2, 3), (3, 4), (5, 6), (6, 7), (1, 8), (8, 9), (9, 10), (1, 11), (11, 12), (12, 13),
                  (1, 0), (0, 14), (14, 16), (0, 15), (15, 17)])
# OpenPose's palette with red and blue exchanged, as the released weights know it.
COLOURS = 85 * np.array([(0, 0, 3), (0, 1, 3), (0, 2, 3), (0, 3, 3), (0, 3, 2), (0, 3, 1), (0, 3, 0), (1, 3, 0),
                         (2, 3, 0), (3, 3, 0), (3, 2, 0), (3, 1, 0), (3, 0, 0), (3, 0, 1), (3, 0, 2), (3, 0, 3),
                         (2, 0, 3), (1, 0, 3)])
# fmt: on
CIRCLE = np.exp(1j * np.radians(np.arange(361)))
FAR = 16384  # further than any pixel, and small enough for int16


def city_block(shapes: np.ndarray) -> np.ndarray:
    """(N, H, W) bool -> the L1 distance to the nearest true pixel. It is separable, and each pass doubles its reach."""
    distance = np.where(shapes, np.int16(0), np.int16(FAR))
    for _ in range(2):
        for reach in (2**power for power in range((distance.shape[1] - 1).bit_length())):
            np.minimum(distance[:, reach:], distance[:, :-reach] + reach, out=distance[:, reach:])
            np.minimum(distance[:, :-reach], distance[:, reach:] + reach, out=distance[:, :-reach])
        distance = distance.transpose(0, 2, 1).copy()
    return distance


@dataclass(frozen=True)
class PoseMap:
    """The defaults are the released model's, at every picture size."""

    radius: int = 4
    distance_scale: float = 1.0

    def __call__(self, joints: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """joints (18, 2) in pixels, NaN if missing -> uint8 (20, H, W)."""
        height, width = size
        canvas, shapes = np.zeros((height * width, 3)), np.zeros((len(LIMBS), height, width), bool)
        reach = np.arange(-self.radius, self.radius + 1)
        disc = np.argwhere(reach[:, None] ** 2 + reach**2 <= self.radius**2) - self.radius
        present = np.flatnonzero(~np.isnan(joints[:, 0]))
        x, y = (disc + joints[present, None].astype(int)).reshape(-1, 2).T
        seen = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        canvas[(y * width + x)[seen]] = COLOURS[present].repeat(len(disc), axis=0)[seen]  # the last joint is on top

        # A limb is an ellipse between its joints, with its centre, length and angle cut to whole numbers.
        a, b = (joints[LIMBS] @ (1, 1j)).T
        centres = np.trunc((a + b).real / 2) + 1j * np.trunc((a + b).imag / 2)
        turns = np.exp(1j * np.radians(np.trunc(np.angle(a - b, deg=True))))
        ellipses = np.trunc(abs(a - b) / 2)[:, None] * CIRCLE.real + 1j * self.radius * CIRCLE.imag
        outlines = (centres[:, None] + turns[:, None] * ellipses).round()
        is_corner = np.diff(outlines, prepend=np.inf) != 0
        is_corner[:, -1] = True  # it closes the outline
        for limb in np.flatnonzero(~np.isnan(centres)):
            image, corners = Image.new("L", (width, height)), outlines[limb, is_corner[limb]]
            ImageDraw.Draw(image).polygon(corners.view(float).tolist(), fill=1, outline=1)
            shapes[limb] = np.frombuffer(image.tobytes(), bool).reshape(size)
            inside = np.flatnonzero(shapes[limb])
            canvas[inside] = (0.4 * canvas[inside] + 0.6 * COLOURS[limb]).round()

        distances = np.minimum(city_block(shapes) * np.float32(self.distance_scale) / 3, 255)  # 255 if it is missing
        return np.concatenate([canvas.T.reshape(3, height, width), distances], dtype=np.uint8, casting="unsafe")
