"""Open-Sora's names for resolutions and lengths, at which its released weights were trained."""

import functools
import math
import re

from data.formats.parsers import shorten
from models.runtime.config import MAX_SIDE, Size
from models.runtime.console import InputError

# Open-Sora's resolution names, with their areas in pixels.
VIDEO_AREAS = {
    "144p": 36864, "240p": 102240, "360p": 230400, "480p": 409920,
    "720p": 921600, "1080p": 2073600, "2k": 3686400, "4k": 8294400,
}  # fmt: skip
RESOLUTIONS = VIDEO_AREAS | {str(side): side**2 for side in (256, 512, 1024, 2048, 2880)}
# Its names for lengths: "2s" and "1x" are 51 frames, and they double up to "32s" and "16x".
FRAME_NAMES = {name: 51 * 2**k for k in range(5) for name in (f"{2 * 2**k}s", f"{2**k}x")}
# H / W under Open-Sora's labels. Its "50:27" is really 1 / 0.48.
ASPECTS = {
    "3:8": 3 / 8, "9:21": 9 / 21, "12:25": 0.48, "1:2": 1 / 2, "9:17": 9 / 17, "27:50": 1 / 1.85,
    "9:16": 9 / 16, "5:8": 5 / 8, "2:3": 2 / 3, "3:4": 3 / 4, "1:1": 1, "4:3": 4 / 3, "3:2": 3 / 2,
    "16:9": 16 / 9, "17:9": 17 / 9, "2:1": 2, "50:27": 1 / 0.48,
}  # fmt: skip
# In Open-Sora's tables, these sizes are one pixel narrower than the formula in `video_size` gives.
NARROWER = {("240p", 0.67), ("480p", 0.48), ("480p", 1.33)}
# The landscape HxW of "256" to "2048" in sixteenths of the side, and of "2880" in units of 64 pixels.
WIDE = (
    "8x32 8x31 8x30 8x29 9x28 9x27 9x26 10x25 10x24 11x23 "
    "11x22 11x21 12x21 12x20 13x19 13x18 14x18 14x17 15x17 15x16"
)
WIDE_2880 = (
    "22x90 22x87 22x84 22x81 25x78 25x75 25x73 28x70 28x67 30x64 "
    "30x61 30x59 33x60 33x56 36x53 36x50 39x50 39x47 42x47 42x45"
)


def video_size(name: str, aspect: float) -> Size:
    """The size of a name in VIDEO_AREAS at the aspect ratio H / W, rounded as in Open-Sora's tables."""

    def round_side(side: float) -> int:
        return math.floor(side + 1e-4) if name == "144p" else 2 * (math.ceil(side + 1e-4) // 2)

    height = round_side(math.sqrt(VIDEO_AREAS[name] * aspect))
    width = round_side(height / aspect)
    if (name, round(aspect, 2)) in NARROWER:
        width -= 1
    return height, width


def square_sizes(side: int) -> list[tuple[float, Size]]:
    """The aspect ratios and sizes of a resolution that is named for the side of a square, such as "512"."""
    table = WIDE_2880 if side == 2880 else WIDE
    unit = 64 if side == 2880 else side // 16
    pairs = [pair.split("x") for pair in table.split()]
    wide = [(int(h) * unit, int(w) * unit) for h, w in pairs]
    tall = [(w, h) for h, w in reversed(wide) if (h, w) != wide[11]]  # Open-Sora lacks this transpose
    sizes = [*wide, (side, side), *tall]
    ratios = [round(h / w, 2) for h, w in sizes]
    if side == 2880:  # Open-Sora lists these five sizes under keys that are not their ratios
        ratios[:4] = [0.25, 0.26, 0.27, 0.28]
        ratios[-1] = 4.0
    return list(zip(ratios, sizes, strict=True))


@functools.cache
def aspect_table(name: str) -> tuple[int, tuple[tuple[float, Size], ...]]:
    """The area of a resolution name or an exact HxW, and its sizes under their two-decimal H / W keys."""
    if name in VIDEO_AREAS:
        sizes = tuple((round(aspect, 2), video_size(name, aspect)) for aspect in ASPECTS.values())
        return VIDEO_AREAS[name], sizes
    if name in RESOLUTIONS:
        return RESOLUTIONS[name], tuple(square_sizes(int(name)))
    height, width = map(int, name.split("x"))
    return height * width, ((height / width, (height, width)),)


def named_size(resolution: str, aspect_ratio: str) -> Size:
    """The size of a resolution name at an aspect ratio H:W. A name of the form HxW needs no ratio."""
    if "x" in resolution.lower():
        height, width = map(int, resolution_name(resolution).split("x"))
        return height, width
    if resolution.lower() not in RESOLUTIONS or aspect_ratio not in ASPECTS:
        raise InputError(
            f"--resolution is one of {', '.join(RESOLUTIONS)}; --aspect-ratio (H:W) of {', '.join(ASPECTS)}"
        )
    _, sizes = aspect_table(resolution.lower())
    _, size = min(sizes, key=lambda entry: abs(entry[0] - ASPECTS[aspect_ratio]))
    return size


def resolution_name(key: object) -> str:
    name = re.sub(r"\s", "", str(key).lower().replace("×", "x"))
    exact = re.fullmatch(r"([1-9][0-9]{0,4})x([1-9][0-9]{0,4})", name)
    if name in RESOLUTIONS or (exact and max(map(int, exact.groups())) <= MAX_SIDE):
        return name
    raise InputError(
        f"{shorten(repr(key))} is not a resolution: use HxW up to {MAX_SIDE:,} a side, "
        f"or {', '.join(RESOLUTIONS)}"
    )
