"""The scan before training: from the records of all files to the training and validation datasets."""

import hashlib
import math
import os
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from data.buckets import buckets_key, reachable_shapes
from data.clips import (
    ClipDataset,
    Source,
    segment_key,
)
from data.dataset import Dataset, Index, Record
from data.formats.probe import DEFAULT_FPS
from data.formats.tars import is_pattern, matching_shards
from data.pool import Pool
from data.records import PROBE_VERSION, Scan, open_scan, scan_records
from data.remembered import Table, read_tables, write_tables
from data.shapes import ShapesDataset, SteeredShapes
from models.runtime.console import InputError, list_some, pluralize, print0

HOLD_OUT_FROM = 50  # files, below which takes are held out
MIN_TAKES = 10  # a dataset with fewer validates on its training files
# Each loading process keeps a dataset in memory if it fits in MEMORY_BYTES at training size, unless it has
# so many pixels that decoding them all would take minutes.
MEMORY_BYTES = 256 << 20
MEMORY_DECODED_PIXELS = 10**10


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


def scan_source(source: Source, scanner: Scan, validation: Footage, is_val: bool) -> Table:
    """Write a source's records, and return its usable rows.

    With `is_val` the rows are added to `validation`. Otherwise those that overlap it are left out.
    """
    digest = hashlib.sha256(f"{buckets_key(source.buckets)} {source.stride_key()}".encode())
    packed = bytearray()  # the rows of the table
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
            packed += struct.pack("<6q8s", offset, *(row.cut or (0, 1 << 62)), *size, name_hash)
            caption = record["caption"].encode("utf-8", "surrogatepass")
            digest.update(packed[-32:] + caption)  # with the size and the hash
            if "probe" in record:
                digest.update(segment_key(record["probe"]).encode())
                variable_rate += "times" in record["probe"]
            fps_counts[record["fps"]] += record["frames"] > 1  # stills do not count
            total_frames += record["frames"]
            total_pixels += record["frames"] * record["height"] * record["width"]
    summary = scanner.summaries[-1]
    lines = [str(summary)]
    if not source.stride.fps and (remark := describe_rates(fps_counts, variable_rate)):
        print0(remark)
        lines.append(remark)

    areas = {bucket.resolution: max(h * w for _, (h, w) in bucket.sizes) for bucket in source.buckets}
    total_bytes = 3 * total_frames * sum(areas.values())
    return Table(
        rows=np.frombuffer(packed, "<i8").reshape(-1, 7),
        fingerprint=digest.hexdigest()[:16],
        fps=source.stride.rate(fps_counts.most_common(1)[0][0] if fps_counts else DEFAULT_FPS),
        fits_in_memory=total_bytes <= MEMORY_BYTES and total_pixels <= MEMORY_DECODED_PIXELS,
        summary="\n".join(lines),
        scale=max(
            1, summary.sampled_from / max(1, summary.used + summary.skipped + summary.left_to_validation)
        ),
    )


def take_hashes(table: Table) -> np.ndarray:
    """A hash of each row's take, which is a file or segment together with all that share frames with it."""
    hashes = np.empty(len(table.rows), np.int64)
    file = take = take_end = 0
    for row in np.lexsort((table.rows[:, 1], table.rows[:, 6])):
        _, first, end, _, _, _, name = table.rows[row].tolist()
        if name != file or first >= take_end:
            file, take_end = name, end
            take = name ^ (first * 0x9E3779B97F4A7C15 % 2**63)  # the golden ratio scatters the first frames
        take_end = max(take_end, end)
        hashes[row] = take
    return hashes


