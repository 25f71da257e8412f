"""What is known about a media file once it has been looked at, and which of its frames make a window."""

import math
from dataclasses import dataclass, field

import numpy as np

from models.runtime.console import InputError

MAX_PIXELS = 1 << 27  # in one frame: four times 8K
DEFAULT_FPS = 24.0  # for stills, frame folders and files that state none
MATTE = (0, 0, 0)  # what shows through transparency


class UnreadableError(InputError):
    """One file cannot be used. A dataset names it and goes on."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = str(path), reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


@dataclass
class Probe:
    frames: int
    height: int  # as shown: after rotation and the pixel aspect
    width: int
    fps: float = DEFAULT_FPS  # the mean
    times: list[float] = field(default_factory=list)  # when each frame starts, only if the rate varies
    keyframes: list[tuple[int, int]] = field(
        default_factory=list
    )  # frame numbers and timestamps to seek to
    turn: tuple[bool, bool, bool] = (False, False, False)  # transpose, then flip rows, then flip columns
    note: str = ""  # damage that leaves the first frames usable


def check_pixels(path: object, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise UnreadableError(
            path, f"{height}x{width} is above the limit of {MAX_PIXELS:,} pixels in a frame"
        )


def variable_frame_times(times: np.ndarray, fps: float) -> list[float]:
    """The times, or nothing if a constant rate explains them to within half a frame."""
    return times.round(4).tolist() if np.abs(times * fps - np.arange(len(times))).max() > 0.5 else []


@dataclass(frozen=True)
class Stride:
    """Every `interval`-th frame or, given `fps`, the frame on show at each tick of that rate."""

    interval: int = 1
    fps: float | None = None

    def usable(self, frames: int, fps: float) -> int:
        """The longest window. 1 marks a still, so a clip that gives only one frame counts 0."""
        if frames == 1:
            return 1
        count = math.ceil(frames / fps * self.fps - 1e-3) if self.fps else frames // self.interval
        return count if count > 1 else 0

    def window(self, probe: Probe, frames: int, start: float) -> list[int]:
        """Frame numbers. `start` in [0, 1) picks among all that fit. A short clip repeats its last frame."""
        times, step, end = np.arange(probe.frames, dtype=float), float(self.interval), float(probe.frames)
        if self.fps:
            times = (
                np.array(probe.times) * probe.fps if probe.times else times
            )  # in frames of the mean rate
            step = probe.fps / self.fps
        ticks = np.arange(frames) * step
        starts = max(1, int(np.searchsorted(times, end - ticks[-1] - 1e-6)))
        return (np.searchsorted(times, times[int(start * starts)] + ticks + 0.01) - 1).tolist()

    def rate(self, fps: float) -> float:
        """The rate that the model is told, rounded down as in Open-Sora 1.2."""
        return float(math.floor((self.fps or fps / self.interval) + 1e-6))
