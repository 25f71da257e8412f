"""The pose model's dataset: pairs of photos of one person in two poses, and the scan that finds them.

The data is in DeepFashion's layout (lists of pairs, with image files or an LMDB), or has a folder for each
person. The scan checks every photo and its keypoints, and writes a line for each to the run's data.jsonl.
"""

import csv
import functools
import hashlib
import io
import json
import os
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from data.buckets import Bucket, Shape, Size, single_size_buckets
from data.clips import report_problem
from data.figures import FiguresDataset
from data.formats.images import STILL_SUFFIXES, open_picture, to_display_rgb
from data.formats.manifest import Row, find_path, walk_folders
from data.formats.media import MEDIA_SUFFIXES, as_unreadable
from data.formats.parsers import csv_reader, iter_lines
from data.formats.probe import UnreadableError
from data.formats.records import records_file
from data.keypoints import SUFFIXES, Frame, PoseMap, read_keypoints
from data.scan import HOLD_OUT_FROM, ScanSummary, manifest_record
from models.compat import keep_old_names
from models.runtime.console import InputError, import_extra, pluralize, print0, progress_bar

_MAX_ZOOM = 1.05
_EXIF_ORIENTATION = 0x0112  # its values above 4 swap width and height

# Each entry holds the names of target photos, and of the photos that may be their source.
Pairs = list[tuple[list[str], list[str]]]


class Photo(NamedTuple):
    path: Path
    joints: np.ndarray  # (18, 2), as fractions of the width and height
    key: bytes = b""  # the photo's key in the LMDB


@functools.cache
def open_lmdb(folder: Path) -> Any:
    """The database is read-only and has no locks, so that forked workers can share it."""
    lmdb = import_extra("lmdb", "lmdb", f"reading {folder}")
    try:
        return lmdb.open(os.fspath(folder), readonly=True, lock=False, readahead=False)
    except lmdb.Error as error:
        raise InputError(f"{folder} is not a readable LMDB: {error}") from None


def open_photo(path: Path, key: bytes, lmdb: Path | None) -> Image.Image:
    """Open a photo from the LMDB if there is one, else from its file. The pixels are not decoded yet."""
    if not lmdb:
        if not path.is_file():
            raise UnreadableError(path, "no such file")
        return open_picture(path)
    with open_lmdb(lmdb).begin() as transaction:
        if content := transaction.get(key):
            return Image.open(io.BytesIO(content), formats=["PNG", "JPEG"])
    raise UnreadableError(path, f"no such entry in {lmdb.name}")


