"""The scan before training: check every file of a manifest or folder, and hold out a validation set.

The index gets one line (a record) for each row, saying whether it is used or skipped, and why.
"""

import contextlib
import gc
import hashlib
import itertools
import json
import math
import os
import re
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from data.buckets import MIN_PROBABILITY, bucket_probabilities, buckets_key, reachable_shapes
from data.clips import (
    ClipDataset,
    Source,
    cached_probe,
    describe_mismatch,
    file_stamp,
    listed_probe,
    segment_key,
)
from data.dataset import Dataset, Index, Record
from data.formats.actions import ActionFile, check_actions
from data.formats.manifest import PACKED, Row, find_path, read_manifest
from data.formats.media import media_kind, probe
from data.formats.parsers import MAX_CAPTION, read_jsonl, shorten
from data.formats.probe import DEFAULT_FPS, MAX_PIXELS, Probe, UnreadableError, crop_probe, cut_probe
from data.shapes import ShapesDataset, SteeredShapes
from models.runtime.console import InputError, list_some, pluralize, print0, progress_bar
from models.runtime.weights import replacing

PROBE_VERSION = 2  # raise it when a file's probe may come out differently
MAX_FILES_NAMED = 20  # in the printed summary; the index has them all
TRUST_ABOVE = 10_000  # a manifest with more rows is trusted about a file's sizes until the file is read
HOLD_OUT_FROM = 50  # a dataset with fewer files validates on its training files
HOLD_OUT_EPISODES_FROM = 10  # with actions, whose previews are worth little on episodes that were learned
# Each loading process keeps a dataset in memory if it fits in MEMORY_BYTES at training size, unless it has
# so many pixels that decoding them all would take minutes.
MEMORY_BYTES = 256 << 20
MEMORY_DECODED_PIXELS = 10**10


class ScanSummary:
    """Counts a source's used and skipped files, as their records are written."""

    def __init__(self, path: Path | None, captioned: bool) -> None:
        self.path = path
        self.captioned = captioned
        self.used = self.skipped = self.uncaptioned = 0
        self.left_to_validation = 0  # these files have their records among the validation data's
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
                    f"  {record['status']} {shorten(record['path'], 300)}: {record['reason']}"
                )

    def __str__(self) -> str:
        uncaptioned = f" ({self.uncaptioned:,} without a caption)" if self.uncaptioned else ""
        heading = f"{self.path}: {pluralize(self.used, 'file')} used{uncaptioned}, {self.skipped:,} skipped"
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
    """One pass over a run's files, of any kind: the threads that check them, and the writer of their records."""

    def __init__(self, index: Index, thorough: bool, file: BinaryIO, pool: ThreadPoolExecutor) -> None:
        self.index = index
        self.thorough = thorough  # decode every file, and trust neither a manifest nor an earlier scan
        self.file = file
        self.pool = pool
        self.size = 0  # of the file
        self.summaries: list[ScanSummary] = []
        self.remarks: set[str] = set()  # printed at the end, so once however many sources they are true of
        self.action_sizes: dict[int, str] = {}  # the first file with each number of values in a row
        self.encode_json = json.JSONEncoder(default=str).encode  # a Parquet cell may be a date, for example
        self.earlier: dict[str, Record] = {}  # by path and segment
        if index.earlier and not thorough:
            for record in read_jsonl(index.earlier, b'"probe": {'):
                self.earlier[record["path"] + segment_key(record)] = record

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
def open_scan(index: Index, thorough: bool) -> Iterator[Scan]:
    """The index is replaced once the scan is whole. Then any source without a usable file is refused."""
    threads = min(os.cpu_count() or 1, 16)
    with replacing(index.file) as partial, partial.open("w+b") as file, ThreadPoolExecutor(threads) as pool:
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
    segment = {name: numbers for name, numbers in (("cut", row.cut), ("crop", row.crop)) if numbers}
    return {
        "path": row.path, "status": "skipped" if reason else "used", "split": "train", "reason": reason,
        "frames": None, "height": None, "width": None, "fps": None, "caption": caption, **segment,
    }  # fmt: skip


def fill_from_manifest(record: Record, row: Row, source: Source) -> bool:
    """Fill in the manifest's sizes and return True, if they are all there and plausible."""
    frames, height, width, fps = row.stated
    if row.cut or row.crop:  # the stated sizes may be the file's or the segment's
        return False
    if not (frames and height and width) or (source.stride.fps and not fps):
        return False
    if frames % 1 or min(height, width) < 8 or height * width > MAX_PIXELS:
        return False
    record.update(frames=int(frames), height=int(height), width=int(width), fps=fps or DEFAULT_FPS)
    return True


