"""Checking a source's files. The index gets a record for each row, saying whether it is used or skipped, and why."""

import contextlib
import functools
import gc
import itertools
import json
import os
import pickle
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from data.buckets import MIN_PROBABILITY, bucket_probabilities
from data.clips import (
    Source,
    cached_probe,
    describe_mismatch,
    file_stamp,
    listed_probe,
    record_file,
    segment_key,
)
from data.dataset import Index, Record
from data.formats.actions import ActionFile, check_actions
from data.formats.manifest import read_manifest
from data.formats.media import media_kind, probe
from data.formats.parsers import MAX_CAPTION, shorten
from data.formats.paths import find_path, fold_case, is_file_name, walk_folders
from data.formats.probe import DEFAULT_FPS, MAX_PIXELS, Probe, UnreadableError, crop_probe, cut_probe
from data.formats.rows import FILE_LISTS, PACKED, Row
from data.formats.tars import File, is_pattern, matching_shards
from data.pool import Pool
from data.remembered import KnownProbes, path_stamp
from models.runtime.console import InputError, pluralize, print0, progress_bar
from models.runtime.files import replacing
from models.runtime.rng import make_generator

PROBE_VERSION = 2  # raise it when a file's probe, or any row, may come out differently
MAX_FILES_NAMED = 20  # in the printed summary; the index has them all
TRUST_ABOVE = 10_000  # a manifest with more rows is trusted about a file's sizes until the file is read
DRY_RUN_ROWS = 1000  # which a dry run checks of such a source
CHUNK_ROWS = 1024  # for each rank, which are checked together


class ScanSummary:
    """Counts a source's used and skipped files, as their records are written."""

    def __init__(self, path: Path | None, captioned: bool) -> None:
        self.path = path
        self.captioned = captioned
        self.used = self.skipped = self.uncaptioned = 0
        self.left_to_validation = 0  # these files have their records among the validation data's
        self.sampled_from = 0  # the rows of a large source, of which a dry run checks only some
        self.kinds = Counter[str]()  # a kind of problem is a status and the first clause of a reason
        self.example: dict[str, str] = {}  # one full reason for each kind
        self.named: list[str] = []  # the lines that name a file

    def add(self, record: Record) -> None:
        if record["status"] == "used":
            self.used += 1
            if self.captioned and not record["caption"]:
                self.uncaptioned += 1
        else:
            self.skipped += 1
        if record["reason"]:
            kind = f"{record['status']}, {re.split('[:;]', record['reason'])[0]}"
            self.kinds[kind] += 1
            self.example.setdefault(kind, record["reason"])
            # The first file of a kind has a higher limit, so that a rare reason is named too.
            limit = 2 * MAX_FILES_NAMED if self.kinds[kind] == 1 else MAX_FILES_NAMED
            if len(self.named) < limit:
                self.named.append(
                    f"  {record['status']} {shorten(record['path'], 300)}{segment_key(record)}: {record['reason']}"
                )

    def __str__(self) -> str:
        uncaptioned = f" ({self.uncaptioned:,} without a caption)" if self.uncaptioned else ""
        heading = f"{self.path}: {pluralize(self.used, 'file')} used{uncaptioned}, {self.skipped:,} skipped"
        if self.sampled_from:
            heading += f", of a random sample from {self.sampled_from:,}. The plan is estimated from it"
        lines = [heading, *self.named]
        if self.kinds.total() > len(self.named):
            for kind, count in self.kinds.most_common(MAX_FILES_NAMED):
                lines.append(f"  {count:,} in all {kind}")
        return "\n".join(lines)

    def nothing_left(self, records: Path) -> str:
        """The error message for a source that has no usable file."""
        if self.left_to_validation:
            return f"{self.path} has nothing to train on besides the validation data, which is held out"
        if not self.skipped:
            return (
                f"{self.path} is empty of clips and stills: it needs files such as .mp4, .gif, .png or .jpg. "
                f"If it is {PACKED}"
            )
        reason = self.example[self.kinds.most_common(1)[0][0]]
        if reason == "no such file":
            reason += "; paths are relative to the manifest, or to --root"
        is_temporary = records.name.startswith(".")
        details = "--dry-run lists" if is_temporary else f"{records} has"
        return f"nothing in {self.path} can be used. Mostly: {reason}. {details} each file"


