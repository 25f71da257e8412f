"""Open-Sora's resolution names and the sizes that each stands for. Its released weights were trained at these."""

import functools
import math

from data.buckets import Size
from models.messages import InputError

VIDEO = {"144p": 36864, "240p": 102240, "360p": 230400, "480p": 409920, "720p": 921600, "1080p": 2073600}
VIDEO |= {"2k": 3686400, "4k": 8294400}
RESOLUTIONS = VIDEO | {str(side): side**2 for side in (256, 512, 1024, 2048, 2880)}  # areas in pixels
FRAME_NAMES = {name: 51 * 2**k for k in range(5) for name in (f"{2 * 2**k}s", f"{2**k}x")}

# H / W under the original's labels. Its "50:27" is really 1 / 0.48.
ASPECTS = {"3:8": 3 / 8, "9:21": 9 / 21, "12:25": 0.48, "1:2": 1 / 2, "9:17": 9 / 17, "27:50": 1 / 1.85, "9:16": 9 / 16}
ASPECTS |= {"5:8": 5 / 8, "2:3": 2 / 3, "3:4": 3 / 4, "1:1": 1, "4:3": 4 / 3, "3:2": 3 / 2, "16:9": 16 / 9}
ASPECTS |= {"17:9": 17 / 9, "2:1": 2, "50:27": 1 / 0.48}
NARROWER = {("240p", 0.67), ("480p", 0.48), ("480p", 1.33)}  # by one pixel than the formula gives

# The wide half of the square family, in sixteenths of the side, and in units of 64 pixels for 2880.
WIDE = (
    "8x32 8x31 8x30 8x29 9x28 9x27 9x26 10x25 10x24 11x23 11x22 11x21 12x21 12x20 13x19 13x18 14x18 14x17 15x17 15x16"
)
WIDE_2880 = (
    "22x90 22x87 22x84 22x81 25x78 25x75 25x73 28x70 28x67 30x64 30x61 30x59 33x60 33x56 36x53 36x50 39x50 39x47 "
    "42x47 42x45"
)


def video_size(name: str, aspect: float) -> Size:
    def whole(side: float) -> int:
        return math.floor(side + 1e-4) if name == "144p" else 2 * (math.ceil(side + 1e-4) // 2)

    height = whole(math.sqrt(VIDEO[name] * aspect))
    return height, whole(height / aspect) - ((name, round(aspect, 2)) in NARROWER)


def square_sizes(side: int) -> list[tuple[float, Size]]:
    text, unit = (WIDE_2880, 64) if side == 2880 else (WIDE, side // 16)
    wide = [(int(h) * unit, int(w) * unit) for h, w in (pair.split("x") for pair in text.split())]
    tall = [(w, h) for h, w in reversed(wide) if (h, w) != wide[11]]  # that one has no transpose
    sizes = [*wide, (side, side), *tall]
    keys = [round(h / w, 2) for h, w in sizes]
    if side == 2880:
        keys[:4], keys[-1] = [0.25, 0.26, 0.27, 0.28], 4.0
    return list(zip(keys, sizes, strict=True))


@functools.cache
def aspect_table(name: str) -> tuple[int, tuple[tuple[float, Size], ...]]:
    """The area of a resolution name or an exact HxW, and its sizes under their two-decimal H / W keys."""
    if name in VIDEO:
        return VIDEO[name], tuple((round(aspect, 2), video_size(name, aspect)) for aspect in ASPECTS.values())
    if name in RESOLUTIONS:
        return RESOLUTIONS[name], tuple(square_sizes(int(name)))
    height, width = map(int, name.split("x"))
    return height * width, ((height / width, (height, width)),)


def named_size(resolution: str, aspect_ratio: str) -> Size:
    """The size of a resolution name at an aspect ratio H:W."""
    if resolution.lower() not in RESOLUTIONS or aspect_ratio not in ASPECTS:
        raise InputError(
            f"--resolution is one of {', '.join(RESOLUTIONS)}; --aspect-ratio (H:W) of {', '.join(ASPECTS)}"
        )
    return min(aspect_table(resolution.lower())[1], key=lambda entry: abs(entry[0] - ASPECTS[aspect_ratio]))[1]
