"""The dataset of a user's videos and images, with variants for augmentation and for the cache's windows."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from data.buckets import Bucket, reachable_shapes
from data.dataset import Dataset, Index, Record, Sample, spread
from data.formats.actions import ActionFile
from data.formats.media import Resize, probe, read_window
from data.formats.paths import find_path
from data.formats.probe import Probe, Stride, UnreadableError
from data.formats.rows import SEGMENT_COLUMNS, Layout
from data.formats.tars import File, Member
from models.runtime.config import Shape, Size
from models.stdit import STILL_FPS

ZOOMS = (1, 1.5, 2)


@dataclass(frozen=True)
class Source:
    """Where a dataset's files come from, and how they become samples."""

    path: Path | None  # a folder, a manifest or shards; None is the built-in dataset
    buckets: list[Bucket]
    layout: Layout = Layout()
    stride: Stride = Stride()
    resize: Resize = Resize()
    first_frames: bool = False  # start every window at frame 0, not at a random frame
    max_files: int | None = None
    cached: bool = False  # the scan then opens every file, because cache keys depend on its probe
    actions: bool = False  # every clip needs them, and its samples have them
    hold_out_small: bool = False  # hold out whole takes if there are too few files
    by_window: bool = False  # a file has a row for each window that it takes to cover it
    # Functions of a manifest row: a text to replace its caption, and (first frame, end frame, text) spans.
    prompt: Callable[[dict[str, Any]], str] | None = None
    spans: Callable[[dict[str, Any]], list[tuple[int, int, str]]] | None = None

    # Cache entries are named by these texts, and checkpoints hold a hash of the first: never change them.
    def stride_key(self) -> str:
        return f"Stride(interval={self.stride.interval}, fps={self.stride.fps})"

    def pixels_key(self) -> str:
        resize = f"Resize(antialias={self.resize.antialias}, stretch={self.resize.stretch})"
        return f"{self.stride_key()} {resize} {self.first_frames}"


def file_stamp(path: File) -> list[int]:
    """[size, modification time], which changes when the file does, or anything directly in a folder."""
    try:
        stat = path.stat()
        size, time = stat.st_size, stat.st_mtime_ns
        for entry in os.scandir(str(path)) if path.is_dir() else ():
            if entry.is_file() or entry.is_dir():  # and not a broken link
                size += entry.stat().st_size
                time += entry.stat().st_mtime_ns
    except (OSError, ValueError):
        return []
    return [size, time]


def record_file(record: Record) -> File:
    return Member(*record["member"]) if "member" in record else find_path(Path(record["path"]))


@functools.lru_cache(maxsize=256)
def cached_probe(path: File) -> Probe:
    return probe(path)


def listed_probe(record: Record) -> Probe:
    """What the scan found, or took from the manifest. The file is not opened."""
    details = {
        key: value for key, value in record.get("probe", {}).items() if key not in ("stamp", "version")
    }
    return Probe(record["frames"], record["height"], record["width"], record["fps"], **details)


def record_probe(record: Record) -> Probe:
    """If the scan trusted the manifest's sizes and did not open the file, that happens now."""
    return listed_probe(record) if "probe" in record else cached_probe(record_file(record))


def segment_key(fields: dict[str, Any]) -> str:
    """The cut and crop of a record or its probe, as the end of a key. It is empty for a whole file."""
    return "".join(f" {name} {list(fields[name])}" for name in SEGMENT_COLUMNS if name in fields)


def describe_mismatch(stated: tuple[Any, ...], found: Probe) -> str:
    """How the manifest's (frames, height, width, ...) differ from the file's, or "" if they agree."""
    file_sizes = {"frames": found.frames, "height": found.height, "width": found.width}
    differences = []
    for (name, actual), claimed in zip(file_sizes.items(), stated, strict=False):
        if claimed and claimed != actual:
            differences.append(f"{name} {claimed:g} but the file has {actual}")
    return f"mismatch: the manifest says {', '.join(differences)}" if differences else ""


