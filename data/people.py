"""The pose model's dataset: pairs of photos of one person in two poses, and the scan that finds them.

The data is in DeepFashion's layout (lists of pairs, with image files or an LMDB), or has a folder for each
person. The scan checks every photo and its keypoints, and writes a record of each to the index.
"""

import functools
import hashlib
import io
import os
import re
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from data.buckets import Shape, single_size_buckets
from data.dataset import Dataset, Index, Record, Sample
from data.figures import FiguresDataset
from data.formats.images import STILL_SUFFIXES, open_picture, to_display_rgb
from data.formats.manifest import Row, find_path, walk_folders
from data.formats.media import MEDIA_SUFFIXES, as_unreadable
from data.formats.probe import UnreadableError
from data.keypoints import SUFFIXES, Frame, read_keypoints, read_pairs
from data.records import Scan, manifest_record, open_scan
from data.scan import HOLD_OUT_FROM, MIN_TAKES, is_same_path
from models.pose_map import PoseMap
from models.runtime.config import Size
from models.runtime.console import InputError, import_extra, progress_bar

_MAX_ZOOM = 1.05
_EXIF_ORIENTATION = 0x0112  # its values above 4 swap width and height

# Each entry holds the names of target photos, and of the photos that may be their source.
Pairs = list[tuple[list[str], list[str]]]
ReadJoints = Callable[[Path, Size | None], np.ndarray]  # `read_keypoints`, with the user's settings


class Photo(NamedTuple):
    name: str  # relative to the dataset's root
    path: Path
    joints: np.ndarray  # (18, 2), as fractions of the width and height


@functools.cache
def open_lmdb(folder: Path) -> Any:
    """The database is read-only and has no locks, so that forked workers can share it."""
    lmdb = import_extra("lmdb", "lmdb", f"reading {folder}")
    try:
        return lmdb.open(os.fspath(folder), readonly=True, lock=False, readahead=False)
    except lmdb.Error as error:
        raise InputError(f"{folder} is not a readable LMDB: {error}") from None


def open_photo(name: str, path: Path, lmdb: Path | None) -> AbstractContextManager[Image.Image]:
    """Open a photo from the LMDB if there is one, else from its file. The pixels are not decoded yet."""
    if not lmdb:
        if not path.is_file():
            raise UnreadableError(path, "no such file")
        return open_picture(path)
    key = os.path.splitext(name)[0].encode(errors="replace") + b".png"
    with open_lmdb(lmdb).begin() as transaction:
        if content := transaction.get(key):
            return Image.open(io.BytesIO(content), formats=["PNG", "JPEG"])
    raise UnreadableError(path, f"no such entry in {lmdb.name}")


