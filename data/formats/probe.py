"""A media file's metadata (Probe), its segments, and the choice of frames for a training window (Stride)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from models.runtime.console import InputError

MAX_PIXELS = 1 << 27  # in one frame: four times 8K
DEFAULT_FPS = 24.0  # for stills, frame folders and files that state no frame rate
SEEK_TRIES = 3  # some containers land after the requested keyframe, so earlier ones are tried too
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
    note: str = ""  # describes damage that leaves the file usable
    hold: bool = False  # the frames are counted by their packets, so a lost one repeats the one before it
    border: list[int] = field(default_factory=list)  # hidden stored pixels: left, right, top, bottom
    aspect: float = 0.0  # the first frame's width over height, as a video's codec states it
    # How the frames differ from a plain decode's, such as "deinterlaced". Cache entries are named by these words.
    corrections: list[str] = field(default_factory=list)
    # If these are set, the frames, size, rate and times above are those of that part of the file.
    cut: Sequence[int] = ()  # [first frame, end frame)
    crop: Sequence[int] = ()  # x0, x1, y0, y1 in displayed pixels
    uncropped: Sequence[int] = ()  # the height and width that `crop` is taken from

    @property
    def first_frame(self) -> int:
        """The index in the file of this clip's frame 0."""
        return self.cut[0] if self.cut else 0


def check_pixels(path: object, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        reason = f"{height}x{width} is above the limit of {MAX_PIXELS:,} pixels in a frame"
        raise UnreadableError(path, reason)


def variable_frame_times(times: np.ndarray, fps: float) -> list[float]:
    """The frames' start times, or [] if a constant frame rate explains them to within half a frame."""
    drift = np.abs(times * fps - np.arange(len(times))).max()
    return times.round(4).tolist() if drift > 0.5 else []


def cut_probe(path: object, whole: Probe, cut: Sequence[int]) -> Probe:
    """The probe of the frames [first, end) of a file."""
    first, end = cut
    if end > whole.frames:
        raise UnreadableError(path, f"its cut ends after the file: {list(cut)} of {whole.frames} frames")
    if end - first == whole.frames:
        return whole
    # Only the keyframes that seeking can use are kept, so a segment's record does not grow with the file.
    before = [keyframe for keyframe in whole.keyframes if keyframe[0] <= first][-SEEK_TRIES:]
    within = [keyframe for keyframe in whole.keyframes if first < keyframe[0] < end]
    segment = replace(whole, frames=end - first, keyframes=before + within, cut=cut)
    if whole.times:
        end_time = whole.times[end] if end < whole.frames else whole.frames / whole.fps
        duration = max(end_time - whole.times[first], 1e-4)  # the times are rounded to 1e-4 seconds
        segment.fps = round(segment.frames / duration, 6)
        times = np.array(whole.times[first:end]) - whole.times[first]
        segment.times = variable_frame_times(times, segment.fps)
    return segment


def crop_probe(path: object, whole: Probe, crop: Sequence[int]) -> Probe:
    """The probe of the box [x0, x1) by [y0, y1) of a file's frames."""
    x0, x1, y0, y1 = crop
    size = (whole.height, whole.width)
    if x1 > whole.width or y1 > whole.height:
        frame = f"a frame {whole.width} wide and {whole.height} high"
        raise UnreadableError(
            path, f"its crop leaves the frame: [x0, x1, y0, y1] is {list(crop)} in {frame}"
        )
    if (y1 - y0, x1 - x0) == size:
        return whole
    return replace(whole, height=y1 - y0, width=x1 - x0, crop=crop, uncropped=size)


@dataclass(frozen=True)
class Stride:
    """Take every `interval`-th frame or, given `fps`, the frame on screen at each tick of that rate."""

    interval: int = 1
    fps: float | None = None

    def usable(self, frames: int, fps: float) -> int:
        """The clip's length after striding. 1 marks a still, so a clip that gives one frame returns 0."""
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
        """The frame rate after striding, at which samples play. It is at least the lowest that --fps takes."""
        return max(self.fps or fps / self.interval, 0.01)
