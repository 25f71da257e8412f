"""Recordings with known cuts, fades and borders, assembled from any clips."""

import numpy as np
from PIL import Image, ImageOps

from data.formats.media import probe, read_window
from tests.footage import write_video
from tests.launch import REAL


def real(name, first=0, end=None, step=1):
    info = probe(REAL / name)
    size = (360, 360 * info.width // info.height)
    return list(read_window(REAL / name, info, range(first, end or info.frames, step), size))


def framed(frames, size, box=None):
    """The frames fill `box` (x0, x1, y0, y1) of a black picture of this height and width."""
    x0, x1, y0, y1 = box or (0, size[1], 0, size[0])
    result = np.zeros((len(frames), *size, 3), np.uint8)
    for index, frame in enumerate(frames):
        result[index, y0:y1, x0:x1] = ImageOps.fit(Image.fromarray(frame), (x1 - x0, y1 - y0))
    return list(result)


def faded(frames, fade_in=0, fade_out=0):
    count = len(frames)
    gains = [min(1, (k + 1) / (fade_in + 1), (count - k) / (fade_out + 1)) for k in range(count)]
    return [(frame * gain).astype(np.uint8) for frame, gain in zip(frames, gains, strict=True)]


def pan(picture, count, speed, width):
    """A camera that is at rest, then sweeps over a mirrored row of this picture at `speed` pixels a frame."""
    row = np.concatenate([picture, picture[:, ::-1]] * (2 + count * speed // picture.shape[1]), axis=1)
    lefts = [max(0, k - count // 3) * speed + k for k in range(count)]
    return [row[:, left : left + width] for left in lefts]


def record(path, shots, crf=23):
    """Write the shots one after another, and return the [first, end) of each."""
    ends = np.cumsum([len(shot) for shot in shots]).tolist()
    write_video(path, [frame for shot in shots for frame in shot], options={"crf": str(crf), "preset": "veryfast"})
    return [[end - len(shot), end] for shot, end in zip(shots, ends, strict=True)]


def compare(found, expected):
    """Counts of true shots that were found within a frame, and the largest error of their borders.

    Both are lists of (cut, box, fades), where `fades` are the frames at each end that may be trimmed.
    """
    matched, worst = 0, 0
    for (first, end), box, (fade_in, fade_out) in expected:
        for (got_first, got_end), got_box in found:
            if -1 <= got_first - first <= 1 + fade_in and -1 <= end - got_end <= 1 + fade_out:
                matched += 1
                worst = max(worst, *np.abs(np.subtract(got_box, box)).tolist())
    return matched, worst