@dataclass(eq=False)
class ClipDataset(Dataset):
    source: Source
    index: Index
    offsets: np.ndarray  # the byte offset of each row's record in the index
    memory: int  # bytes left for `kept`; 0 unless the dataset is small
    # Whole clips, decoded at training size, by row and size.
    kept: dict[tuple[int, Size], np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.first_frames = self.source.first_frames

    def record(self, i: int) -> Record:
        return self.index.record(self.offsets[i])

    def text_of(self, record: Record, frames: Sequence[int] = ()) -> str:
        """The text of the spans that overlap these frames of the file, else the prompt, else the caption."""
        columns = record.get("columns", {}) | {"path": record["path"], "caption": record["caption"]}
        if self.source.spans and frames:
            spans = self.source.spans(columns) or []
            texts = [str(text) for first, end, text in spans if first <= frames[-1] and frames[0] < end]
            if texts:
                return " ".join(texts)
        return str(self.source.prompt(columns)) if self.source.prompt else record["caption"]

    def row(self, i: int) -> dict[str, Any]:
        record = self.record(i)
        return {
            "path": record["path"],
            "caption": self.text_of(record),
            "columns": record.get("columns", {}),
        }

    def text(self, i: int, length: int, start: float) -> str:
        return self.locate(i, length, [start])[0]["text"] if self.source.spans else self.caption(i)

    def key(self, i: int) -> str:
        record = self.record(i)
        path = record["path"]
        stamp = record["probe"]["stamp"] if "probe" in record else file_stamp(record_file(record))
        key = f"{path!a} {stamp} {self.source.pixels_key()}{segment_key(record.get('probe', {}))}"
        return " ".join([key, *listed_probe(record).corrections])

    def window_frames(self, info: Probe, length: int, start: float) -> list[int]:
        window = self.source.stride.window(info, length, 0 if self.first_frames else start)
        return [info.first_frame + index for index in window]

    def listed_frames(self, i: int, length: int, start: float) -> list[int]:
        return self.window_frames(listed_probe(self.record(i)), length, start)

    def actions(self, i: int, frames: np.ndarray) -> Sample:
        if not self.source.actions:
            return {}
        file = ActionFile(*self.record(i)["actions"])
        with self.index.reading(file.path):
            return {"actions": torch.from_numpy(file.leading_to(frames))}

    def action_layout(self) -> tuple[int, float]:
        record, stride = self.record(0), self.source.stride
        is_lerobot = ActionFile(*record["actions"]).episode is not None
        return 0 if is_lerobot else 1, record["fps"] / stride.fps if stride.fps else stride.interval

    def locate(self, i: int, length: int, starts: list[float]) -> list[Sample]:
        record = self.record(i)
        stride = self.source.stride
        with self.index.reading(record["path"]):
            info = record_probe(record)
            if mismatch := describe_mismatch((record["frames"], record["height"], record["width"]), info):
                if length > 1 and length > stride.usable(info.frames, info.fps):
                    raise UnreadableError(record["path"], mismatch)
                self.index.report(record["path"], mismatch)
        fps = STILL_FPS if length == 1 else stride.rate(info.fps)
        columns = record.get("columns", {})
        samples = []
        for start in starts:
            frames = self.window_frames(info, length, start)
            text = self.text_of(record, frames)
            sample = {"frames": np.array(frames), "text": text, "fps": fps, "columns": columns}
            samples.append(sample | self.actions(i, sample["frames"]))
        return samples

    def read(self, i: int, frames: list[int], size: Size) -> np.ndarray:
        record = self.record(i)
        with self.index.reading(record["path"]):
            info = record_probe(record)
            indices = [number - info.first_frame for number in frames]
            if (i, size) in self.kept:
                return self.kept[i, size][indices]
            return read_window(record_file(record), info, indices, size, self.source.resize)

    def probe(self, i: int) -> Probe:
        record = self.record(i)
        with self.index.reading(record["path"]):
            return record_probe(record)

    def all_starts(self, i: int, length: int, max_frames: int) -> list[float]:
        frames = self.probe(i).frames
        return spread(frames if frames <= max_frames else max(2, max_frames // length)).tolist()

    def keep(self, i: int, size: Size) -> None:
        """Decode a whole clip into memory, if there is room."""
        info = self.probe(i)
        if 3 * info.frames * size[0] * size[1] <= self.memory:
            frames = range(info.first_frame, info.first_frame + info.frames)
            self.kept[i, size] = self.read(i, list(frames), size)
            self.memory -= self.kept[i, size].nbytes

    def sample(self, i: int, shape: Shape, rng: np.random.Generator) -> Sample:
        if self.memory and (i, shape[1:]) not in self.kept:
            self.keep(i, shape[1:])
        return super().sample(i, shape, rng)


class AugmentedDataset(Dataset):
    """Varied pixels from few clips: a random crop at a random zoom, flips, and shuffled colour channels.

    It suits VAE training only, because the captions are no longer true.
    """

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset.sizes, dataset.buckets, dataset.fingerprint, dataset.fps)
        self.dataset = dataset

    def row(self, i: int) -> dict[str, Any]:
        return self.dataset.row(i)

    def sample(self, i: int, shape: Shape, rng: np.random.Generator) -> Sample:
        frames, height, width = shape
        zoom = rng.choice(ZOOMS)
        sample = self.dataset.sample(i, (frames, int(height * zoom), int(width * zoom)), rng)
        video = sample["video"]  # (3, T, H, W)
        top = rng.integers(video.shape[2] - height + 1)
        left = rng.integers(video.shape[3] - width + 1)
        video = video[rng.permutation(3).tolist(), :, top : top + height, left : left + width]
        return sample | {"video": video.flip([axis for axis in (2, 3) if rng.random() < 0.5])}


class WindowDataset(ClipDataset):
    """Clips with a row for each window that it takes to cover them, so that all footage is drawn equally often."""

    def __init__(self, clips: ClipDataset) -> None:
        longest = np.ones(len(clips.sizes), int)  # of the windows that each clip can have
        for _, shape, rows in reachable_shapes(clips.sizes, clips.buckets):
            longest[rows] = np.maximum(longest[rows], shape[0])
        counts = np.ceil(clips.sizes[:, 0] / longest).clip(1).astype(int)
        files = np.repeat(np.arange(len(counts)), counts)
        numbers = np.arange(len(files)) - (counts.cumsum() - counts)[files]
        order = numbers.argsort(kind="stable")  # previews take the first rows, so those differ in file
        files = files[order]
        self.parts = np.stack([numbers[order], counts[files]], axis=1)
        fingerprint = f"{clips.fingerprint} by window" if counts.max() > 1 else clips.fingerprint
        super().__init__(
            clips.sizes[files], clips.buckets, fingerprint, clips.fps, clips.source, clips.index,
            offsets=clips.offsets[files], memory=0,
        )  # fmt: skip

    def part(self, i: int) -> tuple[int, int]:
        return self.parts[i, 0], self.parts[i, 1]
