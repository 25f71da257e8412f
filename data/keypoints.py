"""A person's 18 joints, in OpenPose's COCO order, from OpenPose JSON, COCO-17 or lines of text."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from data.formats.parsers import read_text
from data.formats.probe import UnreadableError
from models.compat import keep_old_names
from models.runtime.console import InputError

SUFFIXES = (".json", "_keypoints.json", ".txt")  # in place of a photo's own
# Each of our joints is the midpoint of two of a format's points, which are the same except for COCO-17's neck.
JOINT_ORDERS = {
    18: [(i, i) for i in range(18)],
    25: [(i, i) for i in (*range(8), *range(9, 19))],
    17: [(0, 0), (5, 6), *((i, i) for i in (6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15, 2, 1, 4, 3))],
}
MAX_COORDINATE = 1e5  # pixels; a joint beyond this is a mistake, not one that lies off the picture


def from_json(content: Any) -> Any:
    """The one person's numbers, through whichever of the usual wrappers there are."""
    for _ in range(4):
        if isinstance(content, dict):
            keys = ("people", "annotations", "pose_keypoints_2d", "pose_keypoints", "keypoints")
            content = next((content[key] for key in keys if key in content), None)
        elif isinstance(content, list) and all(isinstance(person, dict) for person in content):
            if not content:
                raise ValueError("it has no person")
            if len(content) > 1:
                raise ValueError(f"it has {len(content)} people, and needs exactly one")
            content = content[0]
    return content


def from_text(text: str) -> list[list[float]]:
    """x and y, and perhaps a confidence. Lines of words above them are a title."""
    lines = [line.strip(" \t,;") for line in text.split("\n") if line.strip(" \t,;")]
    while lines and re.search("[a-df-z]", lines[0], re.I):  # any letter but an exponent's
        del lines[0]
    # Where spaces or semicolons part the numbers, a comma is a decimal one.
    cells = [
        re.split(r"[\s;]+", line) if re.search(r"\d[\s;]+[-+\d]", line) else line.split(",")
        for line in lines
    ]
    return [[float(cell.strip('"').replace(",", ".")) for cell in row] for row in cells]


def parse_keypoints(text: str) -> np.ndarray:
    """(18, 2): x and y, with NaN for a missing joint. Raises ValueError."""
    is_json = text.lstrip()[:1] in ("{", "[")
    try:
        points = np.array(from_json(json.loads(text)) if is_json else from_text(text), dtype=float)
    except (TypeError, RecursionError, OverflowError):
        points = np.zeros(0)
    points = points.reshape(-1, 3) if points.ndim == 1 and len(points) % 3 == 0 else points
    if points.ndim != 2 or len(points) not in JOINT_ORDERS or points.shape[1] not in (2, 3):
        raise ValueError(
            "expected 18, 25 or 17 points, as x, y and confidence in JSON or as lines of x and y"
        )
    missing = (points[:, :2] == -1).any(1) | ~np.isfinite(points).all(1) | (points[:, 2:] <= 0).any(1)
    joints = np.where(missing[:, None], np.nan, points[:, :2])
    if (np.abs(joints) > MAX_COORDINATE).any():
        raise ValueError(f"a joint lies beyond {MAX_COORDINATE:,.0f} pixels")
    joints = joints[JOINT_ORDERS[len(points)]].mean(1)
    if np.isnan(joints).all():
        raise ValueError("it has no person")
    if np.nanmax(np.abs(joints)) <= 1:
        raise ValueError("its points lie within 0 to 1, but must be in pixels")
    return joints


def read_keypoints(path: Path, size: tuple[int, int] | None) -> np.ndarray:
    """(18, 2) as fractions of the picture's width and height.

    Without the `size` of that picture, the file is DeepFashion's: of a 256x256 frame whose middle 176 columns it is.
    """
    try:
        joints = parse_keypoints(read_text(path))
    except (InputError, OSError) as error:
        raise UnreadableError(path, f"its keypoints cannot be read: {error}") from None
    except ValueError as error:
        raise UnreadableError(path, f"unusable keypoints: {path.name}: {error}") from None
    return joints / size[::-1] if size else (joints - (40, 0)) / (176, 256)


# PIDM's 20-channel picture of a pose: a coloured skeleton, and the distance to each of its 17 limbs.


# fmt: off
LIMBS = np.array([(1, 2), (1, 5), (2, 3), (3, 4), (5, 6), (6, 7), (1, 8), (8, 9), (9, 10), (1, 11), (11, 12), (12, 13),
                  (1, 0), (0, 14), (14, 16), (0, 15), (15, 17)])
# OpenPose's palette with red and blue exchanged, as the released weights know it.
COLOURS = 85 * np.array([(0, 0, 3), (0, 1, 3), (0, 2, 3), (0, 3, 3), (0, 3, 2), (0, 3, 1), (0, 3, 0), (1, 3, 0),
                         (2, 3, 0), (3, 3, 0), (3, 2, 0), (3, 1, 0), (3, 0, 0), (3, 0, 1), (3, 0, 2), (3, 0, 3),
                         (2, 0, 3), (1, 0, 3)])
# fmt: on
CIRCLE = np.exp(1j * np.radians(np.arange(361)))
MAX_DISTANCE = 16384  # further than any pixel, and small enough for int16


def l1_distance_transform(shapes: np.ndarray) -> np.ndarray:
    """(N, H, W) bool -> the L1 distance to the nearest true pixel. It is separable, and each pass doubles its reach."""
    distance = np.where(shapes, np.int16(0), np.int16(MAX_DISTANCE))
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
        canvas[(y * width + x)[seen]] = COLOURS[present].repeat(len(disc), axis=0)[
            seen
        ]  # the last joint is on top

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

        distances = np.minimum(
            l1_distance_transform(shapes) * np.float32(self.distance_scale) / 3, 255
        )  # 255 if it is missing
        return np.concatenate(
            [canvas.T.reshape(3, height, width), distances], dtype=np.uint8, casting="unsafe"
        )


keep_old_names(__name__)  # release 0.1's names still import from here