def held_out_rows(table: Table, source: Source) -> np.ndarray:
    """True on the rows of the files with the lowest hashes: one in 25, and at most 64.

    A small dataset gives up takes in the same way, but none that is over a fifth of its frames.
    """
    hashes = table.rows[:, 6]
    candidates = np.unique(hashes)
    if len(candidates) < HOLD_OUT_FROM:
        hashes = take_hashes(table)
        candidates, takes = np.unique(hashes, return_inverse=True)
        if not source.hold_out_small or len(candidates) < MIN_TAKES:
            return np.zeros(len(hashes), bool)
        frames = np.bincount(takes, table.rows[:, 3])
        candidates = candidates[frames <= frames.sum() / 5]
    return np.isin(hashes, candidates[: np.clip(len(candidates) // 25, 1, 64)])


def clip_dataset(table: Table, rows: np.ndarray, source: Source, index: Index) -> ClipDataset:
    memory = MEMORY_BYTES if table.fits_in_memory else 0
    return ClipDataset(
        rows[:, 3:6], source.buckets, table.fingerprint, table.fps, source, index, rows[:, 0], memory
    )


def split_source(
    source: Source, table: Table | None, index: Index, hold_out: bool
) -> tuple[Dataset, Dataset]:
    """(train, val). A dry run's sample is repeated up to the size of the whole, so that its plan is an estimate."""
    if not table:
        shapes = SteeredShapes if source.actions else ShapesDataset
        return shapes("train", 16384, source.buckets), shapes("val", 64, source.buckets)
    is_val = held_out_rows(table, source) & hold_out
    count = round(len(is_val) * table.scale) - is_val.sum()
    train = clip_dataset(table, np.resize(table.rows[~is_val], (count, 7)), source, index)
    return train, clip_dataset(table, table.rows[is_val], source, index) if is_val.any() else train


def scan_key(sources: list[Source], *facts: bool) -> str:
    """All that a scan's result depends on, besides the files."""
    parts: list[object] = [PROBE_VERSION, facts]
    for source in sources:
        path = Path(os.path.abspath(source.path or ""))
        parts += [
            matching_shards(path) if is_pattern(path) else path,
            os.path.abspath(source.layout.root or "/"),
        ]
        parts += [
            buckets_key(source.buckets),
            replace(source, path=None, buckets=[], prompt=None, spans=None),
        ]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def scan_tables(
    sources: list[Source], first_is_val: bool, hold_out: bool, index: Index, thorough: bool, pool: Pool
) -> tuple[list[Table], Index]:
    """Each source's table, and the index that it refers to, which is an earlier launch's if nothing has changed."""
    key = scan_key(sources, first_is_val, hold_out)
    if index.earlier and not thorough and (tables := read_tables(index, key, pool)):
        print0(
            "\n".join(["the data is unchanged, so its index is used", *(table.summary for table in tables)])
        )
        return tables, replace(index, file=index.earlier)
    tables = []
    validation = Footage()
    with open_scan(index, thorough, pool) as scanner:
        for source in sources:
            is_val = first_is_val and not tables
            table = scan_source(source, scanner, validation, is_val)
            scanner.mark_as_validation(
                table.rows[held_out_rows(table, source) & hold_out | is_val, 0].tolist()
            )
            tables.append(table)
    if scanner.is_large and not thorough:
        write_tables(index, key, scanner.stamps, tables)
    return tables, index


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
    sources: list[Source],
    val_path: Path | None,
    index: Index,
    thorough: bool,
    hold_out: bool = True,
    pool: Pool = Pool(),
) -> list[tuple[Dataset, Dataset]]:
    """Each source's (train, val), where val is `val_path`, else held-out files, else the training set."""
    hold_out = hold_out and not val_path
    listed = [source for source in sources if source.path]
    has_val = bool(val_path and not all(is_same_path(source.path, val_path) for source in sources))
    if has_val:
        listed.insert(0, replace(sources[0], path=val_path, max_files=None))
    tables, index = scan_tables(listed, has_val, hold_out, index, thorough, pool)
    val = clip_dataset(tables[0], tables[0].rows, listed[0], index) if has_val else None
    own = iter(tables[has_val:])
    splits = [split_source(each, next(own) if each.path else None, index, hold_out) for each in sources]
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