def probe_row(path: Path, row: Row, thorough: bool, probed: dict[Path, Probe]) -> Probe:
    """The probe of a row's part of its file. `probed` keeps the files of segments, so each is read once."""
    if not (row.cut or row.crop):
        return probe(path, thorough)
    if path not in probed:
        probed[path] = probe(path, thorough)
    info = cut_probe(path, probed[path], row.cut) if row.cut else probed[path]
    return crop_probe(path, info, row.crop) if row.crop else info


def is_current(stored: dict[str, Any], path: Path) -> bool:
    """Whether the stored probe of an unchanged file still holds. Those of all pictures but TIFFs do."""
    if stored.get("version") == PROBE_VERSION:
        return True
    return media_kind(path) == "picture" and path.suffix.lower() not in (".tif", ".tiff")


def fill_from_file(record: Record, row: Row, scanner: Scan, probed: dict[Path, Probe]) -> None:
    """Fill in the sizes by probing the file, or from an earlier scan if the file is unchanged."""
    path = find_path(Path(row.path))
    record["path"] = str(path)
    stamp = file_stamp(path)
    old = scanner.earlier.get(str(path) + segment_key(record))
    try:
        if old and old["probe"]["stamp"] == stamp and is_current(old["probe"], path):
            info = listed_probe(old)
        else:
            was_damaged = bool(old and old["probe"].get("note"))  # only a full decode finds that again
            info = probe_row(path, row, scanner.thorough or was_damaged, probed)
    except UnreadableError as error:
        record.update(status="skipped", reason=error.reason)
        return
    details = asdict(info)
    for key in ("frames", "height", "width", "fps"):
        record[key] = details.pop(key)
    defaults = vars(Probe(frames=0, height=0, width=0))  # left out, to keep records short
    details = {key: value for key, value in details.items() if value != defaults[key]}
    record["probe"] = {"stamp": stamp, "version": PROBE_VERSION} | details
    mismatch = "" if row.cut or row.crop else describe_mismatch(row.stated, info)
    record["reason"] = _join_reasons(info.note, mismatch)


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
        if source.stride.interval > 1:
            advice += " or --frame-interval"
        if source.stride.fps:
            advice += ", or raise --fps"
        return f"too short: it gives {max(usable, 1)} frames and {min(lengths)} are needed; {advice}"
    if record["height"] * record["width"] < min(bucket.min_area for bucket in fitting):
        size = f"{record['height']}x{record['width']}"
        return f"too small: {size} is under 0.8 of every bucket's area; add a smaller one to --buckets"
    return "every bucket that fits passes it on: check the zero probabilities in --buckets"


def _usable_size(record: Record, source: Source) -> list[int]:
    if not record["frames"]:  # a skipped file
        return [0, 1, 1]
    return [source.stride.usable(record["frames"], record["fps"]), record["height"], record["width"]]


def scan_records(source: Source, scanner: Scan) -> Iterator[tuple[Row, Record, list[int]]]:
    """Each manifest row, its record and its usable [T, H, W]. Threads probe the files in chunks."""
    assert source.path
    rows: Iterator[Row] = itertools.islice(read_manifest(source.path, source.layout), source.max_files)
    head = list(itertools.islice(rows, TRUST_ABOVE + 1))
    rows = itertools.chain(head, rows)
    trust_manifest = len(head) > TRUST_ABOVE and not (scanner.thorough or source.cached or source.actions)
    total = len(head) if len(head) <= TRUST_ABOVE else None
    shortest = min(bucket.frames for bucket in source.buckets)
    probed: dict[Path, Probe] = {}

    def fill_rows(same_file: list[tuple[Record, Row]]) -> int:
        for record, row in same_file:
            fill_from_file(record, row, scanner, probed)
        return len(same_file)

    with progress_bar("checking files", total, unit="file", delay=1) as bar:
        while chunk := [(row, manifest_record(row)) for row in itertools.islice(rows, 1024)]:
            to_probe: dict[str, list[tuple[Record, Row]]] = {}  # by path, so that one thread has a file
            for row, record in chunk:
                if record["reason"]:
                    continue
                if not trust_manifest or not fill_from_manifest(record, row, source):
                    to_probe.setdefault(row.path, []).append((record, row))
            bar.update(len(chunk) - sum(map(len, to_probe.values())))
            for count in scanner.pool.map(fill_rows, to_probe.values()):
                bar.update(count)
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


