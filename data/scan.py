"""Looking at every file before training: data.jsonl gets a line for each, used or skipped, with the reason."""

import gc
import hashlib
import itertools
import json
import os
import re
import shutil
import struct
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from data.buckets import MIN_PROBABILITY, bucket_probabilities, buckets_key
from data.clips import ClipDataset, Source, describe_mismatch, file_stamp, probe_from_record
from data.formats.manifest import Row, find_path, read_manifest
from data.formats.media import probe
from data.formats.parsers import MAX_CAPTION, read_jsonl
from data.formats.probe import DEFAULT_FPS, MAX_PIXELS, UnreadableError
from data.shapes import ShapesDataset
from models.compat import keep_old_names
from models.runtime.console import InputError, pluralize, print0, progress_bar

MAX_FILES_NAMED = 20  # files that the plan names; data.jsonl has all


class ScanSummary:
    """Counts a source's lines of data.jsonl as they are written."""

    def __init__(self, path: Path | None, captioned: bool = True) -> None:
        self.path, self.captioned, self.used, self.skipped, self.uncaptioned = path, captioned, 0, 0, 0
        self.kinds = Counter[str]()
        self.named: list[str] = []
        self.example: dict[str, str] = {}

    def add(self, record: dict[str, Any]) -> None:
        used = record["status"] == "used"
        self.used, self.skipped = self.used + used, self.skipped + (not used)
        self.uncaptioned += used and self.captioned and not record["caption"]
        if record["reason"]:
            kind = f"{record['status']}, {re.split('[:;]', record['reason'])[0]}"
            self.kinds[kind] += 1
            self.example.setdefault(kind, record["reason"])
            if len(self.named) < MAX_FILES_NAMED * (
                2 if self.kinds[kind] == 1 else 1
            ):  # a rare reason is named too
                self.named.append(f"  {record['status']} {record['path']}: {record['reason']}")

    def __str__(self) -> str:
        bare = f" ({self.uncaptioned:,} without a caption)" * bool(self.uncaptioned)
        lines = [
            f"{self.path}: {pluralize(self.used, 'file')} used{bare}, {self.skipped:,} skipped",
            *self.named,
        ]
        if self.kinds.total() > len(self.named):
            lines += [
                f"  {count:,} in all {kind}" for kind, count in self.kinds.most_common(MAX_FILES_NAMED)
            ]
        return "\n".join(lines)

    def nothing_left(self, out: Path) -> str:
        if not self.skipped:
            return (
                f"{self.path} is empty of clips and stills: it needs files such as .mp4, .gif, .png or .jpg"
            )
        reason = self.example[self.kinds.most_common(1)[0][0]]
        hint = "; paths are relative to the manifest, or to --root" * (reason == "no such file")
        return f"nothing in {self.path} can be used. Mostly: {reason}{hint}. {out / 'data.jsonl'} has each file"


TRUST_ABOVE = 10_000  # rows. A longer manifest's stated sizes are taken at their word until a file is read
HOLD_OUT_FROM = 50  # files
MEMORY_BYTES = (
    256 << 20
)  # a set that fits in this at training size is kept in memory, by each process that loads
MEMORY_DECODED_PIXELS = 10**10  # unless decoding all of it would take minutes
Record = dict[str, Any]  # a line of data.jsonl


def manifest_record(row: Row) -> Record:
    """What the manifest alone says."""
    reason, caption = row.problem, row.caption
    if len(caption) > MAX_CAPTION:
        reason, caption = (
            f"its caption is above the limit of {MAX_CAPTION:,} characters",
            caption[:100] + "...",
        )
    return {
        "path": row.path, "status": "skipped" if reason else "used", "split": "train", "reason": reason,
        "frames": None, "height": None, "width": None, "fps": None, "caption": caption,
    }  # fmt: skip


def fill_from_manifest(record: Record, row: Row, source: Source) -> bool:
    """Fill in the stated sizes, if they are all there and plausible."""
    frames, height, width, fps = row.stated
    if (
        not (frames and height and width)
        or frames % 1
        or min(height, width) < 8
        or height * width > MAX_PIXELS
    ):
        return False
    if source.stride.fps and not fps:
        return False
    record["frames"], record["height"], record["width"] = int(frames), int(height), int(width)
    record["fps"] = fps or DEFAULT_FPS
    return True


