"""The base class of every dataset, and the index in which a scan lists a dataset's files.

A row is one file or a segment of one, and a window is the frames of it that make one sample. A window is
chosen by its `start` in [0, 1), which picks among all the windows that fit. A sample is a dict:

    "video"    uint8 (3, T, H, W)
    "frames"   int64 (T,), the numbers of these frames in the file
    "text"     the caption
    "fps"      the frame rate of these frames
    "columns"  the cells of the row in the manifest, by their lower-case column names
    "actions"  with --use-actions, float32 (N, A): a row for each frame of the file after the first of these
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from data.buckets import Bucket
from data.formats.parsers import shorten
from data.formats.probe import UnreadableError
from models.runtime.config import Shape, Size
from models.runtime.console import InputError, list_some, printable

Sample = dict[str, Any]
Batch = dict[str, Any]  # see loader.py
Record = dict[str, Any]  # a line of an index's file


@dataclass(eq=False)
class Dataset:
    """A dataset of clips defines `row`, `locate` and `read`. Any other defines `row` and `sample`."""

    sizes: np.ndarray  # (N, 3): the usable frames, the height and the width of each row
    buckets: list[Bucket]
    fingerprint: str  # changes when the rows or the buckets do
    fps: float  # the typical frame rate

    built_in = False  # the moving shapes, whose samples can be scored against their captions
    listed = True  # `row` is cheap, because it does not load an item
    streamed = False  # samples come in the dataset's own order, whichever row is asked for
    is_trained_on = False  # for a validation set, though it is not the training set itself
    first_frames = False  # every window begins at frame 0, whatever its start
    noun = "stills"  # what the plan calls samples of one frame

    @property
    def pixels(self) -> "Dataset":
        """The dataset whose samples have pixels: this one, or the one behind a cache."""
        return self

    def row(self, i: int) -> dict[str, Any]:
        """The "path", "caption" and "columns" of a row."""
        raise NotImplementedError

    def part(self, i: int) -> tuple[int, int]:
        """Which of its file's rows this is, and how many there are. They share out its cached windows."""
        return 0, 1

    def caption(self, i: int) -> str:
        return self.row(i)["caption"]

    def text(self, i: int, length: int, start: float) -> str:
        """The "text" of a window of `length` frames."""
        return self.caption(i)

    def key(self, i: int) -> str | None:
        """All that a window's pixels depend on, besides its shape and start. None refuses --cache."""
        return None

    def listed_frames(self, i: int, length: int, start: float) -> list[int]:
        """The "frames" of a window as far as the index knows them, so its file is not opened."""
        return list(range(length))

    def actions(self, i: int, frames: np.ndarray) -> Sample:
        """The "actions" of the window of these frames, if the dataset has any."""
        return {}

    def action_layout(self) -> tuple[int, float]:
        """ActionConfig's `first_row` and `frame_step`."""
        return 1, 1

    def locate(self, i: int, length: int, starts: list[float]) -> list[Sample]:
        """The samples of these windows without their "video", so nothing is decoded."""
        raise NotImplementedError

    def read(self, i: int, frames: list[int], size: Size) -> np.ndarray:
        """The frames that have these numbers in a row's file, as uint8 (N, H, W, 3)."""
        raise NotImplementedError

    def all_starts(self, i: int, length: int, max_frames: int) -> list[float]:
        """Starts that give every window of a row, or evenly spaced ones if it has over `max_frames`."""
        return [0.0]

    def windows(self, i: int, shape: Shape, starts: list[float]) -> list[Sample]:
        """Several samples from one pass over the file. A bad file is reported, and raises UnreadableError."""
        length, height, width = shape
        samples = self.locate(i, length, starts)
        frames = [number for sample in samples for number in sample["frames"].tolist()]
        pixels = self.read(i, frames, (height, width))
        for index, sample in enumerate(samples):
            window = pixels[index * length : (index + 1) * length]
            sample["video"] = torch.from_numpy(window.transpose(3, 0, 1, 2))
        return samples

    def window(self, i: int, shape: Shape, start: float) -> Sample:
        [sample] = self.windows(i, shape, [start])
        return sample

    def sample(self, i: int, shape: Shape, rng: np.random.Generator) -> Sample:
        """What training sees of a row: one random window. All randomness comes from `rng`."""
        return self.window(i, shape, rng.random())

    def collate(self, samples: list[Sample]) -> Batch:
        """Stack the samples. Text features and actions differ in length and columns in type, so they stay lists."""
        shapes = {tuple(sample["video"].shape) for sample in samples if "video" in sample}
        if len(shapes) > 1:
            raise InputError(
                f"one batch has videos of the shapes {list_some(sorted(shapes))}: "
                "give the dataset a batch size of 1"
            )
        batch = {}
        for key in samples[0]:
            values = [sample[key] for sample in samples]
            is_list = key in ("features", "columns", "actions")
            batch[key] = values if is_list else default_collate(values)
        return batch


def spread(count: int) -> np.ndarray:
    """Evenly spaced fractions: the middles of `count` equal parts of [0, 1)."""
    return (np.arange(count) + 0.5) / count


@dataclass(frozen=True)
class Index:
    """Where a scan's findings are kept. They stay on disk, so loader workers do not copy the manifest."""

    file: Path  # a record for each row, saying whether it is used or skipped, and why
    problems: Path  # a folder, with a marker for each file that fails after the scan
    earlier: Path | None = None  # a previous scan's `file`, whose probes are reused for unchanged files

    def record(self, offset: int) -> Record:
        with self.file.open("rb") as file:
            file.seek(offset)
            return json.loads(file.readline())

    def report(self, path: str, reason: str) -> None:
        """Print a file's problem once, whichever rank or worker meets it first, and save it for the report."""
        marker = self.problems / hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
        self.problems.mkdir(parents=True, exist_ok=True)
        try:
            with marker.open("x") as file:
                file.write(json.dumps({"path": path, "reason": reason}) + "\n")
        except FileExistsError:
            return
        print(printable(f"\n{shorten(path, 300)}: {reason}"), flush=True)

    @contextlib.contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """Report an UnreadableError, and raise it again for the caller to skip the file."""
        try:
            yield
        except UnreadableError as error:
            self.report(path, f"{error.reason}; going on without it")
            raise