def describe_rates(fps_counts: Counter[float], variable: int) -> str:
    """A remark if motion will not have one speed. `variable` counts the clips whose own rate varies."""
    rates = Counter[str]()
    for fps, count in fps_counts.items():
        rates[f"{fps:.4g}"] += count
    counts = [f"{count:,} at {rate} fps" for rate, count in rates.most_common() if count]
    if len(counts) < 2 and not variable:
        return ""
    varying = f"; the rate varies within {pluralize(variable, 'clip')}" if variable else ""
    return f"  mixed frame rates: {list_some(counts)}{varying}. --fps resamples all clips to one rate"


class Footage:
    """The frames of files that some records cover, by whichever path or link they are named."""

    def __init__(self) -> None:
        self.cuts: dict[str, list[Sequence[float]]] = {}  # [first frame, end frame), by real path
        self.names: set[str] = set()

    def add(self, record: Record) -> None:
        path = os.path.realpath(record["path"])
        self.cuts.setdefault(path, []).append(record.get("cut", (0, math.inf)))
        self.names |= {os.path.basename(path), os.path.basename(record["path"])}

    def overlaps(self, record: Record) -> bool:
        # Resolving every path of a long manifest would take minutes, so those need a matching name.
        if not self.cuts or not ("probe" in record or os.path.basename(record["path"]) in self.names):
            return False
        first, end = record.get("cut", (0, math.inf))
        return any(a < end and first < b for a, b in self.cuts.get(os.path.realpath(record["path"]), []))


def scan_source(
    source: Source, scanner: Scan, validation: Footage, is_val: bool = False
) -> tuple[ClipDataset, np.ndarray]:
    """Write a source's records. Return its usable rows, and a hash of the name of each.

    With `is_val` the rows are added to `validation`. Otherwise those that overlap it are left out.
    """
    digest = hashlib.sha256(f"{buckets_key(source.buckets)} {source.stride_key()}".encode())
    packed = bytearray()  # five int64 for each usable row: its offset in the file, T, H, W, its name's hash
    first_names: dict[str, str] = {}  # by path
    fps_counts = Counter[float]()
    total_frames = total_pixels = variable_rate = 0
    with scanner.listing(source.path, captioned=True):
        for row, record, size in scan_records(source, scanner):
            if record["status"] == "used" and is_val:
                validation.add(record)
            elif record["status"] == "used" and validation.overlaps(record):
                scanner.summaries[-1].left_to_validation += 1
                continue
            if row.columns:
                record["columns"] = row.columns
            offset = scanner.write(record)
            if record["status"] != "used":
                continue
            # Segments share their file's hash however they spell its name, so they are held out together.
            # LeRobot's episodes share files too, but nothing else.
            is_segment = (row.cut or row.crop) and not row.actions
            name = first_names.setdefault(record["path"], row.name) if is_segment else row.name
            name_hash = hashlib.blake2b(name.encode("utf-8", "surrogatepass"), digest_size=8).digest()
            packed += struct.pack("<4q8s", offset, *size, name_hash)
            digest.update(packed[-32:] + record["caption"].encode("utf-8", "surrogatepass"))  # no offset
            digest.update(segment_key(record.get("probe", {})).encode())
            fps_counts[record["fps"]] += record["frames"] > 1  # stills do not count
            variable_rate += "times" in record.get("probe", {})
            total_frames += record["frames"]
            total_pixels += record["frames"] * record["height"] * record["width"]
    if not source.stride.fps and (remark := describe_rates(fps_counts, variable_rate)):
        print0(remark)

    table = np.frombuffer(packed, "<i8").reshape(-1, 5)
    areas = {bucket.resolution: max(h * w for _, (h, w) in bucket.sizes) for bucket in source.buckets}
    total_bytes = 3 * total_frames * sum(areas.values())
    is_small = total_bytes <= MEMORY_BYTES and total_pixels <= MEMORY_DECODED_PIXELS
    typical_fps = fps_counts.most_common(1)[0][0] if fps_counts else DEFAULT_FPS
    dataset = ClipDataset(
        sizes=table[:, 1:4],
        buckets=source.buckets,
        fingerprint=digest.hexdigest()[:16],
        fps=source.stride.rate(typical_fps),
        source=source,
        index=scanner.index,
        offsets=table[:, 0],
        memory=MEMORY_BYTES if is_small else 0,
    )
    return dataset, table[:, 4]