def fill_from_file(record: Record, row: Row, earlier: dict[str, Record], thorough: bool) -> None:
    """Fill in what the file says. An earlier start's answer stands while the file is unchanged."""
    path = find_path(Path(row.path))
    record["path"], now, old = str(path), file_stamp(path), earlier.get(str(path))
    try:
        found = probe_from_record(old) if old and old["probe"]["stamp"] == now else probe(path, thorough)
    except UnreadableError as error:
        record.update(status="skipped", reason=error.reason)
        return
    details = asdict(found)
    record.update({key: details.pop(key) for key in ("frames", "height", "width", "fps")})
    record["probe"] = {"stamp": now} | {key: value for key, value in details.items() if any(value)}
    record["reason"] = "; ".join(filter(None, (found.note, describe_mismatch(row.stated, found))))


def why_no_bucket(record: Record, usable: int, source: Source) -> str:
    """The reason, and the setting that would help."""
    buckets = [bucket for bucket in source.buckets if bucket.keep * bucket.take > 0]
    fitting = [bucket for bucket in buckets if bucket.lengths[0] <= usable <= bucket.lengths[1]]
    lengths = [bucket.frames for bucket in buckets if bucket.frames > 1]
    if not fitting and (usable == 1 or not lengths):
        return f"no bucket for {'stills' if usable == 1 else 'clips'}: add one of that length to --buckets"
    if not fitting:
        stride = " or --frame-interval" * (source.stride.interval > 1) + ", or raise --fps" * bool(
            source.stride.fps
        )
        flag = "the lengths in --buckets" if buckets[0].min_area else "--frames"
        return f"too short: it gives {max(usable, 1)} frames and {min(lengths)} are needed; lower {flag}{stride}"
    if record["height"] * record["width"] < min(bucket.min_area for bucket in fitting):
        size = f"{record['height']}x{record['width']}"
        return f"too small: {size} is under 0.8 of every bucket's area; add a smaller one to --buckets"
    return "every bucket that fits passes it on: check the zero probabilities in --buckets"


def scan_records(
    source: Source, earlier: dict[str, Record], thorough: bool
) -> Iterator[tuple[Row, Record, list[int]]]:
    """Each row, its line and its usable size, a thousand at a time."""
    assert source.path
    rows: Iterator[Row] = itertools.islice(read_manifest(source.path, source.layout), source.max_files)
    head = list(itertools.islice(rows, TRUST_ABOVE + 1))
    trusting = len(head) > TRUST_ABOVE and not thorough
    total, rows = len(head) if len(head) <= TRUST_ABOVE else None, itertools.chain(head, rows)
    shortest = min(bucket.frames for bucket in source.buckets)
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
    with progress_bar("checking files", total, unit="file", delay=1) as bar:
        while chunk := [(row, manifest_record(row)) for row in itertools.islice(rows, 1024)]:
            unknown = [
                (row, r)
                for row, r in chunk
                if not r["reason"] and not (trusting and fill_from_manifest(r, row, source))
            ]
            bar.update(len(chunk) - len(unknown))
            for _ in pool.map(lambda pair: fill_from_file(pair[1], pair[0], earlier, thorough), unknown):
                bar.update()
            sizes = [
                [source.stride.usable(r["frames"], r["fps"]), r["height"], r["width"]]
                if r["frames"]
                else [0, 1, 1]
                for _, r in chunk
            ]
            placed = (
                np.sum(
                    [chance for _, chance in bucket_probabilities(np.array(sizes), source.buckets)], axis=0
                )
                > MIN_PROBABILITY
            )
            for (row, record), size, fits in zip(chunk, sizes, placed.tolist(), strict=True):
                if record["status"] == "used" and not fits:
                    reasons = (why_no_bucket(record, size[0], source), record["reason"])
                    record.update(status="skipped", reason="; ".join(filter(None, reasons)))
                elif record["status"] == "used" and max(size[0], 1) < shortest:
                    record["reason"] = "; ".join(
                        filter(None, ("short: its last frame repeats", record["reason"]))
                    )
                yield row, record, size
    pool.shutdown()


