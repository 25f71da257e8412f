"""Reading keypoints (OpenPose JSON, COCO-17 or lines of text), and lists of pairs of photos.

A pose is 18 joints in OpenPose's COCO-18 order.
"""

import csv
import json
import re
from pathlib import Path
from typing import Any, Literal

import numpy as np

from data.formats.parsers import FENCE, EncodingError, read_text, shorten
from data.formats.paths import MEDIA_NAME, is_file_name
from data.formats.probe import UnreadableError
from data.formats.tables import csv_reader, iter_lines
from models.runtime.config import Size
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
MAX_CONFIDENCE = 2  # COCO's flag for a visible joint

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


def from_text(text: str) -> np.ndarray:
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
    if not points:
        return np.zeros(0)
    table = np.array(points)
    width = table.shape[1]
    if len(names) > width:  # empty columns at either end have no numbers
        names = [name for name in names if name][:width]
    unnumbered = without_index(table)
    if len(names) == width:
        wanted = [name for name in ("x", "y", "confidence", "conf", "score") if name in names]
        if names[:2] != ["x", "y"] or len(wanted) > 2:
            return table[:, [names.index(name) for name in wanted]]
    elif names[:2] not in ([], ["x", "y"]):
        raise ValueError(f"its header has {len(names)} names for {width} columns")
    third = unnumbered[:, 2:3]
    if (np.abs(third[np.isfinite(third)]) > MAX_CONFIDENCE).any():
        raise ValueError("its third column is no confidence: name the columns in a header such as id,x,y")
    return unnumbered


def without_index(points: np.ndarray) -> np.ndarray:
    """Drop a column that numbers the points, which is the only kind with distinct whole numbers up to 25."""
    if points.ndim != 2 or points.shape[1] < 3 or len(points) not in JOINT_ORDERS:
        return points
    for column, values in enumerate(points.T):
        if len(set(values) & set(range(max(JOINT_ORDERS) + 1))) == len(points):
            if values[0] > 1 or (np.diff(values) != 1).any():
                raise ValueError(
                    "its joints are not numbered in order: list all, with -1 -1 for a missing one"
                )
            return np.delete(points, column, axis=1)
    return points


def parse_pose(text: str) -> tuple[np.ndarray, Size | None]:
    """Joints (18, 2) as the file's x and y, NaN if missing, and its canvas. Bad input is a ValueError."""
    canvas = None
    try:
        if text.lstrip().startswith(("{", "[")):
            content = json.loads(text)
            canvas = stated_canvas(content)
            points = without_index(np.array(from_json(content), dtype=float))
        else:
            points = from_text(text)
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


def read_keypoints(
    path: Path, size: Size | None, frame: Frame | None = None, encoding: str | None = None
) -> np.ndarray:
    """Joints (18, 2) as fractions of the photo's width and height.

    A file holds such fractions, or pixels. Pixels count in `frame` (--pose-frame), else in the canvas that
    the file states, else in a photo of `size` (H, W), else in DeepFashion's frame.
    """
    try:
        joints, canvas = parse_pose(FENCE.sub("", read_text(path, encoding=encoding)))
    except EncodingError:
        raise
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


def find_target_column(path: Path, lines_above: list[str], separator: str, columns: list[int]) -> int:
    """Which of the `columns` of photos holds the target: the first, unless a header says otherwise."""
    for line in reversed(lines_above):
        words = {
            column: set(re.findall(r"[^\W\d_]+", cell.lower()))
            for column, cell in enumerate(line.split(separator))
            if column in columns and cell.strip()
        }
        if len(words) < 2:  # a title
            continue
        targets = [column for column in words if words[column] & {"target", "tgt", "to"}]
        sources = [column for column in words if words[column] & {"source", "sources", "src", "from"}]
        if len(targets) != 1 or sorted(targets + sources) != list(words):
            header = shorten(repr(line.strip()))
            raise InputError(
                f"{path}: its header {header} must call one column target and the others source"
            )
        return targets[0]
    return 0


def read_pairs(path: Path, encoding: str | None = None) -> list[tuple[list[str], list[str]]]:
    """([target], sources) for each line of `target,source[,source...]`. Other lines are remarks."""
    lines = list(iter_lines(path, encoding))
    photo_lines = [line for line in lines if re.search(MEDIA_NAME, line, re.I)]
    separator = max(",;\t", key=lambda character: sum(character in line for line in photo_lines))
    target = None
    pairs = []
    try:
        reader = csv_reader(photo_lines, separator)
        for cells in reader:
            columns = [column for column, cell in enumerate(cells) if is_file_name(cell)]
            if not columns:
                continue
            if target is None and len(columns) > 1:
                lines_above = lines[: lines.index(photo_lines[reader.line_num - 1])]
                target = find_target_column(path, lines_above, separator, columns)
            columns.sort(key=lambda column: column != target)
            names = [cells[column].strip().replace("\\", "/") for column in columns]
            pairs.append((names[:1], names[1:]))
    except csv.Error as error:
        raise InputError(f"{path}: {error}. Each line must be target,source") from None
    return pairs