def open_source(
    source: Source, scanner: Scan, validation: Footage, hold_out: bool
) -> tuple[Dataset, Dataset]:
    """(train, val). The files that are held out have the lowest hashes: one in 25, and at most 64."""
    if not source.path:
        shapes = SteeredShapes if source.actions else ShapesDataset
        return shapes("train", 16384, source.buckets), shapes("val", 64, source.buckets)
    clips, hashes = scan_source(source, scanner, validation)
    sorted_hashes = np.unique(hashes)
    if not hold_out or len(sorted_hashes) < (HOLD_OUT_EPISODES_FROM if source.actions else HOLD_OUT_FROM):
        return clips, clips
    is_val = hashes < sorted_hashes[np.clip(len(sorted_hashes) // 25, 1, 64)]
    train = replace(clips, offsets=clips.offsets[~is_val], sizes=clips.sizes[~is_val], kept={})
    val = replace(clips, offsets=clips.offsets[is_val], sizes=clips.sizes[is_val], kept={})
    scanner.mark_as_validation(val.offsets.tolist())
    return train, val


def without_footage(clips: ClipDataset, footage: Footage) -> ClipDataset:
    kept = np.array([not footage.overlaps(clips.record(row)) for row in range(len(clips.sizes))])
    if not kept.any():
        raise InputError(
            f"{clips.source.path} has only files that another dataset holds out: give --val-data"
        )
    fingerprint = clips.fingerprint if kept.all() else f"{clips.fingerprint} less {np.sum(~kept)}"
    return replace(clips, offsets=clips.offsets[kept], sizes=clips.sizes[kept], fingerprint=fingerprint)


class WindowDataset(ClipDataset):
    """Clips with a row for each window that it takes to cover them, so that all footage is drawn equally often."""

    def __init__(self, clips: ClipDataset) -> None:
        longest = np.ones(len(clips.sizes), int)  # of the windows that each clip can have
        for _, shape, rows in reachable_shapes(clips.sizes, clips.buckets):
            longest[rows] = np.maximum(longest[rows], shape[0])
        counts = np.ceil(clips.sizes[:, 0] / longest).clip(1).astype(int)
        files = np.repeat(np.arange(len(counts)), counts)
        numbers = np.arange(len(files)) - (counts.cumsum() - counts)[files]
        order = numbers.argsort(
            kind="stable"
        )  # previews take the first rows, so those are of different files
        files = files[order]
        self.parts = np.stack([numbers[order], counts[files]], axis=1)
        fingerprint = f"{clips.fingerprint} by window" if counts.max() > 1 else clips.fingerprint
        super().__init__(
            clips.sizes[files], clips.buckets, fingerprint, clips.fps, clips.source, clips.index,
            offsets=clips.offsets[files], memory=0,
        )  # fmt: skip

    def part(self, i: int) -> tuple[int, int]:
        return self.parts[i, 0], self.parts[i, 1]


def is_same_path(path: Path | None, other: Path) -> bool:
    return path is not None and os.path.realpath(path) == os.path.realpath(other)


def scan(
    sources: list[Source], val_path: Path | None, index: Index, thorough: bool, hold_out: bool = True
) -> list[tuple[Dataset, Dataset]]:
    """Each source's (train, val), where val is `val_path`, else held-out files, else the training set."""
    hold_out = hold_out and not val_path
    val = None
    validation = Footage()
    with open_scan(index, thorough) as scanner:
        if val_path and not all(is_same_path(source.path, val_path) for source in sources):
            val_source = replace(sources[0], path=val_path, max_files=None)
            val, _ = scan_source(val_source, scanner, validation, is_val=True)
            scanner.mark_as_validation(val.offsets.tolist())
        splits = [open_source(source, scanner, validation, hold_out) for source in sources]
    held_out = Footage()  # sources may share files, and none may train on what another holds out
    for train, own_val in splits if len(splits) > 1 else []:
        if isinstance(own_val, ClipDataset) and own_val is not train:
            for row in range(len(own_val.sizes)):
                held_out.add(own_val.record(row))
    datasets = []
    for train, own_val in splits:
        is_own_val = own_val is train
        if isinstance(train, ClipDataset) and held_out.cuts:
            train = without_footage(train, held_out)
        if isinstance(train, ClipDataset) and train.source.by_window and not train.first_frames:
            train = WindowDataset(train)
        datasets.append((train, val or (train if is_own_val else own_val)))
    return datasets