def scan_source(
    source: Source, out: Path, file: BinaryIO, earlier: dict[str, Record], thorough: bool
) -> tuple[ClipDataset, np.ndarray, ScanSummary]:
    """Append a source's lines to the file. Returns its usable rows, and a hash of each one's name."""
    tally, digest = (
        ScanSummary(source.path),
        hashlib.sha256(f"{buckets_key(source.buckets)} {source.stride}".encode()),
    )
    table, rates, frames, pixels = bytearray(), Counter[float](), 0, 0
    offset = file.tell()
    for row, record, size in scan_records(source, earlier, thorough):
        tally.add(record)
        if record["status"] == "used":
            name = hashlib.blake2b(row.name.encode("utf-8", "surrogatepass"), digest_size=8).digest()
            table += struct.pack("<4q8s", offset, *size, name)
            digest.update(table[-32:] + record["caption"].encode("utf-8", "surrogatepass"))
            rates[record["fps"]] += record["frames"] > 1
            frames, pixels = frames + record["frames"], pixels + record["frames"] * size[1] * size[2]
        if row.columns and (source.prompt or source.spans):
            record["columns"] = json.loads(json.dumps(row.columns, default=str))
        offset += file.write(json.dumps(record).encode() + b"\n")
    print0(str(tally))
    columns = np.frombuffer(table, "<i8").reshape(-1, 5)
    areas = {bucket.resolution: max(h * w for _, (h, w) in bucket.sizes) for bucket in source.buckets}
    small = 3 * frames * sum(areas.values()) <= MEMORY_BYTES and pixels <= MEMORY_DECODED_PIXELS
    fps = max(1.0, source.stride.rate(rates.most_common(1)[0][0] if rates else DEFAULT_FPS))
    clips = ClipDataset(
        source, out, columns[:, 0], columns[:, 1:4], digest.hexdigest()[:16], fps, MEMORY_BYTES * small
    )
    return clips, columns[:, 4], tally


def split_train_val(
    clips: ClipDataset, hashes: np.ndarray, file: BinaryIO
) -> tuple[ClipDataset, ClipDataset]:
    """Hold out the files whose names have the lowest hashes: one in 25, and at most 64."""
    files = np.unique(hashes)
    if len(files) < HOLD_OUT_FROM:
        return clips, clips
    held = hashes < files[min(len(files) // 25, 64)]
    mark_as_validation(clips.offsets[held], file)
    train, val = (
        replace(clips, offsets=clips.offsets[rows], sizes=clips.sizes[rows], kept={})
        for rows in (~held, held)
    )
    return train, val


def mark_as_validation(offsets: np.ndarray, file: BinaryIO) -> None:
    for offset in offsets.tolist():  # in place: the two words have one length
        file.seek(offset)
        line = file.readline().replace(b'"split": "train"', b'"split": "valid"', 1)
        file.seek(offset)
        file.write(line)
    file.seek(0, os.SEEK_END)


def scan(
    sources: list[Source], val_path: Path | None, out: Path, thorough: bool, hold_out: bool = True
) -> list[tuple[ClipDataset | ShapesDataset, ClipDataset | ShapesDataset]]:
    """Each source's training and validation rows: those of `val_path`, or a few held out, or else the same ones."""
    earlier = (
        {} if thorough else {line["path"]: line for line in read_jsonl(out / "data.jsonl", b'"probe": {')}
    )
    gc.freeze()  # or a long manifest makes the collector walk all of torch's objects again and again
    shutil.rmtree(out / "problems", ignore_errors=True)
    pairs: list[tuple[ClipDataset | ShapesDataset, ClipDataset | ShapesDataset]] = []
    tallies = []
    with (out / "data.partial").open("w+b") as file:
        for source in sources:
            if source.path:
                clips, hashes, tally = scan_source(source, out, file, earlier, thorough)
                pairs.append(
                    split_train_val(clips, hashes, file) if hold_out and not val_path else (clips, clips)
                )
                tallies.append(tally)
            else:
                pairs.append(
                    (
                        ShapesDataset("train", 16384, source.buckets),
                        ShapesDataset("val", 64, source.buckets),
                    )
                )
        if val_path and sources:
            source = replace(sources[0], path=val_path, max_files=None)
            val, _, tally = scan_source(source, out, file, earlier, thorough)
            mark_as_validation(val.offsets, file)
            pairs = [(train, val) for train, _ in pairs]
            tallies.append(tally)
    (out / "data.partial").replace(out / "data.jsonl")
    for tally in tallies:
        if not tally.used:
            raise InputError(tally.nothing_left(out))
    return pairs


keep_old_names(__name__)  # release 0.1's names still import from here
