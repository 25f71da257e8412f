"""A person's 18 joints, in OpenPose's COCO order, from OpenPose JSON, COCO-17 or lines of text."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from data.probe import UnreadableError
from data.text_files import read_text
from models.messages import InputError

SUFFIXES = (".json", "_keypoints.json", ".txt")  # in place of a photo's own
# Each of our joints is the midpoint of two of a format's points, which are the same except for COCO-17's neck.
ORDERS = {
    18: [(i, i) for i in range(18)],
    25: [(i, i) for i in (*range(8), *range(9, 19))],
    17: [(0, 0), (5, 6), *((i, i) for i in (6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15, 2, 1, 4, 3))],
}
FAR = 1e5  # pixels; a joint beyond this is a mistake, not one that lies off the picture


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
    cells = [re.split(r"[\s;]+", line) if re.search(r"\d[\s;]+[-+\d]", line) else line.split(",") for line in lines]
    return [[float(cell.strip('"').replace(",", ".")) for cell in row] for row in cells]


def parse_keypoints(text: str) -> np.ndarray:
    """(18, 2): x and y, with NaN for a missing joint. Raises ValueError."""
    is_json = text.lstrip()[:1] in ("{", "[")
    try:
        points = np.array(from_json(json.loads(text)) if is_json else from_text(text), dtype=float)
    except (TypeError, RecursionError, OverflowError):
        points = np.zeros(0)
    points = points.reshape(-1, 3) if points.ndim == 1 and len(points) % 3 == 0 else points
    if points.ndim != 2 or len(points) not in ORDERS or points.shape[1] not in (2, 3):
        raise ValueError("expected 18, 25 or 17 points, as x, y and confidence in JSON or as lines of x and y")
    missing = (points[:, :2] == -1).any(1) | ~np.isfinite(points).all(1) | (points[:, 2:] <= 0).any(1)
    joints = np.where(missing[:, None], np.nan, points[:, :2])
    if (np.abs(joints) > FAR).any():
        raise ValueError(f"a joint lies beyond {FAR:,.0f} pixels")
    joints = joints[ORDERS[len(points)]].mean(1)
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
