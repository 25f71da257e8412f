"""The scan before training: from the records of all files to the training and validation datasets."""

import hashlib
import os
import struct
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from data.buckets import buckets_key
from data.clips import ClipDataset, Source, WindowDataset, segment_key
from data.dataset import Dataset, Index
from data.formats.probe import DEFAULT_FPS
from data.formats.tars import is_pattern, matching_shards
from data.hold_out import FrameRanges, held_out_rows, without_footage
from data.pool import Pool
from data.records import PROBE_VERSION, Scan, open_scan, scan_records
from data.remembered import Table, read_tables, write_tables
from data.shapes import ShapesDataset, SteeredShapes
from models.runtime.console import list_some, pluralize, print0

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


def scan_source(source: Source, scanner: Scan, validation: FrameRanges, is_val: bool) -> Table:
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
        files = matching_shards(path) if is_pattern(path) else path
        settings = replace(source, path=None, buckets=[], prompt=None, spans=None)
        parts += [files, os.path.abspath(source.layout.root or "/"), buckets_key(source.buckets), settings]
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
    validation = FrameRanges()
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
    held_out = FrameRanges()  # sources may share files, and none may train on what another holds out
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