@dataclass(eq=False)
class PeopleDataset(Dataset):
    """Pairs of a source and a target photo. Photos are stretched to the training size, not cropped."""

    photos: list[Photo]
    rows: list[tuple[int, list[int]]]  # a target and its possible sources, as indices into `photos`
    pose_map: PoseMap
    lmdb: Path | None
    index: Index
    augment: bool = False

    noun = "pairs"

    def row(self, i: int) -> dict[str, Any]:
        target, _ = self.rows[i]
        return {"path": str(self.photos[target].path), "caption": "", "columns": {}}

    def subset(self, targets: Collection[int]) -> "PeopleDataset":
        rows = [(target, sources) for target, sources in self.rows if target in targets]
        return replace(self, rows=rows, sizes=np.ones((len(rows), 3), int))

    def files(self) -> set[str]:
        """The real paths of the photos that the rows use, as targets or as sources."""
        indices = {target for target, _ in self.rows}
        source_lists = {id(sources): sources for _, sources in self.rows}  # a person's rows share one list
        indices.update(*source_lists.values())
        return {os.path.realpath(self.photos[index].path) for index in indices}

    def load(self, photo: Photo, shape: Shape, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The image (3, H, W) and its pose map. With `augment`, both get a random zoom and crop."""
        _, height, width = shape
        with (
            self.index.reading(str(photo.path)),
            as_unreadable(photo.path),
            open_photo(photo.name, photo.path, self.lmdb) as original,
        ):
            image = to_display_rgb(original).resize((width, height), Image.Resampling.BICUBIC)
        zoom = rng.uniform(1, _MAX_ZOOM) if self.augment else 1
        image = image.resize((int(width * zoom), int(height * zoom)), Image.Resampling.BICUBIC)
        left = rng.integers(image.width - width + 1)
        top = rng.integers(image.height - height + 1)
        pixels = np.asarray(image)[top : top + height, left : left + width]
        joints = photo.joints * image.size - (left, top)
        return pixels.transpose(2, 0, 1), self.pose_map(joints, (height, width))

    def example(self, size: Size) -> tuple[np.ndarray, np.ndarray]:
        """A source photo (H, W, 3), and the joints of a target pose as fractions of the width and height."""
        source = self.sample(0, (1, *size), np.random.default_rng(0))["photos"][0]
        target, _ = self.rows[0]
        return source.permute(1, 2, 0).numpy(), self.photos[target].joints

    def sample(self, i: int, shape: Shape, rng: np.random.Generator) -> Sample:
        """uint8 "photos" (2, 3, H, W) and "poses" (2, 20, H, W): the source, then the target."""
        target, sources = self.rows[i]
        source = target
        while source == target:  # the list of sources may include the target
            source = sources[rng.integers(len(sources))]
        source_image, source_pose = self.load(self.photos[source], shape, rng)
        target_image, target_pose = self.load(self.photos[target], shape, rng)
        photos = torch.from_numpy(np.stack([source_image, target_image]))
        poses = torch.from_numpy(np.stack([source_pose, target_pose]))
        if self.augment and rng.random() < 0.5:  # as in PIDM, left and right joints keep their colours
            photos, poses = photos.flip(-1), poses.flip(-1)
        return {"photos": photos, "poses": poses}


# Finding and checking the pairs.


def keypoints_beside(photo: Path) -> Path | None:
    for suffix in SUFFIXES:
        path = find_path(photo.with_name(photo.stem + suffix))
        if path.is_file():
            return path
    return None


def not_a_photo(path: Path) -> str:
    return f"a {path.suffix.lower()} file; the pose model needs still photos, such as .jpg or .png"


def folder_pairs(root: Path, left_out: dict[str, str]) -> Pairs:
    """Pair each photo with the others in its folder.

    Other media files and unreadable folders go to `left_out`, which maps their names to the reason.
    """
    pairs = []
    errors: list[OSError] = []
    for folder, files in walk_folders(root, errors):
        names = []
        for name in files:
            path = folder.relative_to(root) / name
            if path.suffix.lower() in STILL_SUFFIXES:
                names.append(path.as_posix())
            elif path.suffix.lower() in MEDIA_SUFFIXES:
                left_out[path.as_posix()] = not_a_photo(path)
        pairs.append((names, names))
    for error in errors:
        left_out[os.path.relpath(error.filename, root)] = f"cannot be read: {error.strerror}"
    return pairs


def find_lmdb(root: Path, size: Size) -> Path | None:
    """The LMDB named <height>-<width> for this size; else the largest one, unless there are image files."""
    folders = [path for path in root.iterdir() if re.fullmatch(r"[0-9]+-[0-9]+", path.name)]
    by_size = {tuple(map(int, path.name.split("-"))): path for path in folders}
    if size in by_size:
        return by_size[size]
    if by_size and not (root / "img").is_dir():
        return by_size[max(by_size)]
    return None


def probe_photo(
    root: Path, name: str, listed: bool, lmdb: Path | None, thorough: bool, read_joints: ReadJoints
) -> tuple[Record, Photo | None]:
    """A photo's record, and the Photo if it is usable.

    `listed` means that it comes from a list of pairs, as in DeepFashion. `thorough` decodes its pixels too.
    """
    path = find_path(root / name)
    record = manifest_record(Row(name, str(path), ""))
    try:
        if path.suffix.lower() not in STILL_SUFFIXES:
            raise UnreadableError(path, not_a_photo(path))
        with as_unreadable(path), open_photo(name, path, lmdb) as image:
            if thorough:
                image.load()
            is_rotated = image.getexif().get(_EXIF_ORIENTATION, 1) > 4
            height, width = image.size if is_rotated else image.size[::-1]  # as displayed
        record.update(frames=1, height=height, width=width)
        deepfashion_file = find_path(root / "pose" / Path(name.removeprefix("img/")).with_suffix(".txt"))
        if listed and deepfashion_file.is_file():
            return record, Photo(name, path, read_joints(deepfashion_file, None))
        keypoints_file = keypoints_beside(path)
        if not keypoints_file:
            names_beside = " or ".join(path.stem + suffix for suffix in SUFFIXES)
            expected = deepfashion_file if listed else names_beside
            raise UnreadableError(path, f"no keypoints: it needs {expected}")
        return record, Photo(name, path, read_joints(keypoints_file, (height, width)))
    except UnreadableError as error:
        return record | {"status": "skipped", "reason": error.reason}, None


def held_out_photos(people: PeopleDataset, hold_out_small: bool) -> set[int]:
    """The indices of the target photos that are for validation.

    Whole folders are held out, chosen by a hash of their names, so that nobody is in both splits.
    """
    targets = {target: people.photos[target].name for target, _ in people.rows}
    folders = {os.path.dirname(name) for name in targets.values()}
    can_spare = len(targets) >= HOLD_OUT_FROM or (hold_out_small and len(folders) >= MIN_TAKES)
    if not can_spare or len(folders) < 2:
        return set()
    count = min(max(len(folders) // 25, 1), 16)  # 4 % of the people, but from 1 to 16
    held_out = sorted(folders, key=lambda folder: hashlib.sha256(os.fsencode(folder)).digest())[:count]
    return {index for index, name in targets.items() if os.path.dirname(name) in held_out}


def _pair_rows(pairs: Pairs, usable: dict[str, int]) -> tuple[list[tuple[int, list[int]]], set[int]]:
    """The dataset's rows, given the index of each usable photo, and the indices that those rows use."""
    rows = []
    paired = set()
    for target_names, source_names in pairs:
        sources = [usable[name] for name in dict.fromkeys(source_names) if name in usable]
        targets = [usable[name] for name in dict.fromkeys(target_names) if name in usable]
        targets = [target for target in targets if any(source != target for source in sources)]
        if targets:
            # The rows share one list of sources, so memory stays linear in a person's photos.
            rows += [(target, sources) for target in targets]
            paired.update(targets + sources)
    return rows, paired


def list_people(
    root: Path,
    pairs_name: str,
    validation: set[str],
    scanner: Scan,
    size: Size,
    batch_size: int,
    pose_map: PoseMap,
    pose_frame: Frame | None,
    encoding: str | None,
) -> tuple[PeopleDataset, list[int]]:
    """Write a record of each photo under `root`. Return the usable pairs, and the records' offsets.

    `pairs_name` is the list of pairs to read if it exists. Photos with a real path in `validation` are left out.
    """
    if not root.is_dir():
        raise InputError(
            f"{root}: no such folder. Give DeepFashion's root, or one that has a folder for each person"
        )
    folder = Path(os.path.abspath(root))
    pairs_file = find_path(folder / pairs_name)
    listed = pairs_file.is_file()
    left_out: dict[str, str] = {}
    pairs = read_pairs(pairs_file, encoding) if listed else folder_pairs(folder, left_out)
    names = list(dict.fromkeys(name for targets, sources in pairs for name in targets + sources))
    if listed and not names:
        raise InputError(f"{pairs_file} names no photo: each line must be like img/a.jpg,img/b.jpg")
    if not names and not left_out:
        raise InputError(f"{folder} has no photos: it needs a folder of .jpg or .png files for each person")
    num_named = len(names)
    names = [name for name in names if not validation or os.path.realpath(folder / name) not in validation]
    lmdb = find_lmdb(folder, size) if listed else None
    if lmdb:
        open_lmdb(lmdb)  # open it now, because threads that race to open it would be refused

    read_joints = functools.partial(read_keypoints, frame=pose_frame, encoding=encoding)
    probe = functools.partial(
        probe_photo, folder, listed=listed, lmdb=lmdb, thorough=scanner.thorough, read_joints=read_joints
    )
    records = []
    photos: list[Any] = []  # None for an unusable photo, which no row refers to
    with progress_bar("checking photos", len(names), unit="photo", delay=1) as bar:
        for record, photo in scanner.pool.map(probe, names):
            records.append(record)
            photos.append(photo)
            bar.update()
    usable = {name: index for index, name in enumerate(names) if photos[index]}
    rows, paired = _pair_rows(pairs, usable)
    for index in set(usable.values()) - paired:
        reason = "no partner: it is the only usable photo of its person"
        records[index].update(status="skipped", reason=reason)
    for name, reason in left_out.items():
        records.append(manifest_record(Row(name, str(folder / name), "", problem=reason)))
    with scanner.listing(root, captioned=False):
        offsets = [scanner.write(record) for record in records]
        scanner.summaries[-1].left_to_validation = num_named - len(names)

    # Some copies of DeepFashion are padded to a square and others are stretched. Sizes do not say which.
    any_square = any(records[index]["height"] == records[index]["width"] for index in paired)
    if any_square and not pose_frame and find_path(folder / "pose").is_dir():
        scanner.remarks.add(
            "photos are square, but the keypoints in pose/ are read for photos without margins. "
            "If they have white margins, give --pose-frame 256x256, here and to sample.py"
        )

    buckets = single_size_buckets(size, 1, batch_size)
    identity = ascii((pairs, sorted(paired), buckets[0].sizes))  # checkpoints hold its hash
    people = PeopleDataset(
        sizes=np.ones((len(rows), 3), int),
        buckets=buckets,
        fingerprint=hashlib.sha256(identity.encode()).hexdigest()[:16],
        fps=1.0,
        photos=photos,
        rows=rows,
        pose_map=pose_map,
        lmdb=lmdb,
        index=scanner.index,
    )
    return people, offsets


def scan_people(
    root: Path | None,
    val_root: Path | None,
    size: Size,
    batch_size: int,
    pose_map: PoseMap,
    index: Index,
    thorough: bool,
    pose_frame: Frame | None = None,
    encoding: str | None = None,
    hold_out_small: bool = False,
) -> tuple[PeopleDataset | FiguresDataset, PeopleDataset | FiguresDataset]:
    """The training and validation datasets. Without `root`, training uses the built-in stick figures.

    Validation uses `val_root`, else test_pairs.txt, else a few held-out people, else the training pairs.
    """
    if pose_frame and not (root or val_root):
        raise InputError(
            "--pose-frame describes the keypoint files of --data or --val-data: give one of those"
        )
    hold_out = not val_root
    if root and (not val_root or is_same_path(root, val_root)):
        val_root = root if find_path(root / "test_pairs.txt").is_file() else None
    train: PeopleDataset | FiguresDataset = FiguresDataset("train", 65536, size, batch_size, pose_map)
    val: PeopleDataset | FiguresDataset = FiguresDataset("val", 64, size, batch_size, pose_map)
    settings = (size, batch_size, pose_map, pose_frame, encoding)
    validation: set[str] = set()
    with open_scan(index, thorough) as scanner:
        if val_root:
            val, offsets = list_people(val_root, "test_pairs.txt", set(), scanner, *settings)
            scanner.mark_as_validation(offsets)
            validation = val.files()
        if root:
            people, offsets = list_people(root, "train_pairs.txt", validation, scanner, *settings)
            held_out = held_out_photos(people, hold_out_small) if hold_out and not val_root else set()
            scanner.mark_as_validation([offsets[photo] for photo in held_out])
            train = people.subset({target for target, _ in people.rows} - held_out)
            if not val_root:
                val = people.subset(held_out) if held_out else replace(train)
            train.augment = True
    return train, val