class Scan:
    """One pass over a run's files, of any kind: the pool that checks them, and the writer of their records."""

    def __init__(self, index: Index, thorough: bool, file: BinaryIO, pool: Pool) -> None:
        self.index = index
        self.thorough = thorough  # decode whole files, and trust neither a manifest nor an earlier scan
        self.file = file
        self.pool = pool
        self.size = 0  # of the file
        self.summaries: list[ScanSummary] = []
        self.remarks: set[str] = set()  # printed at the end, so once however many sources they are true of
        self.action_sizes: dict[int, str] = {}  # the first file with each number of values in a row
        # A Parquet cell may be a date, for example.
        self.encode_json = json.JSONEncoder(default=str, check_circular=False).encode
        self.known = KnownProbes(index.earlier, trusted=not thorough)
        self.is_large = False  # a source has more than TRUST_ABOVE rows
        self.stamps: dict[str, list[int]] = {}  # of the tables, shards and folders that were read

    def watch(self, path: str) -> None:
        if path not in self.stamps:
            self.stamps[path] = path_stamp(path)

    @contextlib.contextmanager
    def listing(self, path: Path | None, captioned: bool) -> Iterator[None]:
        """The records written meanwhile are those of this folder or manifest. Then print their summary."""
        self.summaries.append(ScanSummary(path, captioned))
        yield
        print0(str(self.summaries[-1]))

    def write(self, record: Record) -> int:
        """Append a record, and return its offset."""
        self.summaries[-1].add(record)
        offset = self.size
        self.size += self.file.write(self.encode_json(record).encode() + b"\n")
        return offset

    def mark_as_validation(self, offsets: list[int]) -> None:
        """Rewrite records in place, which works because "train" and "valid" have the same length."""
        for offset in offsets:
            self.file.seek(offset)
            line = self.file.readline().replace(b'"split": "train"', b'"split": "valid"', 1)
            self.file.seek(offset)
            self.file.write(line)
        self.file.seek(self.size)


@contextlib.contextmanager
def open_scan(index: Index, thorough: bool, pool: Pool = Pool()) -> Iterator[Scan]:
    """The index is replaced once the scan is whole. Then any source without a usable file is refused."""
    with replacing(index.file) as partial, partial.open("w+b") as file:
        scanner = Scan(index, thorough, file, pool)
        gc.freeze()  # otherwise a long manifest makes the collector walk all of torch's objects many times
        yield scanner
    for remark in sorted(scanner.remarks):
        print0(remark)
    for summary in scanner.summaries:
        if not summary.used:
            raise InputError(summary.nothing_left(index.file))


def manifest_record(row: Row) -> Record:
    """A row's record before its sizes are known."""
    reason = row.problem
    caption = row.caption
    if len(caption) > MAX_CAPTION:
        reason = f"its caption is above the limit of {MAX_CAPTION:,} characters"
        caption = caption[:100] + "..."
    record: Record = {
        "path": row.path, "status": "skipped" if reason else "used", "split": "train", "reason": reason,
        "frames": None, "height": None, "width": None, "fps": None, "caption": caption,
    }  # fmt: skip
    if row.cut:
        record["cut"] = row.cut
    if row.crop:
        record["crop"] = row.crop
    if row.member:
        record["member"] = astuple(row.member)
    return record


def fill_from_manifest(record: Record, row: Row, source: Source) -> bool:
    """Fill in the manifest's sizes and return True, if they are all there and plausible."""
    frames, height, width, fps = row.stated
    if row.cut or row.crop:  # the stated sizes may be the file's or the segment's
        return False
    if not (frames and height and width) or (source.stride.fps and not fps):
        return False
    if frames % 1 or min(height, width) < 8 or height * width > MAX_PIXELS:
        return False
    record["frames"], record["height"], record["width"] = int(frames), int(height), int(width)
    record["fps"] = fps or DEFAULT_FPS
    return True


def stamped_file(record: Record) -> tuple[File, list[int]]:
    file = record_file(record)
    return file, file_stamp(file)


def try_probe(job: tuple[File, bool]) -> Probe | UnreadableError:
    try:
        return probe(*job)
    except UnreadableError as error:
        return error


def is_current(stored: dict[str, Any], file: File, stamp: list[int]) -> bool:
    """Whether a stored probe still holds. Those of all unchanged pictures but TIFFs do, whatever their version."""
    if stored["stamp"] != stamp or stored.get("version") == PROBE_VERSION:
        return stored["stamp"] == stamp
    return media_kind(file) == "picture" and file.suffix.lower() not in (".tif", ".tiff")


