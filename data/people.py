"""The dataset of people's photos: pairs of one person in two poses, from files or DeepFashion's LMDB."""

import csv
import functools
import hashlib
import io
import json
import os
import re
import shutil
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
from data.formats.manifest import Row, find_path
from data.formats.media import as_unreadable
from data.formats.parsers import csv_reader, iter_lines
from data.formats.probe import UnreadableError
from data.keypoints import SUFFIXES, PoseMap, read_keypoints
from data.scan import HOLD_OUT_FROM, ScanSummary, manifest_record
from models.compat import keep_old_names
from models.runtime.console import InputError, import_extra, print0, progress_bar


class Photo(NamedTuple):
    path: Path
    joints: np.ndarray  # (18, 2), as fractions of the width and height
    key: bytes = b""  # in the LMDB


@functools.cache
def open_lmdb(folder: Path) -> Any:
    """Read-only and without locks, so forked workers can share it."""
    lmdb = import_extra("lmdb", "lmdb", f"reading {folder}")
    try:
        return lmdb.open(os.fspath(folder), readonly=True, lock=False, readahead=False)
    except lmdb.Error as error:
        raise InputError(f"{folder} is not a readable LMDB: {error}") from None


def open_photo(path: Path, key: bytes, lmdb: Path | None) -> Image.Image:
    """Its pixels are not read yet."""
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
    """A row is a target photo and the photos that may be its source. Photos are stretched to the size, not cropped."""

    photos: list[Photo]
    rows: list[tuple[int, list[int]]]
    sizes: np.ndarray
    buckets: list[Bucket]
    pose_map: PoseMap
    lmdb: Path | None
    out: Path
    fingerprint: str
    augment: bool
    noun, fps = "pairs", 1.0

    def caption(self, row: int) -> str:
        return ""

    def load(self, photo: Photo, shape: Shape, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The picture (3, H, W) and its pose map. In training, each is zoomed by up to 5 % and cropped back."""
        _, height, width = shape
        try:
            with as_unreadable(photo.path), open_photo(photo.path, photo.key, self.lmdb) as image:
                picture = to_display_rgb(image).resize((width, height), Image.Resampling.BICUBIC)
        except UnreadableError as error:
            report_problem(self.out, str(photo.path), f"{error.reason}; going on without it")
            raise
        zoom = rng.uniform(1, 1.05) if self.augment else 1
        zoomed = (int(width * zoom), int(height * zoom))
        left, top = rng.integers(zoomed[0] - width + 1), rng.integers(zoomed[1] - height + 1)
        pixels = np.asarray(picture.resize(zoomed, Image.Resampling.BICUBIC))[
            top : top + height, left : left + width
        ]
        return pixels.transpose(2, 0, 1), self.pose_map(
            photo.joints * zoomed - (left, top), (height, width)
        )

    def sample(self, row: int, shape: Shape, rng: np.random.Generator) -> dict[str, Any]:
        """uint8 "photos" (2, 3, H, W) and "poses" (2, 20, H, W): the source, then the target."""
        target, sources = self.rows[row]
        while (source := sources[rng.integers(len(sources))]) == target:
            pass
        pair = [self.load(self.photos[index], shape, rng) for index in (source, target)]
        photos, poses = (torch.from_numpy(np.stack(both)) for both in zip(*pair, strict=True))
        if (
            self.augment and rng.random() < 0.5
        ):  # left and right joints keep their colours, as in the original
            photos, poses = photos.flip(-1), poses.flip(-1)
        return {"photos": photos, "poses": poses}


# Finding the pairs in DeepFashion's layout, or in a folder for each person. data.jsonl gets a line for each photo.


Pairs = list[
    tuple[list[str], list[str]]
]  # the names of targets, and of the photos that may be their source


def keypoints_beside(photo: Path) -> Path | None:
    return next(
        (
            path
            for suffix in SUFFIXES
            if (path := find_path(photo.with_name(photo.stem + suffix))).is_file()
        ),
        None,
    )


def listed_pairs(path: Path) -> Pairs:
    """Lines of `target,source[,source...]`. What names no picture is a title, a header or a remark."""
    lines = [line for line in iter_lines(path) if re.search(r"\.\w{3,4}\b", line)]
    separator = max(",;\t", key=lambda character: sum(character in line for line in lines))
    try:
        rows = [
            [cell.strip().replace("\\", "/") for cell in cells if cell.strip()]
            for cells in csv_reader(lines, separator)
        ]
    except csv.Error as error:
        raise InputError(f"{path}: {error}. Each line must be target,source") from None
    pairs = ([name for name in row if os.path.splitext(name)[1].lower() in STILL_SUFFIXES] for row in rows)
    return [(pair[:1], pair[1:]) for pair in pairs if pair]


def folder_pairs(root: Path) -> Pairs:
    """Each photo, with the others of its folder."""
    pairs = []
    for parent, children, files in os.walk(root, followlinks=True):
        looped = len(Path(parent).relative_to(root).parts) > 20
        children[:] = sorted(
            name for name in children if name[0] != "." and not looped and "run.lock" not in files
        )
        photos = sorted(
            name for name in files if name[0] != "." and Path(name).suffix.lower() in STILL_SUFFIXES
        )
        names = [(Path(parent) / name).relative_to(root).as_posix() for name in photos]
        pairs.append((names, names))
    return pairs


def find_lmdb(root: Path, size: Size) -> Path | None:
    """That of this size; or the largest, if there are no photo files."""
    found = {
        tuple(map(int, p.name.split("-"))): p
        for p in root.iterdir()
        if re.fullmatch(r"[0-9]+-[0-9]+", p.name)
    }
    return found.get(size) or (found[max(found)] if found and not (root / "img").is_dir() else None)


def probe_photo(
    root: Path, name: str, listed: bool, lmdb: Path | None, thorough: bool
) -> tuple[dict[str, Any], Photo | None]:
    """A photo's line for data.jsonl, and the photo if it can be used."""
    path, key = find_path(root / name), os.path.splitext(name)[0].encode(errors="replace") + b".png"
    record = manifest_record(Row(name, str(path), ""))
    try:
        with as_unreadable(path), open_photo(path, key, lmdb) as image:
            if thorough:
                image.load()
            size = (
                image.size if image.getexif().get(0x0112, 1) > 4 else image.size[::-1]
            )  # as shown, after EXIF's turn
        record.update(frames=1, height=size[0], width=size[1])
        fashion = find_path(root / "pose" / Path(name.removeprefix("img/")).with_suffix(".txt"))
        if listed and fashion.is_file():
            return record, Photo(path, read_keypoints(fashion, None), key)
        if not (beside := keypoints_beside(path)):
            wanted = fashion if listed else " or ".join(path.stem + suffix for suffix in SUFFIXES)
            raise UnreadableError(path, f"no keypoints: it needs {wanted}")
        return record, Photo(path, read_keypoints(beside, size), key)
    except UnreadableError as error:
        return record | {"status": "skipped", "reason": error.reason}, None


def held_out_photos(targets: dict[int, str]) -> set[int]:
    """The photos of a few people, chosen by a hash of their folders, so that nobody is on both sides."""
    folders = sorted(
        set(map(os.path.dirname, targets.values())), key=lambda f: hashlib.sha256(os.fsencode(f)).digest()
    )
    enough = len(targets) >= HOLD_OUT_FROM and len(folders) > 1
    chosen = folders[: min(max(len(folders) // 25, 1), 16)] if enough else []
    return {index for index, name in targets.items() if os.path.dirname(name) in chosen}


def list_people(
    root: Path, pairs_name: str, blank: PeopleDataset, thorough: bool
) -> tuple[PeopleDataset, list[dict[str, Any]], list[str]]:
    """The usable pairs under a folder, the lines for data.jsonl, and the photos' names in that order."""
    if not root.is_dir():
        raise InputError(
            f"{root}: no such folder. Give DeepFashion's root, or one that has a folder for each person"
        )
    root = Path(os.path.abspath(root))
    listed = (pairs_file := find_path(root / pairs_name)).is_file()
    pairs = listed_pairs(pairs_file) if listed else folder_pairs(root)
    lmdb = find_lmdb(root, blank.buckets[0].sizes[0][1]) if listed else None
    if lmdb:
        open_lmdb(lmdb)  # now, for threads that raced to open it would be refused
    names, looked = (
        list(dict.fromkeys(name for targets, sources in pairs for name in targets + sources)),
        [],
    )
    with (
        ThreadPoolExecutor(8) as pool,
        progress_bar("checking photos", len(names), unit="photo", delay=1) as bar,
    ):
        for result in pool.map(lambda name: probe_photo(root, name, listed, lmdb, thorough), names):
            looked.append(result)
            bar.update()
    usable = {
        name: index for index, (name, (_, photo)) in enumerate(zip(names, looked, strict=True)) if photo
    }
    rows, paired = list[tuple[int, list[int]]](), set[int]()
    for pair in pairs:
        targets, sources = (
            [usable[name] for name in dict.fromkeys(side) if name in usable] for side in pair
        )
        if targets := [target for target in targets if len(sources) > 1 or sources not in ([], [target])]:
            rows += [
                (target, sources) for target in targets
            ]  # one list for all, however many photos a person has
            paired.update(targets + sources)
    for index in set(usable.values()) - paired:
        looked[index][0].update(
            status="skipped", reason="no partner: it is the only usable photo of its person"
        )
    photos: list[Any] = [photo for _, photo in looked]
    digest = hashlib.sha256(ascii((pairs, sorted(paired), blank.buckets[0].sizes)).encode()).hexdigest()[
        :16
    ]
    people = replace(
        blank, photos=photos, rows=rows, sizes=np.ones((len(rows), 3), int), lmdb=lmdb, fingerprint=digest
    )
    return people, [record for record, _ in looked], names


def subset(people: PeopleDataset, targets: Collection[int]) -> PeopleDataset:
    rows = [row for row in people.rows if row[0] in targets]
    return replace(people, rows=rows, sizes=np.ones((len(rows), 3), int))


def scan_people(
    root: Path | None,
    val_root: Path | None,
    size: Size,
    batch_size: int,
    pose_map: PoseMap,
    out: Path,
    thorough: bool,
) -> tuple[PeopleDataset | FiguresDataset, PeopleDataset | FiguresDataset]:
    """The training pairs; and those of `val_root` or test_pairs.txt, or of a few people held out, or else the same."""
    shutil.rmtree(out / "problems", ignore_errors=True)
    blank = PeopleDataset(
        [],
        [],
        np.zeros(0),
        single_size_buckets(size, 1, batch_size),
        pose_map,
        None,
        out,
        "",
        augment=False,
    )
    val_root = val_root or (root if root and find_path(root / "test_pairs.txt").is_file() else None)
    train: PeopleDataset | FiguresDataset = FiguresDataset("train", 65536, size, batch_size, pose_map)
    val: PeopleDataset | FiguresDataset = FiguresDataset("val", 64, size, batch_size, pose_map)
    listings: list[
        tuple[Path, list[dict[str, Any]], Collection[int]]
    ] = []  # with the photos that are held out
    if root:
        people, records, names = list_people(root, "train_pairs.txt", blank, thorough)
        targets = {target: names[target] for target, _ in people.rows}
        held = set() if val_root else held_out_photos(targets)
        train = replace(subset(people, targets.keys() - held) if held else people, augment=True)
        val = subset(people, held) if held else people
        listings.append((root, records, held))
    if val_root:
        val, records, names = list_people(val_root, "test_pairs.txt", blank, thorough)
        listings.append((val_root, records, range(len(names))))

    lines, tallies = [], [ScanSummary(folder, captioned=False) for folder, _, _ in listings]
    for tally, (_, records, validating) in zip(tallies, listings, strict=True):
        for index, record in enumerate(records):
            tally.add(record)
            lines.append(json.dumps(record | {"split": "valid" if index in validating else "train"}) + "\n")
        print0(str(tally))
    (out / "data.jsonl").write_text("".join(lines))
    for tally in tallies:
        if not tally.used:
            raise InputError(tally.nothing_left(out))
    return train, val


keep_old_names(__name__)  # release 0.1's names still import from here
