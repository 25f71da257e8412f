"""The scan before training: check every file of a manifest or folder, and hold out a validation set.

The run's data.jsonl gets one line (a record) for each row, saying whether it is used or skipped, and why.
"""

import gc
import hashlib
import itertools
import json
import os
import re
import struct
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from data.buckets import MIN_PROBABILITY, bucket_probabilities, buckets_key
from data.clips import ClipDataset, Source, describe_mismatch, file_stamp, probe_from_record, segment_key
from data.formats.manifest import Row, find_path, read_manifest
from data.formats.media import probe
from data.formats.parsers import MAX_CAPTION, read_jsonl, shorten
from data.formats.probe import DEFAULT_FPS, MAX_PIXELS, Probe, UnreadableError, crop_probe, cut_probe
from data.formats.records import records_file
from data.shapes import ShapesDataset
from models.compat import keep_old_names
from models.runtime.console import InputError, list_some, pluralize, print0, progress_bar

MAX_FILES_NAMED = 20  # in the printed summary; data.jsonl has them all
TRUST_ABOVE = 10_000  # a manifest with more rows is trusted about a file's sizes until the file is read
HOLD_OUT_FROM = 50  # a dataset with fewer files validates on its training files
# Each loading process keeps a dataset in memory if it fits in MEMORY_BYTES at training size, unless it has
# so many pixels that decoding them all would take minutes.
MEMORY_BYTES = 256 << 20
MEMORY_DECODED_PIXELS = 10**10

Record = dict[str, Any]  # a line of data.jsonl


class ScanSummary:
    """Counts a source's used and skipped files, as their records are written."""

    def __init__(self, path: Path | None, captioned: bool = True) -> None:
        self.path = path
        self.captioned = captioned
        self.used = self.skipped = self.uncaptioned = self.hdr = 0
        self.kinds = Counter[str]()  # a kind of problem is a status and the first clause of a reason
        self.example: dict[str, str] = {}  # one full reason for each kind
        self.named: list[str] = []  # the lines that name a file

    def add(self, record: dict[str, Any]) -> None:
        if record["status"] == "used":
            self.used += 1
            self.hdr += record.get("probe", {}).get("hdr", False)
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
        if self.hdr:
            lines.append(
                f"  {pluralize(self.hdr, 'HDR file')} will look washed out: HDR is not tone-mapped"
            )
        return "\n".join(lines)

    def nothing_left(self, out: Path, records_name: str = "data.jsonl") -> str:
        """The error message for a source that has no usable file."""
        if not self.skipped:
            examples = ".mp4, .gif, .png or .jpg"
            return f"{self.path} is empty of clips and stills: it needs files such as {examples}"
        reason = self.example[self.kinds.most_common(1)[0][0]]
        if reason == "no such file":
            reason += "; paths are relative to the manifest, or to --root"
        details = "--dry-run lists" if records_name.startswith(".") else f"{out / records_name} has"
        return f"nothing in {self.path} can be used. Mostly: {reason}. {details} each file"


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


def fill_from_file(
    record: Record,
    row: Row,
    earlier: dict[str, Record],
    thorough: bool,
    probed: dict[Path, Probe] | None = None,
) -> None:
    """Fill in the sizes by probing the file, or from an `earlier` scan if the file is unchanged."""
    path = find_path(Path(row.path))
    record["path"] = str(path)
    stamp = file_stamp(path)
    old = earlier.get(str(path) + segment_key(record))
    try:
        if old and old["probe"]["stamp"] == stamp:
            info = probe_from_record(old)
        else:
            info = probe_row(path, row, thorough, {} if probed is None else probed)
    except UnreadableError as error:
        record.update(status="skipped", reason=error.reason)
        return
    details = asdict(info)
    for key in ("frames", "height", "width", "fps"):
        record[key] = details.pop(key)
    defaults = vars(Probe(frames=0, height=0, width=0))  # left out, to keep records short
    details = {key: value for key, value in details.items() if value != defaults[key]}
    record["probe"] = {"stamp": stamp} | details
    mismatch = "" if row.cut or row.crop else describe_mismatch(row.stated, info)
    record["reason"] = _join_reasons(info.note, mismatch)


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


def scan_records(
    source: Source, earlier: dict[str, Record], thorough: bool
) -> Iterator[tuple[Row, Record, list[int]]]:
    """Each manifest row, its record and its usable [T, H, W]. Threads probe the files in chunks."""
    assert source.path
    rows: Iterator[Row] = itertools.islice(read_manifest(source.path, source.layout), source.max_files)
    head = list(itertools.islice(rows, TRUST_ABOVE + 1))
    rows = itertools.chain(head, rows)
    trust_manifest = len(head) > TRUST_ABOVE and not thorough
    total = len(head) if len(head) <= TRUST_ABOVE else None
    shortest = min(bucket.frames for bucket in source.buckets)
    probed: dict[Path, Probe] = {}

    def fill_rows(same_file: list[tuple[Record, Row]]) -> int:
        for record, row in same_file:
            fill_from_file(record, row, earlier, thorough, probed)
        return len(same_file)

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
    with progress_bar("checking files", total, unit="file", delay=1) as bar:
        while chunk := [(row, manifest_record(row)) for row in itertools.islice(rows, 1024)]:
            to_probe: dict[str, list[tuple[Record, Row]]] = {}  # by path, so that one thread has a file
            for row, record in chunk:
                if record["reason"]:
                    continue
                if not trust_manifest or not fill_from_manifest(record, row, source):
                    to_probe.setdefault(row.path, []).append((record, row))
            bar.update(len(chunk) - sum(map(len, to_probe.values())))
            for count in pool.map(fill_rows, to_probe.values()):
                bar.update(count)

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
    pool.shutdown()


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


