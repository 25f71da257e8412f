"""The dataset of a user's videos and images, with wrappers for augmentation and for evaluation.

A row is one file or a segment of one, and a window is the frames of it that make one sample. Each row's
record stays on disk, in the data.jsonl that scan.py writes, so DataLoader workers do not copy the manifest.
"""

import contextlib
import functools
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from data.buckets import Bucket, Shape, reachable_shapes
from data.formats.manifest import SEGMENT_COLUMNS, Layout, find_path
from data.formats.media import Resize, probe, read_window
from data.formats.parsers import shorten
from data.formats.probe import Probe, Stride, UnreadableError
from data.loader import Dataset
from data.shapes import ShapesDataset
from models.compat import keep_old_names
from models.runtime.console import printable
from models.stdit import STILL_FPS

ZOOMS = (1, 1.5, 2)


@dataclass(frozen=True)
class Source:
    """Where a dataset's files come from, and how they become samples."""

    path: Path | None  # a folder or a manifest; None is the built-in dataset
    buckets: list[Bucket]
    layout: Layout = Layout()
    stride: Stride = Stride()
    resize: Resize = Resize()
    first_frames: bool = False  # start every window at frame 0, not at a random frame
    max_files: int | None = None
    # Functions of a manifest row: a text to replace its caption, and (first frame, end frame, text) spans.
    prompt: Callable[[dict[str, Any]], str] | None = None
    spans: Callable[[dict[str, Any]], list[tuple[int, int, str]]] | None = None


def file_stamp(path: Path) -> list[int]:
    """[size, modification time], which changes when the file does, or any frame in a folder."""
    try:
        stats = [entry.stat() for entry in os.scandir(path)] if path.is_dir() else []
        stats.append(path.stat())
    except (OSError, ValueError):
        return []
    return [sum(stat.st_size for stat in stats), sum(stat.st_mtime_ns for stat in stats)]


def probe_from_record(record: dict[str, Any]) -> Probe:
    details = {key: value for key, value in record["probe"].items() if key != "stamp"}
    return Probe(record["frames"], record["height"], record["width"], record["fps"], **details)


def segment_key(fields: dict[str, Any]) -> str:
    """The cut and crop of a record or its probe, as the end of a key. It is empty for a whole file."""
    return "".join(f" {name} {list(fields[name])}" for name in SEGMENT_COLUMNS if name in fields)


@functools.lru_cache(maxsize=256)
def cached_probe(path: Path) -> Probe:
    """For the files that the scan did not open, because it trusted the manifest's sizes."""
    return probe(path)


def describe_mismatch(stated: tuple[Any, ...], found: Probe) -> str:
    """How the manifest's (frames, height, width, ...) differ from the file's, or "" if they agree."""
    file_sizes = {"frames": found.frames, "height": found.height, "width": found.width}
    differences = []
    for (name, actual), claimed in zip(file_sizes.items(), stated, strict=False):
        if claimed and claimed != actual:
            differences.append(f"{name} {claimed:g} but the file has {actual}")
    return f"mismatch: the manifest says {', '.join(differences)}" if differences else ""


def report_problem(out: Path, path: str, reason: str) -> None:
    """Print a file's problem once, whichever rank or worker meets it first, and save it for the report."""
    marker = out / "problems" / hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    marker.parent.mkdir(exist_ok=True)
    try:
        with marker.open("x") as file:
            file.write(json.dumps({"path": path, "reason": reason}) + "\n")
    except FileExistsError:
        return
    print(printable(f"\n{shorten(path, 300)}: {reason}"), flush=True)


