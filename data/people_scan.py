"""The pose model's scan, which finds the pairs, checks every photo and its keypoints, and holds people out.

The data is in DeepFashion's layout (lists of pairs, with image files or an LMDB), or has a folder for each person.
"""

import functools
import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from data.buckets import single_size_buckets
from data.dataset import Index, Record
from data.figures import FiguresDataset
from data.formats.images import STILL_SUFFIXES
from data.formats.media import MEDIA_SUFFIXES, as_unreadable
from data.formats.paths import find_path, walk_folders
from data.formats.probe import UnreadableError
from data.formats.rows import Row
from data.hold_out import HOLD_OUT_FROM, MIN_TAKES
from data.keypoints import SUFFIXES, Frame, read_keypoints, read_pairs
from data.people import PeopleDataset, Photo, open_lmdb, open_photo
from data.records import Scan, manifest_record, open_scan
from data.scan import is_same_path
from models.pose_map import PoseMap
from models.runtime.config import Size
from models.runtime.console import InputError, progress_bar

_EXIF_ORIENTATION = 0x0112  # its values above 4 swap width and height
# Each entry holds the names of target photos, and of the photos that may be their source.
Pairs = list[tuple[list[str], list[str]]]
ReadJoints = Callable[[Path, Size | None], np.ndarray]  # `read_keypoints`, with the user's settings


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