@dataclass
class PeopleDataset:
    """Pairs of a source and a target photo. Photos are stretched to the training size, not cropped."""

    photos: list[Photo]
    rows: list[tuple[int, list[int]]]  # a target and its possible sources, as indices into `photos`
    sizes: np.ndarray
    buckets: list[Bucket]
    pose_map: PoseMap
    lmdb: Path | None
    out: Path  # the run's folder, where unreadable photos are reported
    fingerprint: str
    augment: bool
    pose_frame: Frame | None = None  # --pose-frame
    held_out: bool = True  # of a validation set: none of its photos is trained on
    noun = "pairs"
    fps = 1.0

    def caption(self, row: int) -> str:
        return ""

    def load(self, photo: Photo, shape: Shape, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The image (3, H, W) and its pose map. With `augment`, both get a random zoom and crop."""
        _, height, width = shape
        try:
            with as_unreadable(photo.path), open_photo(photo.path, photo.key, self.lmdb) as original:
                image = to_display_rgb(original).resize((width, height), Image.Resampling.BICUBIC)
        except UnreadableError as error:
            report_problem(self.out, str(photo.path), f"{error.reason}; going on without it")
            raise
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

    def sample(self, row: int, shape: Shape, rng: np.random.Generator) -> dict[str, Any]:
        """uint8 "photos" (2, 3, H, W) and "poses" (2, 20, H, W): the source, then the target."""
        target, sources = self.rows[row]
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


def listed_pairs(path: Path) -> Pairs:
    """Read lines of `target,source[,source...]`. Headers and remarks name no image, and are ignored."""
    lines = [line for line in iter_lines(path) if re.search(r"\.\w{3,4}\b", line)]
    separator = max(",;\t", key=lambda character: sum(character in line for line in lines))
    pairs = []
    try:
        for cells in csv_reader(lines, separator):
            names = [cell.strip().replace("\\", "/") for cell in cells]
            names = [name for name in names if os.path.splitext(name)[1].lower() in MEDIA_SUFFIXES]
            if names:
                pairs.append((names[:1], names[1:]))
    except csv.Error as error:
        raise InputError(f"{path}: {error}. Each line must be target,source") from None
    return pairs


def folder_pairs(root: Path, left_out: dict[str, str] | None = None) -> Pairs:
    """Pair each photo with the others in its folder.

    Other media files and unreadable folders go to `left_out`, which maps their names to the reason.
    """
    left_out = {} if left_out is None else left_out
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
    root: Path, name: str, listed: bool, lmdb: Path | None, thorough: bool, pose_frame: Frame | None = None
) -> tuple[dict[str, Any], Photo | None]:
    """A photo's record for data.jsonl, and the Photo if it is usable.

    `listed` means that it comes from a list of pairs, as in DeepFashion. `thorough` decodes its pixels too.
    """
    path = find_path(root / name)
    key = os.path.splitext(name)[0].encode(errors="replace") + b".png"
    record = manifest_record(Row(name, str(path), ""))
    try:
        if path.suffix.lower() not in STILL_SUFFIXES:
            raise UnreadableError(path, not_a_photo(path))
        with as_unreadable(path), open_photo(path, key, lmdb) as image:
            if thorough:
                image.load()
            is_rotated = image.getexif().get(_EXIF_ORIENTATION, 1) > 4
            height, width = image.size if is_rotated else image.size[::-1]  # as displayed
        record.update(frames=1, height=height, width=width)
        deepfashion_file = find_path(root / "pose" / Path(name.removeprefix("img/")).with_suffix(".txt"))
        if listed and deepfashion_file.is_file():
            return record, Photo(path, read_keypoints(deepfashion_file, size=None, frame=pose_frame), key)
        keypoints_file = keypoints_beside(path)
        if not keypoints_file:
            names_beside = " or ".join(path.stem + suffix for suffix in SUFFIXES)
            expected = deepfashion_file if listed else names_beside
            raise UnreadableError(path, f"no keypoints: it needs {expected}")
        return record, Photo(path, read_keypoints(keypoints_file, (height, width), pose_frame), key)
    except UnreadableError as error:
        return record | {"status": "skipped", "reason": error.reason}, None


def held_out_photos(targets: dict[int, str]) -> set[int]:
    """The indices of the validation photos among `targets`, which maps indices to names.

    Whole folders are held out, chosen by a hash of their names, so that nobody is in both splits.
    """
    folders = {os.path.dirname(name) for name in targets.values()}
    if len(targets) < HOLD_OUT_FROM or len(folders) < 2:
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
    root: Path, pairs_name: str, blank: PeopleDataset, thorough: bool
) -> tuple[PeopleDataset, list[dict[str, Any]], list[str]]:
    """The dataset of usable pairs under `root`, and every photo's record for data.jsonl and its name.

    `pairs_name` is the list of pairs to read if it exists. `blank` is an empty dataset with the settings.
    """
    if not root.is_dir():
        raise InputError(
            f"{root}: no such folder. Give DeepFashion's root, or one that has a folder for each person"
        )
    root = Path(os.path.abspath(root))
    bucket_sizes = blank.buckets[0].sizes
    pairs_file = find_path(root / pairs_name)
    listed = pairs_file.is_file()
    left_out: dict[str, str] = {}
    pairs = listed_pairs(pairs_file) if listed else folder_pairs(root, left_out)
    names = list(dict.fromkeys(name for targets, sources in pairs for name in targets + sources))
    if listed and not names:
        raise InputError(f"{pairs_file} names no photo: each line must be like img/a.jpg,img/b.jpg")
    if not names and not left_out:
        raise InputError(f"{root} has no photos: it needs a folder of .jpg or .png files for each person")
    lmdb = find_lmdb(root, size=bucket_sizes[0][1]) if listed else None
    if lmdb:
        open_lmdb(lmdb)  # open it now, because threads that race to open it would be refused

    probe = functools.partial(
        probe_photo, root, listed=listed, lmdb=lmdb, thorough=thorough, pose_frame=blank.pose_frame
    )
    records = []
    photos: list[Any] = []  # None for an unusable photo, which no row refers to
    with (
        ThreadPoolExecutor(8) as pool,
        progress_bar("checking photos", len(names), unit="photo", delay=1) as bar,
    ):
        for record, photo in pool.map(probe, names):
            records.append(record)
            photos.append(photo)
            bar.update()
    usable = {name: index for index, name in enumerate(names) if photos[index]}
    rows, paired = _pair_rows(pairs, usable)
    for index in set(usable.values()) - paired:
        reason = "no partner: it is the only usable photo of its person"
        records[index].update(status="skipped", reason=reason)
    for name, reason in left_out.items():
        names.append(name)
        records.append(manifest_record(Row(name, str(root / name), "", problem=reason)))

    fingerprint = hashlib.sha256(ascii((pairs, sorted(paired), bucket_sizes)).encode()).hexdigest()[:16]
    sizes = np.ones((len(rows), 3), int)
    people = replace(blank, photos=photos, rows=rows, sizes=sizes, lmdb=lmdb, fingerprint=fingerprint)
    return people, records, names


def subset(people: PeopleDataset, targets: Collection[int]) -> PeopleDataset:
    rows = [(target, sources) for target, sources in people.rows if target in targets]
    return replace(people, rows=rows, sizes=np.ones((len(rows), 3), int))


def paired_files(people: PeopleDataset) -> set[str]:
    """The real paths of the photos that the rows use, as targets or as sources."""
    indices = {target for target, _ in people.rows}
    source_lists = {id(sources): sources for _, sources in people.rows}  # a person's rows share one list
    indices.update(*source_lists.values())
    return {os.path.realpath(people.photos[index].path) for index in indices}


def has_square_deepfashion_photos(root: Path, records: list[dict[str, Any]]) -> bool:
    """Some copies are padded to a square and others are stretched, and their sizes do not say which."""
    any_square = any(
        record["status"] == "used" and record["height"] == record["width"] for record in records
    )
    return any_square and find_path(root / "pose").is_dir()


def scan_people(
    root: Path | None,
    val_root: Path | None,
    size: Size,
    batch_size: int,
    pose_map: PoseMap,
    out: Path,
    thorough: bool,
    pose_frame: Frame | None = None,
) -> tuple[PeopleDataset | FiguresDataset, PeopleDataset | FiguresDataset]:
    """The training and validation datasets. Without `root`, training uses the built-in stick figures.

    Validation uses `val_root`, else test_pairs.txt, else a few held-out people, else the training pairs.
    """
    if pose_frame and not (root or val_root):
        raise InputError(
            "--pose-frame describes the keypoint files of --data or --val-data: give one of those"
        )
    records_path = records_file(out, dry_run=thorough)
    blank = PeopleDataset(
        photos=[],
        rows=[],
        sizes=np.zeros(0),
        buckets=single_size_buckets(size, 1, batch_size),
        pose_map=pose_map,
        lmdb=None,
        out=out,
        fingerprint="",
        augment=False,
        pose_frame=pose_frame,
    )
    if root and not val_root and find_path(root / "test_pairs.txt").is_file():
        val_root = root
    train: PeopleDataset | FiguresDataset = FiguresDataset("train", 65536, size, batch_size, pose_map)
    val: PeopleDataset | FiguresDataset = FiguresDataset("val", 64, size, batch_size, pose_map)
    # For each folder: its path, its photos' records, and the indices of its validation photos.
    scans: list[tuple[Path, list[dict[str, Any]], Collection[int]]] = []
    if root:
        people, records, names = list_people(root, "train_pairs.txt", blank, thorough)
        targets = {target: names[target] for target, _ in people.rows}
        held_out = set() if val_root else held_out_photos(targets)
        train = replace(subset(people, targets.keys() - held_out), augment=True)
        val = subset(people, held_out) if held_out else replace(train, augment=False, held_out=False)
        scans.append((root, records, held_out))
    if val_root:
        val, records, names = list_people(val_root, "test_pairs.txt", blank, thorough)
        scans.append((val_root, records, range(len(names))))
        if isinstance(train, PeopleDataset) and (shared := paired_files(train) & paired_files(val)):
            val.held_out = False
            print0(
                f"validation shares {pluralize(len(shared), 'photo')} with training, such as {min(shared)}"
            )

    lines = []
    summaries = [ScanSummary(folder, captioned=False) for folder, _, _ in scans]
    for summary, (_, records, val_indices) in zip(summaries, scans, strict=True):
        for index, record in enumerate(records):
            summary.add(record)
            split = "valid" if index in val_indices else "train"
            lines.append(json.dumps(record | {"split": split}) + "\n")
        print0(str(summary))
    if not pose_frame and any(
        has_square_deepfashion_photos(folder, records) for folder, records, _ in scans
    ):
        print0(
            "photos are square, but the keypoints in pose/ are read for photos without margins. "
            "If they have white margins, give --pose-frame 256x256, here and to sample.py"
        )
    records_path.write_text("".join(lines))
    for summary in summaries:
        if not summary.used:
            raise InputError(summary.nothing_left(out, records_path.name))
    return train, val


keep_old_names(__name__)  # release 0.1's names still import from here
