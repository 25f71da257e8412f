"""Stills, animations and folders of numbered frames, through Pillow."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from data.formats.probe import MATTE, MAX_PIXELS, Probe, UnreadableError, check_pixels, variable_frame_times

STILL_SUFFIXES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".webp",
    ".bmp",
    ".tif",
    ".tiff",
    ".avif",
    ".ppm",
    ".pgm",
}
# Only these are tried. Pillow also knows formats such as EPS, which it reads by running another program.
FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "PPM", "AVIF")
ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # further pictures in a JPEG or TIFF are previews or pages
MAX_ANIMATION_PIXELS = 1 << 34  # over all frames: 8,000 frames of 1080p

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # check_pixels has the limit


def open_picture(path: Path) -> Image.Image:
    Image.init()
    try:
        image = Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError:
        raise UnreadableError(path, f"above the limit of {MAX_PIXELS:,} pixels in a frame") from None
    check_pixels(path, image.height, image.width)
    return image


def iter_frames(image: Image.Image) -> Iterable[Image.Image]:
    """Pillow applies disposal and blending as it goes. An animated PNG may start with a poster that is no frame."""
    if image.format not in ANIMATED:
        return [image]
    return (
        frame
        for frame in ImageSequence.Iterator(image)
        if frame.tell() or not frame.info.get("default_image")
    )


def to_display_rgb(image: Image.Image) -> Image.Image:
    """Upright 8-bit RGB, on the matte."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # converting 16-bit or float grey would clip it, not scale it
        values = np.asarray(image)
        grey = (values * (255 if image.mode == "F" else 255 / 65535)).round().clip(0, 255).astype(np.uint8)
        image = Image.fromarray(
            np.dstack([grey, np.uint8(255) * (values != image.info.get("transparency", -1))])
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, (*MATTE, 255)), image.convert("RGBA"))
    return image.convert("RGB")


def probe_picture(path: Path) -> Probe:
    """Decodes every frame, since neither the count nor the delays are in a header."""
    delays: list[float] = []
    with open_picture(path) as image:
        for frame in iter_frames(image):
            if (len(delays) + 1) * frame.height * frame.width > MAX_ANIMATION_PIXELS:
                raise UnreadableError(
                    path, f"above the limit of {MAX_ANIMATION_PIXELS:,} pixels in an animation"
                )
            frame.load()
            if not delays:
                width, height = ImageOps.exif_transpose(frame).size
            delay = frame.info.get("duration") or 0
            delays.append(delay / 1000 if delay > 10 else 0.1)  # as browsers play them
    if len(delays) == 1:
        return Probe(1, height, width)
    fps = round(len(delays) / sum(delays), 6)
    return Probe(len(delays), height, width, fps, variable_frame_times(np.cumsum([0, *delays[:-1]]), fps))


def picture_frames(path: Path, wanted: set[int]) -> Iterator[Image.Image]:
    with open_picture(path) as image:
        for number, frame in zip(range(max(wanted) + 1), iter_frames(image), strict=False):
            if number in wanted:
                yield to_display_rgb(frame)


def numbered_frames(names: Iterable[str]) -> list[str]:
    """The pictures among these names in order, if nearly all make one sequence such as img_2.png, img_10.png."""
    pictures = [
        name for name in names if name[0] != "." and os.path.splitext(name)[1].lower() in STILL_SUFFIXES
    ]
    matches = [
        (name, re.fullmatch(r"(.*?)([0-9]+)([^0-9]*)", os.path.splitext(name)[0])) for name in pictures
    ]
    parts = {(match[1], match[3], int(match[2])): name for name, match in matches if match}
    others = len(pictures) - len(parts)  # such as cover.jpg
    if len({part[:2] for part in parts}) != 1 or others > len(parts) / 2:
        return []
    return [parts[part] for part in sorted(parts)]


def frame_files(folder: Path) -> list[Path]:
    if names := numbered_frames(os.listdir(folder)):
        return [folder / name for name in names]
    raise UnreadableError(folder, "a folder, but not one sequence of numbered pictures")


def probe_folder(folder: Path, thorough: bool) -> Probe:
    files = frame_files(folder)
    first, *_ = [probe_picture(file) for file in (files if thorough else files[:1])]
    return Probe(len(files), first.height, first.width)


def folder_frames(folder: Path, wanted: set[int]) -> Iterator[Image.Image]:
    for number, file in enumerate(frame_files(folder)):
        if number in wanted:
            yield from picture_frames(file, {0})
