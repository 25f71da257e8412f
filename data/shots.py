"""Finding the shots of a recording: its hard cuts, its black stretches, and each shot's black borders.

FFmpeg's scdet compares pixels in place, so it scores a fast pan above a cut between two dim shots. Here blocks of
a frame are first matched to the frame before, and a cut is a change that its neighbours do not share.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
from einops import reduce
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from data.dataset import spread
from data.formats.media import decode_frames
from data.formats.probe import Probe
from data.formats.tars import File

THUMBNAIL = (32, 18)  # the width and height at which frames are compared
REACH = (10, 4)  # how far a block may move in one frame, in a thumbnail's pixels
CUT_SCORE = 0.13  # just above that of the fastest motion in some real clips
BLACK = 12  # the highest 8-bit level that counts as black
STILL = 6  # the most that any pixel of a frozen shot's thumbnails changes
STRIP_FRAMES = 6


@dataclass
class Shot:
    first: int
    end: int
    fault: str = ""  # why it is left out: "black", "too short" or "frozen"
    crop: tuple[int, ...] = ()  # x0, x1, y0, y1
    strip: list[Image.Image] = field(default_factory=list)  # a few small frames


def thumbnail(image: Image.Image, size: tuple[int, int] = THUMBNAIL) -> np.ndarray:
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR, reducing_gap=2), np.int16)


def unexplained_change(before: np.ndarray, after: np.ndarray) -> float:
    """The mean difference that is left when each of 3 x 4 blocks is compared with its best match nearby."""
    x, y = REACH
    shifted = sliding_window_view(np.pad(before, ((y, y), (x, x), (0, 0)), "edge"), after.shape)
    is_lit = np.maximum(before, after) > BLACK  # bars do not move with the rest
    differences = np.abs(shifted - after) * is_lit
    sums = reduce(differences, "dy dx 1 (r h) (c w) rgb -> (dy dx) r c", "sum", r=3, c=4)
    return sums.min(0).sum() / after.size


def measure(frames: Iterable[Image.Image], advance: Callable[[], object]) -> np.ndarray:
    """(N, 4): each frame's change from the one before and from the one before that, its contrast and its peak."""
    recent: deque[np.ndarray] = deque(maxlen=2)
    rows = []
    for small in map(thumbnail, frames):
        change = unexplained_change(recent[-1], small) if recent else 0
        skip_change = np.abs(small - recent[0]).mean() if recent else 0
        contrast = np.abs(small - small.mean((0, 1))).mean()
        rows.append((change, skip_change, contrast, small.max()))
        recent.append(small)
        advance()
    return np.array(rows)


def hard_cuts(measures: np.ndarray) -> np.ndarray:
    """True on each frame that begins a new shot."""
    change, skip_change, contrast, _ = measures.T
    # After a flash of one frame, the picture is back.
    lasting = np.minimum.reduce([change, skip_change, np.append(skip_change[1:], np.inf)])
    # Motion changes the frames nearby too, even if each is shown three times. Their level is the mean of both sides'
    # peaks, but at most the second highest, because the highest may be another cut.
    nearby = np.delete(sliding_window_view(np.pad(change, 3), 7), 3, axis=1)
    usual = np.minimum((nearby[:, :3].max(1) + nearby[:, 3:].max(1)) / 2, np.sort(nearby)[:, -2])
    scale = np.maximum(contrast, np.append(0, contrast[:-1])) + 5
    return (lasting - 2 * usual) / scale > CUT_SCORE


def dark_frames(peak: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """True on black frames, and on those that fade from or to them."""
    dark = peak <= BLACK
    for k in range(1, len(peak) - 1):
        dark[k] |= dark[k - 1] and not cuts[k + 1] and peak[k + 1] > 1.02 * peak[k] > 1.02**2 * peak[k - 1]
    for k in range(len(peak) - 2, 0, -1):
        dark[k] |= dark[k + 1] and not cuts[k] and peak[k - 1] > 1.02 * peak[k] > 1.02**2 * peak[k + 1]
    return dark


def picture_range(lit: np.ndarray) -> tuple[int, int]:
    """The [first, end) of the rows between two bars. `lit` is the share of each row that is not black.

    A bar ends in a straight edge, which a dark scene or a subject on black lacks. It may hold a subtitle.
    """
    bounds = []
    for shares in (lit / lit.max(), lit[::-1] / lit.max()):
        edge = int(np.argmax(shares > 0.3))
        is_straight = edge > 0 and shares[min(edge + 1, len(lit) - 1)] - shares[max(edge - 2, 0)] > 0.5
        bounds.append(edge if is_straight else 0)
    return bounds[0], len(lit) - bounds[1]


def inspect(shot: Shot, frames: list[Image.Image]) -> None:
    """Judge a shot by a few of its frames."""
    lit = np.mean([np.asarray(frame).max(2) for frame in frames], axis=0, dtype=np.float32) > BLACK
    if not shot.fault and lit.any():
        box = (*picture_range(lit.mean(0)), *picture_range(lit.mean(1)))
        shot.crop = () if box == (0, lit.shape[1], 0, lit.shape[0]) else box
        if np.ptp([thumbnail(frame, (64, 36)) for frame in frames], axis=0).max() <= STILL:
            shot.fault = "frozen"
    for frame in frames:
        x0, x1, y0, y1 = shot.crop or (0, frame.width, 0, frame.height)
        shot.strip.append(frame.crop((x0, y0, x1, y1)))
        shot.strip[-1].thumbnail((176, 128))


def find_shots(
    file: File, info: Probe, min_seconds: float, advance: Callable[[], object]
) -> Iterable[Shot]:
    """Every frame of the file is in one of these. `advance` is called for each frame."""
    measures = measure(decode_frames(file, info, range(info.frames)), advance)
    cuts = hard_cuts(measures)
    dark = dark_frames(measures[:, 3], cuts)
    firsts = np.flatnonzero(np.append(True, (cuts[1:] & ~dark[1:]) | (dark[1:] != dark[:-1]))).tolist()
    ranges = list(itertools.pairwise([*firsts, len(dark)]))
    picks = [np.unique(first + ((end - first) * spread(STRIP_FRAMES)).astype(int)) for first, end in ranges]
    frames = decode_frames(file, info, set(np.concatenate(picks).tolist()))
    for (first, end), own in zip(ranges, picks, strict=True):
        fault = "black" if dark[first] else "too short" if end - first < min_seconds * info.fps else ""
        shot = Shot(first, end, fault)
        inspect(shot, list(itertools.islice(frames, len(own))))
        yield shot