def fill_from_probe(record: Record, row: Row, info: Probe, stamp: list[int]) -> None:
    details = dict(vars(info))
    for key in ("frames", "height", "width", "fps"):
        record[key] = details.pop(key)
    defaults = vars(Probe(frames=0, height=0, width=0))  # left out, to keep records short
    details = {key: value for key, value in details.items() if value != defaults[key]}
    record["probe"] = {"stamp": stamp, "version": PROBE_VERSION} | details
    mismatch = "" if row.cut or row.crop else describe_mismatch(row.stated, info)
    record["reason"] = _join_reasons(info.note, mismatch)


def fill_from_files(
    pairs: list[tuple[Row, Record]], scanner: Scan, whole: dict[File, Probe], bar: tqdm
) -> list[Record]:
    """Fill in the sizes from an earlier scan if a file is unchanged, and else by probing it. Returns the latter.

    `whole` keeps the probes of the files of segments, so that each is read once.
    """
    waiting: dict[File, list[tuple[Row, Record, list[int]]]] = {}
    thorough: dict[File, bool] = {}
    stamped = scanner.pool.map(stamped_file, (record for _, record in pairs), each=256)
    for (row, record), (file, stamp) in zip(pairs, stamped, strict=True):
        record["path"] = str(file)
        old = scanner.known.get(record)
        if old and is_current(old["probe"], file, stamp):
            fill_from_probe(record, row, listed_probe(old), stamp)
            bar.update()
        else:
            waiting.setdefault(file, []).append((row, record, stamp))
            was_damaged = bool(old and old["probe"].get("note"))  # only a full decode finds that again
            thorough[file] = scanner.thorough or was_damaged
    probes = scanner.pool.map(try_probe, [(file, thorough[file]) for file in waiting if file not in whole])
    filled = []
    for file, rows in waiting.items():
        found = whole.get(file) or next(probes)
        for row, record, stamp in rows:
            try:
                if isinstance(found, UnreadableError):
                    raise found
                if row.cut or row.crop:
                    whole[file] = found
                info = cut_probe(file, found, row.cut) if row.cut else found
                fill_from_probe(record, row, crop_probe(file, info, row.crop) if row.crop else info, stamp)
                filled.append(record)
            except UnreadableError as error:
                record.update(status="skipped", reason=error.reason)
        bar.update(len(rows))
    return filled


def fill_actions(record: Record, row: Row, scanner: Scan) -> None:
    """Name a clip's actions in its record, or skip it. A segment's file has rows for the whole video."""
    video = Path(record["path"])
    stem = video.name if video.is_dir() else video.stem
    file = row.actions or ActionFile(str(find_path(video.with_name(f"{stem}.action.npy"))))
    try:
        if record["frames"] == 1:
            raise UnreadableError(file.path, "would be those of a still")
        rows = file.read()
        check_actions(rows, file.path)
        frames = cached_probe(video).frames if row.cut and not row.actions else record["frames"]
        if len(rows) != frames:
            raise UnreadableError(file.path, f"has {len(rows)} rows for {frames} frames")
    except UnreadableError as error:
        record.update(status="skipped", reason=f"no usable actions: {Path(file.path).name} {error.reason}")
        return
    record["actions"] = file
    scanner.action_sizes.setdefault(rows.shape[1], file.path)
    if len(scanner.action_sizes) > 1:
        found = " and ".join(f"{size} in {path}" for size, path in scanner.action_sizes.items())
        raise InputError(f"all actions must have as many numbers, but there are {found}")


def _join_reasons(*reasons: str) -> str:
    return "; ".join(reason for reason in reasons if reason)


def why_no_bucket(record: Record, usable: int, source: Source) -> str:
    """Why no bucket takes a file of `usable` frames, and which flag would help."""
    buckets = [bucket for bucket in source.buckets if bucket.keep * bucket.take > 0]
    fitting = [bucket for bucket in buckets if bucket.lengths[0] <= usable <= bucket.lengths[1]]
    lengths = [bucket.frames for bucket in buckets if bucket.frames > 1]
    if not fitting and (usable == 1 or not lengths):
        return f"no bucket for {'stills' if usable == 1 else 'clips'}: add one of that length to --buckets"
    if not fitting:
        advice = "lower the lengths in --buckets" if buckets[0].from_file else "lower --frames"
        if source.stride.interval > 1 and not source.stride.fps:
            advice += " or --frame-interval"
        return f"too short: it gives {max(usable, 1)} frames and {min(lengths)} are needed; {advice}"
    if record["height"] * record["width"] < min(bucket.min_area for bucket in fitting):
        size = f"{record['height']}x{record['width']}"
        return f"too small: {size} is under 0.8 of every bucket's area; add a smaller one to --buckets"
    return "every bucket that fits passes it on: check the zero probabilities in --buckets"


