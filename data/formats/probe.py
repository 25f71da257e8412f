"""A media file's metadata (Probe), and the choice of frames for a training window (Stride)."""

import math
from dataclasses import dataclass, field

import numpy as np

from models.runtime.console import InputError

MAX_PIXELS = 1 << 27  # in one frame: four times 8K
DEFAULT_FPS = 24.0  # for stills, frame folders and files that state no frame rate
MATTE = (0, 0, 0)  # the background colour behind transparent pixels


class UnreadableError(InputError):
    """One file cannot be used. A dataset reports it and skips it."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(path, reason)
        self.path = str(path)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


@dataclass
class Probe:
    frames: int
    height: int  # as displayed, after rotation and the pixel aspect ratio
    width: int
    fps: float = DEFAULT_FPS  # the mean frame rate
    times: list[float] = field(default_factory=list)  # each frame's start in seconds, if the rate varies
    keyframes: list[tuple[int, int]] = field(default_factory=list)  # (frame index, timestamp) to seek to
    turn: tuple[bool, bool, bool] = (False, False, False)  # transpose, then flip rows, then flip columns
    note: str = ""  # describes damage that leaves the first frames usable


def check_pixels(path: object, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        reason = f"{height}x{width} is above the limit of {MAX_PIXELS:,} pixels in a frame"
        raise UnreadableError(path, reason)


def variable_frame_times(times: np.ndarray, fps: float) -> list[float]:
    """The frames' start times, or [] if a constant frame rate explains them to within half a frame."""
    drift = np.abs(times * fps - np.arange(len(times))).max()
    return times.round(4).tolist() if drift > 0.5 else []


@dataclass(frozen=True)
class Stride:
    """Take every `interval`-th frame or, given `fps`, the frame on screen at each tick of that rate."""

    interval: int = 1
    fps: float | None = None

    def usable(self, frames: int, fps: float) -> int:
        """The length of the longest window. 1 marks a still, so a clip that gives one frame returns 0."""
        if frames == 1:
            return 1
        count = math.ceil(frames / fps * self.fps - 1e-3) if self.fps else frames // self.interval
        return count if count > 1 else 0

    def window(self, probe: Probe, frames: int, start: float) -> list[int]:
        """The indices of a window's frames. A clip that is too short repeats its last frame.

        `start` in [0, 1) picks among all the windows that fit.
        """
        # Time is measured in frames of the clip's mean rate.
        times = np.arange(probe.frames, dtype=float)
        if self.fps and probe.times:
            times = np.array(probe.times) * probe.fps
        step = probe.fps / self.fps if self.fps else float(self.interval)
        ticks = np.arange(frames) * step
        num_starts = max(1, int(np.searchsorted(times, probe.frames - ticks[-1] - 1e-6)))
        start_time = times[int(start * num_starts)]
        # With the small offset, a tick on a frame's boundary picks that frame despite rounding.
        return (np.searchsorted(times, start_time + ticks + 0.01) - 1).tolist()

    def rate(self, fps: float) -> float:
        """The frame rate that the model is conditioned on, rounded down as in Open-Sora 1.2.

        It is at least 1, because samples are also played at this rate.
        """
        return float(max(1, math.floor((self.fps or fps / self.interval) + 1e-6)))