@dataclass
class ClipDataset:
    source: Source
    out: Path  # the run directory
    offsets: np.ndarray  # the byte offset of each row's line in data.jsonl
    sizes: np.ndarray
    fingerprint: str
    fps: float
    memory: int  # bytes left for `kept`; 0 unless the dataset is small
    # Whole clips, decoded at training size, by (row, H, W).
    kept: dict[tuple[int, int, int], np.ndarray] = field(default_factory=dict)
    records_name: str = "data.jsonl"  # the scan's file in `out`

    def __post_init__(self) -> None:
        self.buckets = self.source.buckets

    def record(self, row: int) -> dict[str, Any]:
        with (self.out / self.records_name).open("rb") as file:
            file.seek(self.offsets[row])
            return json.loads(file.readline())

    def text_of(self, record: dict[str, Any], numbers: Sequence[int] = ()) -> str:
        """The text of the spans that overlap the file's frames `numbers`, else the prompt, else the caption."""
        columns = record.get("columns", {}) | {"path": record["path"], "caption": record["caption"]}
        if self.source.spans and numbers:
            spans = self.source.spans(columns) or []
            texts = [str(text) for first, end, text in spans if first <= numbers[-1] and numbers[0] < end]
            if texts:
                return " ".join(texts)
        return str(self.source.prompt(columns)) if self.source.prompt else record["caption"]

    def caption(self, row: int) -> str:
        return self.text_of(self.record(row))

    def columns(self, row: int) -> dict[str, Any]:
        """The manifest's cells, by their lower-case column names. Those of a CSV file are text."""
        return self.record(row).get("columns", {})

    def text(self, row: int, shape: Shape, start: float) -> str:
        """The text of a window, without decoding its pixels."""
        record = self.record(row)
        if not self.source.spans:
            return self.text_of(record)
        path = Path(record["path"])
        info = probe_from_record(record) if "probe" in record else cached_probe(find_path(path))
        indices = self.source.stride.window(info, shape[0], start)
        return self.text_of(record, [info.first_frame + index for index in indices])

    def identity(self, row: int) -> str:
        """A cache key: all that the pixels of a window depend on, besides its shape and start."""
        record = self.record(row)
        path = record["path"]
        stamp = record["probe"]["stamp"] if "probe" in record else file_stamp(find_path(Path(path)))
        key = f"{path!a} {stamp} {self.source.stride} {self.source.resize} {self.source.first_frames}"
        return key + segment_key(record.get("probe", {}))

    def window(self, row: int, shape: Shape, start: float) -> dict[str, Any]:
        """The sample at `start` in [0, 1). A bad file is reported, and UnreadableError is raised."""
        [sample] = self.windows(row, shape, [start], keep=True)
        return sample

    def windows(
        self, row: int, shape: Shape, starts: list[float], keep: bool = False
    ) -> list[dict[str, Any]]:
        """Several samples from one pass over the file. With `keep`, a small dataset's clip stays in memory."""
        record = self.record(row)
        stride = self.source.stride
        frames, height, width = shape
        try:
            path = find_path(Path(record["path"]))
            info = probe_from_record(record) if "probe" in record else cached_probe(path)
            if mismatch := describe_mismatch((record["frames"], record["height"], record["width"]), info):
                if frames > 1 and frames > stride.usable(info.frames, info.fps):
                    raise UnreadableError(path, mismatch)
                report_problem(self.out, record["path"], mismatch)
            spans = [
                stride.window(info, frames, 0 if self.source.first_frames else start) for start in starts
            ]
            indices = [index for span in spans for index in span]
            key = (row, height, width)
            if keep and key not in self.kept and 3 * info.frames * height * width <= self.memory:
                clip = read_window(path, info, range(info.frames), (height, width), self.source.resize)
                self.kept[key] = clip
                self.memory -= clip.nbytes
            if key in self.kept:
                pixels = self.kept[key][indices]
            else:
                pixels = read_window(path, info, indices, (height, width), self.source.resize)
        except UnreadableError as error:
            report_problem(self.out, record["path"], f"{error.reason}; going on without it")
            raise
        fps = STILL_FPS if frames == 1 else stride.rate(info.fps)
        videos = torch.from_numpy(pixels).permute(3, 0, 1, 2).split(frames, dim=1)  # each (3, T, H, W)
        texts = [self.text_of(record, [info.first_frame + index for index in span]) for span in spans]
        return [
            {"video": video, "text": text, "fps": fps} for video, text in zip(videos, texts, strict=True)
        ]

    def sample(self, row: int, shape: Shape, rng: np.random.Generator) -> dict[str, Any]:
        return self.window(row, shape, start=rng.random())


class AugmentedDataset:
    """Varied pixels from few clips: a random crop at a random zoom, flips, and shuffled colour channels.

    It suits VAE training only, because the captions are no longer true.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.sizes = dataset.sizes
        self.buckets = dataset.buckets
        self.fingerprint = dataset.fingerprint
        self.fps = dataset.fps
        self.caption = dataset.caption

    def sample(self, row: int, shape: Shape, rng: np.random.Generator) -> dict[str, Any]:
        frames, height, width = shape
        zoom = rng.choice(ZOOMS)
        sample = self.dataset.sample(row, (frames, int(height * zoom), int(width * zoom)), rng)
        video = sample["video"]  # (3, T, H, W)
        top = rng.integers(video.shape[2] - height + 1)
        left = rng.integers(video.shape[3] - width + 1)
        video = video[rng.permutation(3).tolist(), :, top : top + height, left : left + width]
        return sample | {"video": video.flip([axis for axis in (2, 3) if rng.random() < 0.5])}


class FirstWindows(torch.utils.data.Dataset[dict[str, Any] | None]):
    """Each clip's first window once, for evaluation. A bad file is reported and skipped, not replaced."""

    def __init__(self, dataset: ClipDataset | ShapesDataset) -> None:
        self.dataset = dataset

    def __getitem__(self, batch: tuple[Shape, list[int]]) -> dict[str, Any] | None:
        shape, rows = batch
        samples = []
        for row in rows:
            if isinstance(self.dataset, ClipDataset):
                path = self.dataset.record(row)["path"]
            else:
                path = self.dataset.identity(row)
            # A clip's noise is keyed by its file name, so moving or growing the dataset leaves it alone.
            key = zlib.crc32(Path(path).name.encode(errors="replace"))
            with contextlib.suppress(UnreadableError):
                video = self.dataset.window(row, shape, start=0)["video"]
                samples.append({"video": video, "row": row, "path": path, "key": key})
        return default_collate(samples) if samples else None

    def batches(self, batch_size: int, workers: int, rank: int, ranks: int) -> Iterator[dict[str, Any]]:
        """This rank's shard at world size `ranks`. A shape's last batch is short, not padded or dropped."""
        specs = []
        for _, shape, rows in reachable_shapes(self.dataset.sizes, self.dataset.buckets):
            local_rows = rows[rank::ranks].tolist()
            for start in range(0, len(local_rows), batch_size):
                specs.append((shape, local_rows[start : start + batch_size]))
        return filter(None, DataLoader(self, sampler=specs, batch_size=None, num_workers=workers))


keep_old_names(__name__)  # release 0.1's names still import from here