def scan_source(
    source: Source, out: Path, file: BinaryIO, earlier: dict[str, Record], thorough: bool
) -> tuple[ClipDataset, np.ndarray, ScanSummary]:
    """Append a source's records to `file`. Return its usable rows, a hash of each name, and a summary."""
    summary = ScanSummary(source.path)
    digest = hashlib.sha256(f"{buckets_key(source.buckets)} {source.stride}".encode())
    packed = bytearray()  # five int64 for each usable row: its offset in the file, T, H, W, its name's hash
    first_names: dict[str, str] = {}  # by path
    fps_counts = Counter[float]()
    total_frames = total_pixels = variable_rate = 0
    encode_json = json.JSONEncoder(default=str).encode  # a Parquet cell may be a date, for example
    offset = file.tell()
    for row, record, size in scan_records(source, earlier, thorough):
        summary.add(record)
        if record["status"] == "used":
            # Segments share their file's hash however they spell its name, so they are held out together.
            name = first_names.setdefault(record["path"], row.name) if row.cut or row.crop else row.name
            name_hash = hashlib.blake2b(name.encode("utf-8", "surrogatepass"), digest_size=8).digest()
            packed += struct.pack("<4q8s", offset, *size, name_hash)
            digest.update(packed[-32:] + record["caption"].encode("utf-8", "surrogatepass"))  # no offset
            digest.update(segment_key(record.get("probe", {})).encode())
            fps_counts[record["fps"]] += record["frames"] > 1  # stills do not count
            variable_rate += "times" in record.get("probe", {})
            total_frames += record["frames"]
            total_pixels += record["frames"] * record["height"] * record["width"]
        if row.columns:
            record["columns"] = row.columns
        offset += file.write(encode_json(record).encode() + b"\n")
    print0(str(summary))
    if not source.stride.fps and (remark := describe_rates(fps_counts, variable_rate)):
        print0(remark)

    table = np.frombuffer(packed, "<i8").reshape(-1, 5)
    areas = {bucket.resolution: max(h * w for _, (h, w) in bucket.sizes) for bucket in source.buckets}
    total_bytes = 3 * total_frames * sum(areas.values())
    is_small = total_bytes <= MEMORY_BYTES and total_pixels <= MEMORY_DECODED_PIXELS
    typical_fps = fps_counts.most_common(1)[0][0] if fps_counts else DEFAULT_FPS
    dataset = ClipDataset(
        source,
        out,
        offsets=table[:, 0],
        sizes=table[:, 1:4],
        fingerprint=digest.hexdigest()[:16],
        fps=source.stride.rate(typical_fps),
        memory=MEMORY_BYTES if is_small else 0,
    )
    return dataset, table[:, 4], summary


def split_train_val(
    clips: ClipDataset, hashes: np.ndarray, file: BinaryIO
) -> tuple[ClipDataset, ClipDataset]:
    """Hold out the files whose names have the lowest hashes: one in 25, and at most 64."""
    sorted_hashes = np.unique(hashes)
    if len(sorted_hashes) < HOLD_OUT_FROM:
        return clips, clips
    is_val = hashes < sorted_hashes[min(len(sorted_hashes) // 25, 64)]
    mark_as_validation(clips.offsets[is_val], file)
    train = replace(clips, offsets=clips.offsets[~is_val], sizes=clips.sizes[~is_val], kept={})
    val = replace(clips, offsets=clips.offsets[is_val], sizes=clips.sizes[is_val], kept={})
    return train, val


def mark_as_validation(offsets: np.ndarray, file: BinaryIO) -> None:
    """Rewrite records in place, which works because "train" and "valid" have the same length."""
    for offset in offsets.tolist():
        file.seek(offset)
        line = file.readline().replace(b'"split": "train"', b'"split": "valid"', 1)
        file.seek(offset)
        file.write(line)
    file.seek(0, os.SEEK_END)


def scan(
    sources: list[Source], val_path: Path | None, out: Path, thorough: bool, hold_out: bool = True
) -> list[tuple[ClipDataset | ShapesDataset, ClipDataset | ShapesDataset]]:
    """Each source's (train, val), where val is `val_path`, else held-out files, else the training set."""
    earlier = {}
    if not thorough:
        for record in read_jsonl(out / "data.jsonl", b'"probe": {'):
            earlier[record["path"] + segment_key(record)] = record
    gc.freeze()  # otherwise a long manifest makes the collector walk all of torch's objects again and again
    records = records_file(out, dry_run=thorough)
    splits: list[tuple[ClipDataset | ShapesDataset, ClipDataset | ShapesDataset]] = []
    summaries = []
    with (out / "data.partial").open("w+b") as file:
        for source in sources:
            if not source.path:
                train_shapes = ShapesDataset("train", 16384, source.buckets)
                splits.append((train_shapes, ShapesDataset("val", 64, source.buckets)))
                continue
            clips, hashes, summary = scan_source(source, out, file, earlier, thorough)
            clips.records_name = records.name
            summaries.append(summary)
            if hold_out and not val_path:
                splits.append(split_train_val(clips, hashes, file))
            else:
                splits.append((clips, clips))
        if val_path and sources:
            val_source = replace(sources[0], path=val_path, max_files=None)
            val, _, summary = scan_source(val_source, out, file, earlier, thorough)
            val.records_name = records.name
            summaries.append(summary)
            mark_as_validation(val.offsets, file)
            splits = [(train, val) for train, _ in splits]
    (out / "data.partial").replace(records)
    for summary in summaries:
        if not summary.used:
            raise InputError(summary.nothing_left(out, records.name))
    return splits


keep_old_names(__name__)  # release 0.1's names still import from here
