"""What eval_dit.py compares: samples, and every window of a true file, which is decoded once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data.dataset import Dataset, spread
from data.formats.probe import UnreadableError
from data.loader import FirstWindows
from models.distances import DinoFeatures, PixelFeatures, compare_clips, nearest_window
from models.runtime.config import Shape
from models.runtime.console import InputError, pluralize, print0
from models.runtime.files import write_file
from models.runtime.rng import make_generator

# A file with more frames or bytes than these, at the evaluation's size, gives fewer windows, evenly spaced.
MAX_FRAMES = 2048
MAX_BYTES = 256 << 20
Scores = dict[str, Any]  # the scores of one sample or one true file


@dataclass
class StoredClip:
    """Its frames wait in a file that any rank can read, so memory does not grow with the samples."""

    path: Path
    caption: str | None  # without one, the sample is compared with every true file
    raw_file: Path
    shape: tuple[int, ...]  # (T, H, W, 3)

    @classmethod
    def store(
        cls, raw_file: Path, frames: np.ndarray, path: Path, caption: str | None = None
    ) -> "StoredClip":
        raw_file.parent.mkdir(exist_ok=True)
        write_file(raw_file, frames.tobytes())
        return cls(path, caption, raw_file, frames.shape)

    def frames(self) -> np.ndarray:
        return np.fromfile(self.raw_file, np.uint8).reshape(self.shape)


@dataclass
class Footage:
    """One true file's windows."""

    row: int
    path: str
    caption: str
    fps: float
    frames: np.ndarray  # uint8 (N, H, W, 3)
    windows: np.ndarray  # (M, T) indices into `frames`
    first_frames: list[int]  # the number in the file of each window's first frame
    starts: list[float]  # each window's `start` in [0, 1), with which the dataset reads it again

    def window(self, index: int) -> np.ndarray:
        return self.frames[self.windows[index]]

    def indices_at(self, places: np.ndarray) -> list[int]:
        """The windows at these fractions of the way through the file."""
        return (places * len(self.windows)).astype(int).tolist()

    def spread_indices(self, count: int) -> list[int]:
        """This many windows, evenly spaced, or all if there are fewer."""
        return self.indices_at(spread(min(count, len(self.windows))))

    def match(self, clip: np.ndarray) -> Scores:
        """Where a clip's nearest window is, and the clip's scores against it."""
        index = nearest_window(clip, self.frames, self.windows)
        place = {"nearest": self.path, "first_frame": self.first_frames[index], "start": self.starts[index]}
        return place | compare_clips(clip, self.window(index))

    def control_psnr(self) -> float:
        """What the file's mean frame scores, repeated: a model must do better to have learned any motion."""
        mean_frame = self.frames.mean(0, keepdims=True).round().astype(np.uint8)
        return self.match(mean_frame.repeat(self.windows.shape[1], 0))["psnr"]


def read_footage(dataset: Dataset, row: int, shape: Shape) -> Footage | None:
    """The window at every start frame of a row. A bad file is reported, and gives None."""
    length, height, width = shape
    max_frames = min(MAX_FRAMES, MAX_BYTES // (3 * height * width))
    try:
        starts = dataset.all_starts(row, length, max_frames)
        located = dataset.locate(row, length, starts)
        repeated = [window["frames"] for window in located]
        numbers, distinct = np.unique(repeated, axis=0, return_index=True)  # (M, T) frame numbers
        wanted = np.unique(numbers)
        frames = dataset.read(row, wanted.tolist(), (height, width))
    except UnreadableError:
        return None
    return Footage(
        row=row,
        path=dataset.row(row)["path"],
        caption=dataset.caption(row),
        fps=located[0]["fps"],
        frames=np.ascontiguousarray(frames),
        windows=np.searchsorted(wanted, numbers),
        first_frames=numbers[:, 0].tolist(),
        starts=[starts[index] for index in distinct],
    )


def read_sample(dataset: Dataset, row: int, shape: Shape, raw_file: Path) -> StoredClip | None:
    """The first frames of a row. A bad file is reported, and gives None."""
    if batch := FirstWindows(dataset)[shape, [row]]:
        return StoredClip.store(
            raw_file, batch["video"][0].permute(1, 2, 3, 0).numpy(), Path(batch["path"][0])
        )
    return None


def score_file(
    footage: Footage,
    samples: list[StoredClip],
    extract: PixelFeatures | DinoFeatures,
    indices: list[int],
    second_draw: list[int],
) -> Scores:
    """The features of a true file's chosen windows, its control, and its best match for each sample."""
    # A window that is in both draws has one object for its features, so it is never compared with itself.
    features = {index: extract(footage.window(index)) for index in {*indices, *second_draw}}
    matches = {}
    for position, sample in enumerate(samples):
        if sample.caption in (None, footage.caption):
            matches[position] = footage.match(sample.frames())
    return {
        "row": footage.row,
        "path": footage.path,
        "caption": footage.caption,
        "features": [features[index] for index in indices],
        "second_draw": [features[index] for index in second_draw],
        "control_psnr": footage.control_psnr(),
        "matches": matches,
    }


def best_matches(samples: list[StoredClip], files: list[Scores]) -> list[Scores]:
    """Each sample's best match in any file. `files` come from `score_file`."""
    best = []
    for index, sample in enumerate(samples):
        if candidates := [file for file in files if index in file["matches"]]:
            file = max(candidates, key=lambda file: file["matches"][index]["psnr"])
            match = {
                "index": index,
                "sample": str(sample.path),
                "caption": sample.caption,
                "row": file["row"],
            }
            match |= file["matches"][index]
            best.append(match | {"psnr_above_control": match["psnr"] - file["control_psnr"]})
    return best


def choose_rows(dataset: Dataset, frames: int, flag: str, max_files: int | None = None) -> list[int]:
    """The rows that are not stills, unless `frames` is 1. Of more than `max_files`, a fixed random choice."""
    rows = np.flatnonzero(dataset.sizes[:, 0].clip(min=1) >= frames)
    if not len(rows):
        raise InputError(f"{flag} has stills, but no clip of {frames} frames: --frames 1 scores stills")
    if stills := len(dataset.sizes) - len(rows):
        print0(f"{flag}: leaving out {pluralize(stills, 'still')}, which only --frames 1 scores")
    if max_files and len(rows) > max_files:
        print0(f"{flag}: using {max_files:,} of {len(rows):,} files; --max-files sets how many")
        rows = np.sort(make_generator(0, "files").choice(rows, max_files, replace=False))
    return rows.tolist()