def _usable_size(record: Record, source: Source) -> list[int]:
    if not record["frames"]:  # a skipped file
        return [0, 1, 1]
    return [source.stride.usable(record["frames"], record["fps"]), record["height"], record["width"]]


def counted(rows: Iterator[Row], folder: Path) -> tuple[int, Iterator[Row]]:
    """The number of rows, and the rows again. They wait in a nameless file, so memory stays flat."""
    file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    lengths = []
    with progress_bar("listing files", unit="file", delay=1) as bar:
        while chunk := list(itertools.islice(rows, CHUNK_ROWS)):
            pickle.dump(chunk, file)
            lengths.append(len(chunk))
            bar.update(len(chunk))

    def read() -> Iterator[Row]:
        with file:
            file.seek(0)
            for _ in lengths:
                yield from pickle.load(file)

    return sum(lengths), read()


def watch_listing(path: Path, scanner: Scan) -> None:
    """Note the stamps of all that decides which rows a source has."""
    folders = [folder for folder, _ in walk_folders(path, [])]
    is_list = fold_case(path.name) in FILE_LISTS  # whose captions are beside it
    listings = matching_shards(path) if is_pattern(path) else folders
    for each in listings or [path.parent if is_list else path]:
        scanner.watch(os.path.abspath(each))


def scan_records(source: Source, scanner: Scan) -> Iterator[tuple[Row, Record, list[int]]]:
    """Each manifest row, its record and its usable [T, H, W]. The pool probes the files in chunks."""
    assert source.path
    watch_listing(source.path, scanner)
    rows = read_manifest(source.path, source.layout, functools.partial(scanner.pool.map, each=1))
    rows = itertools.islice(rows, source.max_files)
    head = list(itertools.islice(rows, TRUST_ABOVE + 1))
    rows = itertools.chain(head, rows)
    is_large = len(head) > TRUST_ABOVE
    scanner.is_large |= is_large
    trust_manifest = is_large and not (scanner.thorough or source.cached or source.actions)
    total = None
    if not (trust_manifest and fill_from_manifest({}, head[0], source)):  # then listing is the quick part
        total, rows = counted(rows, scanner.index.file.parent)
    del head
    if total and is_large and scanner.thorough:
        scanner.summaries[-1].sampled_from = total
        chosen = set(
            make_generator(0, "dry run").choice(total, min(total, DRY_RUN_ROWS), replace=False).tolist()
        )
        total = len(chosen)
        rows = (row for number, row in enumerate(rows) if number in chosen)
    shortest = min(bucket.frames for bucket in source.buckets)
    whole: dict[File, Probe] = {}

    with progress_bar("checking files", total, unit="file", delay=1) as bar:
        chunk_rows = CHUNK_ROWS * scanner.pool.ranks
        while chunk := [(row, manifest_record(row)) for row in itertools.islice(rows, chunk_rows)]:
            to_probe = []
            for row, record in chunk:
                opens = not (
                    record["reason"] or (trust_manifest and fill_from_manifest(record, row, source))
                )
                if opens:
                    to_probe.append((row, record))
                if (opens or row.uses_sidecar) and not row.member:
                    scanner.watch(os.path.dirname(row.path))
                    if not is_file_name(row.path):  # a folder of frames
                        scanner.watch(row.path)
            bar.update(len(chunk) - len(to_probe))
            probed = fill_from_files(to_probe, scanner, whole, bar)
            scanner.known.append(probed if is_large else [])
            for row, record in chunk:
                if source.actions and record["status"] == "used":
                    fill_actions(record, row, scanner)

            sizes = [_usable_size(record, source) for _, record in chunk]
            probabilities = [p for _, p in bucket_probabilities(np.array(sizes), source.buckets)]
            has_bucket = np.sum(probabilities, axis=0) > MIN_PROBABILITY
            for (row, record), size, fits in zip(chunk, sizes, has_bucket.tolist(), strict=True):
                if record["status"] == "used" and not fits:
                    reason = _join_reasons(why_no_bucket(record, size[0], source), record["reason"])
                    record.update(status="skipped", reason=reason)
                elif record["status"] == "used" and max(size[0], 1) < shortest:
                    record["reason"] = _join_reasons("short: its last frame repeats", record["reason"])
                yield row, record, size
