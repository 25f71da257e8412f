"""The dataset of the user's files. Its rows stay on the disk, in the run's data.jsonl, so workers copy nothing."""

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
from data.formats.manifest import Layout, find_path
from data.formats.media import Resize, probe, read_window
from data.formats.probe import Probe, Stride, UnreadableError
from data.loader import Dataset
from data.shapes import ShapesDataset
from models.compat import keep_old_names
from models.runtime.console import printable
from models.stdit import STILL_FPS


@dataclass(frozen=True)
class Source:
    """Where files come from, and how they become samples."""

    path: Path | None  # None is the built-in set
    buckets: list[Bucket]
    layout: Layout = Layout()
    stride: Stride = Stride()
    resize: Resize = Resize()
    first_frames: bool = False  # and not a random window
    max_files: int | None = None
    prompt: Callable[[dict[str, Any]], str] | None = None  # from a record, in place of its caption
    spans: Callable[[dict[str, Any]], list[tuple[int, int, str]]] | None = (
        None  # first frame, end frame, text
    )


def file_stamp(path: Path) -> list[int]:
    """Changes when the file does, or any frame of a folder."""
    try:
        stats = [entry.stat() for entry in os.scandir(path)] if path.is_dir() else []
        stats.append(path.stat())
    except (OSError, ValueError):
        return []
    return [sum(stat.st_size for stat in stats), sum(stat.st_mtime_ns for stat in stats)]


def probe_from_record(record: dict[str, Any]) -> Probe:
    details = {key: value for key, value in record["probe"].items() if key != "stamp"}
    return Probe(record["frames"], record["height"], record["width"], record["fps"], **details)


def describe_mismatch(stated: tuple[Any, ...], found: Probe) -> str:
    pairs = zip(
        ("frames", "height", "width"), stated, (found.frames, found.height, found.width), strict=False
    )
    wrong = [
        f"{name} {said:g} but the file has {true}" for name, said, true in pairs if said and said != true
    ]
    return "mismatch: the manifest says " + ", ".join(wrong) if wrong else ""


def report_problem(out: Path, path: str, reason: str) -> None:
    """Name a file once, whichever rank or worker meets it first. The report lists these too."""
    note = out / "problems" / hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    note.parent.mkdir(exist_ok=True)
    try:
        with note.open("x") as file:
            file.write(json.dumps({"path": path, "reason": reason}) + "\n")
    except FileExistsError:
        return
    print(printable(f"\n{path}: {reason}"), flush=True)


@functools.lru_cache(maxsize=256)
def cached_probe(path: Path) -> Probe:
    return probe(path)


