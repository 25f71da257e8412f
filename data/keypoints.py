"""Reading a person's keypoints (OpenPose JSON, COCO-17 or lines of text), and drawing PIDM's pose map.

A pose is 18 joints in OpenPose's COCO-18 order. Its pose map has 20 channels: an RGB skeleton, and each
pixel's distance to each of the 17 limbs.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageDraw

from data.buckets import Size
from data.formats.parsers import read_text
from data.formats.probe import UnreadableError
from models.compat import keep_old_names
from models.runtime.console import InputError

SUFFIXES = (".json", "_keypoints.json", ".txt")  # a keypoint file has one in place of its photo's suffix
# By a format's number of points (COCO-18, BODY_25, COCO-17): the two points whose midpoint is each of our
# joints. They are the same point, except for the neck, which COCO-17 lacks.
JOINT_ORDERS = {
    18: [(i, i) for i in range(18)],
    25: [(i, i) for i in (*range(8), *range(9, 19))],
    17: [(0, 0), (5, 6), *((i, i) for i in (6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15, 2, 1, 4, 3))],
}
MAX_COORDINATE = 1e5  # in pixels; a joint beyond this is a mistake, and not merely outside the image
# Joints that all lie within this bound are fractions of the image. They pass 1 where a limb leaves it.
MAX_FRACTION = 4

# The image whose pixels the keypoints count: its (H, W), or DeepFashion's 256x256 frame, of which the photo
# is the middle 176 columns.
Frame = Size | Literal["deepfashion"]


def from_json(content: Any) -> Any:
    """Unwrap the keypoints of a single person from up to four levels of OpenPose's or COCO's JSON."""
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


def stated_canvas(content: Any) -> Size | None:
    """The (H, W) of the image that the detector or the pose editor worked on, if the JSON gives it."""
    match content:
        case [{} as only_image]:
            return stated_canvas(only_image)
        case {"canvas_height": height, "canvas_width": width}:  # ControlNet's OpenPose and DWPose
            pass
        case {"height": height, "width": width, "keypoints": _} if "x" not in content:  # x marks a box
            pass
        case _:
            return None
    if not (1 <= float(height) <= MAX_COORDINATE and 1 <= float(width) <= MAX_COORDINATE):
        raise ValueError(f"its canvas must have a height and a width of 1 to {MAX_COORDINATE:,.0f} pixels")
    return round(float(height)), round(float(width))


def header_names(line: str) -> list[str]:
    """The column names if the line is a header with an x and a y, else []."""
    names = re.split(r"[\s,;]+", line.replace('"', "").lstrip("# ").rstrip(" \t,;"))
    return names if {"x", "y"} <= set(names) else []


def from_text(text: str) -> list[list[float]]:
    """Parse lines of x, y and an optional confidence. Leading lines with words are a title or a header."""
    lines = [line for line in text.lower().split("\n") if line.strip()]
    names = next(filter(None, map(header_names, lines)), [])
    lines = [line.strip(" \t,;") for line in lines if not header_names(line)]
    points: list[list[float]] = []
    for line in filter(None, lines):
        number_like = re.sub("nan|inf", "0", line)
        if not points and re.search("[a-df-z]", number_like):  # any letter but the e of an exponent
            continue
        # Where spaces or semicolons separate the numbers, a comma is a decimal comma.
        cells = re.split(r"[\s;]+", line) if re.search(r"\d[\s;]+[-+\d]", number_like) else line.split(",")
        points.append([float(cell.strip('"').replace(",", ".")) for cell in cells])

    if lines and not points:
        raise ValueError("every line has words: write x, y and an optional confidence, and no joint name")
    # The number of points decides their order, so a joint's line must not pass for a title or an empty row.
    could_be_joints = any(len(points) < count <= len(lines) for count in JOINT_ORDERS)
    if could_be_joints or len(set(map(len, points))) > 1:
        raise ValueError("some lines lack their numbers: write -1 -1 for a missing joint, and no title")
    width = len(points[0]) if points else 0
    if len(names) > width:  # empty columns at either end have no numbers
        names = [name for name in names if name][:width]
    if names[:2] in ([], ["x", "y"]):
        return points
    columns = [names.index(name) for name in ("x", "y", "confidence", "conf", "score") if name in names]
    return [[point[column] for column in columns] for point in points]


def parse_pose(text: str) -> tuple[np.ndarray, Size | None]:
    """Joints (18, 2) as the file's x and y, NaN if missing, and its canvas. Bad input is a ValueError."""
    canvas = None
    try:
        if text.lstrip().startswith(("{", "[")):
            content = json.loads(text)
            canvas = stated_canvas(content)
            points = np.array(from_json(content), dtype=float)
        else:
            points = np.array(from_text(text), dtype=float)
    except (TypeError, RecursionError, OverflowError):
        points = np.zeros(0)  # refused below
    if points.ndim == 1 and len(points) % 3 == 0:  # a flat list of x, y and confidence
        points = points.reshape(-1, 3)
    if points.ndim != 2 or len(points) not in JOINT_ORDERS or points.shape[1] not in (2, 3):
        raise ValueError(
            "expected 18, 25 or 17 points, as x, y and confidence in JSON or as lines of x and y"
        )
    xy, confidence = points[:, :2], points[:, 2:]
    missing = (xy == -1).any(1) | ~np.isfinite(points).all(1) | (confidence <= 0).any(1)
    joints = np.where(missing[:, None], np.nan, xy)
    if (np.abs(joints) > MAX_COORDINATE).any():
        raise ValueError(f"a joint lies beyond {MAX_COORDINATE:,.0f} pixels")
    joints = joints[JOINT_ORDERS[len(points)]].mean(1)
    if not np.nan_to_num(joints).any():  # some detectors write zeros when they find nobody
        raise ValueError("it has no person")
    return joints, canvas


def are_fractions(joints: np.ndarray) -> bool:
    return bool(np.nanmax(np.abs(joints)) <= MAX_FRACTION)


def parse_keypoints(text: str) -> np.ndarray:
    """Joints (18, 2) as x and y in pixels, with NaN for a missing joint. Bad input is a ValueError."""
    joints, _ = parse_pose(text)
    if are_fractions(joints):
        raise ValueError("its points are fractions, and not pixels: read_keypoints takes both")
    return joints


def read_keypoints(path: Path, size: Size | None, frame: Frame | None = None) -> np.ndarray:
    """Joints (18, 2) as fractions of the photo's width and height.

    A file holds such fractions, or pixels. Pixels count in `frame` (--pose-frame), else in the canvas that
    the file states, else in a photo of `size` (H, W), else in DeepFashion's frame.
    """
    try:
        joints, canvas = parse_pose(read_text(path))
    except (InputError, OSError) as error:
        raise UnreadableError(path, f"its keypoints cannot be read: {error}") from None
    except ValueError as error:
        raise UnreadableError(path, f"unusable keypoints: {path.name}: {error}") from None
    if are_fractions(joints):
        return joints
    frame = frame or canvas or size or "deepfashion"
    if frame == "deepfashion":
        return (joints - (40, 0)) / (176, 256)
    return joints / frame[::-1]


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
class PoseMap:
    """Draws pose maps. The defaults are the released model's, at every image size."""

    radius: int = 4  # of a joint's disc, and half a limb's thickness, in pixels
    distance_scale: float = 1.0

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


keep_old_names(__name__)  # release 0.1's names still import from here