@dataclass
class ClipDataset:
    source: Source
    out: Path
    offsets: np.ndarray  # of each row's line in data.jsonl
    sizes: np.ndarray
    fingerprint: str
    fps: float
    memory: int  # bytes left in which to keep whole clips at training size; 0 unless the set is small
    kept: dict[tuple[int, int, int], np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.buckets = self.source.buckets

    def record(self, row: int) -> dict[str, Any]:
        with (self.out / "data.jsonl").open("rb") as file:
            file.seek(self.offsets[row])
            return json.loads(file.readline())

    def text_of(self, record: dict[str, Any], numbers: Sequence[int] = ()) -> str:
        """That of the spans that these frames overlap, or else the prompt function's, or else the caption."""
        columns = record.get("columns", {}) | {"path": record["path"], "caption": record["caption"]}
        spans = self.source.spans(columns) or [] if self.source.spans and numbers else []
        if texts := [str(text) for first, end, text in spans if first <= numbers[-1] and numbers[0] < end]:
            return " ".join(texts)
        return str(self.source.prompt(columns)) if self.source.prompt else record["caption"]

    def caption(self, row: int) -> str:
        return self.text_of(self.record(row))

    def text(self, row: int, shape: Shape, start: float) -> str:
        """That of a window, without reading its pixels."""
        record = self.record(row)
        if not self.source.spans:
            return self.text_of(record)
        known = (
            probe_from_record(record)
            if "probe" in record
            else cached_probe(find_path(Path(record["path"])))
        )
        return self.text_of(record, self.source.stride.window(known, shape[0], start))

    def identity(self, row: int) -> str:
        """All that the pixels of a window depend on, besides its shape and start."""
        record = self.record(row)
        state = (
            record["probe"]["stamp"] if "probe" in record else file_stamp(find_path(Path(record["path"])))
        )
        return f"{record['path']!a} {state} {self.source.stride} {self.source.resize} {self.source.first_frames}"

    def window(self, row: int, shape: Shape, start: float) -> dict[str, Any]:
        """The sample that begins at `start` in [0, 1). A file that fails is reported, and UnreadableError raised."""
        record, stride, (frames, height, width) = self.record(row), self.source.stride, shape
        try:
            path = find_path(Path(record["path"]))
            known = probe_from_record(record) if "probe" in record else cached_probe(path)
            if wrong := describe_mismatch((record["frames"], record["height"], record["width"]), known):
                if 1 < frames > stride.usable(known.frames, known.fps):
                    raise UnreadableError(path, wrong)
                report_problem(self.out, record["path"], wrong)
            numbers = stride.window(known, frames, 0 if self.source.first_frames else start)
            if (row, height, width) not in self.kept and 3 * known.frames * height * width <= self.memory:
                whole = read_window(path, known, range(known.frames), (height, width), self.source.resize)
                self.kept[row, height, width], self.memory = whole, self.memory - whole.nbytes
            if (row, height, width) in self.kept:
                pixels = self.kept[row, height, width][numbers]
            else:
                pixels = read_window(path, known, numbers, (height, width), self.source.resize)
        except UnreadableError as error:
            report_problem(self.out, record["path"], f"{error.reason}; going on without it")
            raise
        fps = STILL_FPS if frames == 1 else stride.rate(known.fps)
        video = torch.from_numpy(pixels).permute(3, 0, 1, 2)
        return {"video": video, "text": self.text_of(record, numbers), "fps": fps}

    def sample(self, row: int, shape: Shape, rng: np.random.Generator) -> dict[str, Any]:
        return self.window(row, shape, rng.random())


# More varied pixels from few clips. It suits autoencoders: captions would no longer be true.


ZOOMS = (1, 1.5, 2)


class AugmentedDataset:
    """A random crop at a random zoom, with flips and a shuffle of the colour channels."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self.sizes, self.buckets = dataset, dataset.sizes, dataset.buckets
        self.fingerprint, self.fps, self.caption = dataset.fingerprint, dataset.fps, dataset.caption

    def sample(self, row: int, shape: Shape, rng: np.random.Generator) -> dict[str, Any]:
        (frames, height, width), zoom = shape, rng.choice(ZOOMS)
        sample = self.dataset.sample(row, (frames, int(height * zoom), int(width * zoom)), rng)
        video = sample["video"]
        top, left = rng.integers(video.shape[2] - height + 1), rng.integers(video.shape[3] - width + 1)
        video = video[rng.permutation(3).tolist(), :, top : top + height, left : left + width]
        return sample | {"video": video.flip([axis for axis in (2, 3) if rng.random() < 0.5])}


# One fixed window of every clip, each exactly once, for evaluation.


class FirstWindows(torch.utils.data.Dataset[dict[str, Any] | None]):
    """Batches of the clips' first frames. A file that fails is named and left out, never replaced."""

    def __init__(self, dataset: ClipDataset | ShapesDataset) -> None:
        self.dataset = dataset

    def __getitem__(self, batch: tuple[Shape, list[int]]) -> dict[str, Any] | None:
        (shape, rows), samples = batch, []
        for row in rows:
            path = (
                self.dataset.record(row)["path"]
                if isinstance(self.dataset, ClipDataset)
                else self.dataset.identity(row)
            )
            # The key of its noise is the file's own name, so it holds when the set moves or grows.
            key = zlib.crc32(Path(path).name.encode(errors="replace"))
            with contextlib.suppress(UnreadableError):
                video = self.dataset.window(row, shape, 0)["video"]
                samples.append({"video": video, "row": row, "path": path, "key": key})
        return default_collate(samples) if samples else None

    def batches(self, batch_size: int, workers: int, rank: int, ranks: int) -> Iterator[dict[str, Any]]:
        """This rank's share. The last batch of a shape is short, not padded or dropped."""
        shares = [
            (shape, rows[rank::ranks].tolist())
            for _, shape, rows in reachable_shapes(self.dataset.sizes, self.dataset.buckets)
        ]
        plan = [
            (shape, rows[i : i + batch_size])
            for shape, rows in shares
            for i in range(0, len(rows), batch_size)
        ]
        return filter(None, DataLoader(self, sampler=plan, batch_size=None, num_workers=workers))


keep_old_names(__name__)  # release 0.1's names still import from here
