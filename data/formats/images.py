"""Decoding still images, animations such as GIF, and folders of numbered frames with Pillow."""

import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence, TiffImagePlugin

from data.formats.probe import MATTE, MAX_PIXELS, Probe, UnreadableError, check_pixels, variable_frame_times
from data.formats.tars import File

STILL_SUFFIXES = set(".png .jpg .jpeg .jfif .webp .bmp .tif .tiff .avif .ppm .pgm".split())
# Only these formats are tried. Pillow reads some others, such as EPS, by running another program.
FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "PPM", "AVIF")
ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # further images in a JPEG or TIFF are previews or pages
MAX_ANIMATION_PIXELS = 1 << 34  # over all frames: 8,000 frames of 1080p

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # check_pixels sets the limit


def has_unknown_white(image: Image.Image) -> bool:
    """Whether the pixels are other than 8 or 16 unsigned bits, or floats that overshoot 1 by little at most."""
    if image.mode == "F":
        return not np.asarray(image).max() <= 2
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.mode == "I" or image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE) == (12,)
    return False


@contextmanager
def open_picture(path: File) -> Iterator[Image.Image]:
    Image.init()
    with path.open("rb") as file:
        try:
            image = Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
        except Image.DecompressionBombError:
            raise UnreadableError(path, f"above the limit of {MAX_PIXELS:,} pixels in a frame") from None
        except Image.UnidentifiedImageError:
            raise UnreadableError(path, "cannot be read: cannot identify image file") from None
        check_pixels(path, image.height, image.width)
        if has_unknown_white(image):
            reason = "its pixels have no standard range: save it with 8 or 16 bits, or as floats to 1"
            raise UnreadableError(path, reason)
        yield image


def iter_frames(image: Image.Image) -> Iterable[Image.Image]:
    """Fully drawn frames: Pillow applies an animation's disposal and blending as it goes."""
    if image.format not in ANIMATED:
        return [image]
    # An animated PNG may start with a poster image that is not part of the animation.
    frames = ImageSequence.Iterator(image)
    return (frame for frame in frames if frame.tell() > 0 or not frame.info.get("default_image"))


def to_display_rgb(image: Image.Image) -> Image.Image:
    """The image as upright 8-bit RGB, with transparency composited over MATTE."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # converting 16-bit or float grey would clip it, not scale it
        values = np.asarray(image)
        scale = 255 if image.mode == "F" else 255 / 65535
        grey = (values * scale).round().clip(0, 255).astype(np.uint8)
        alpha = np.uint8(255) * (values != image.info.get("transparency", -1))
        image = Image.fromarray(np.dstack([grey, alpha]))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, (*MATTE, 255)), image.convert("RGBA"))
    return image.convert("RGB")


def probe_picture(path: File) -> Probe:
    """Decodes every frame, because no header gives the frame count or the delays."""
    delays: list[float] = []  # in seconds
    with open_picture(path) as image:
        for frame in iter_frames(image):
            if (len(delays) + 1) * frame.height * frame.width > MAX_ANIMATION_PIXELS:
                reason = f"above the limit of {MAX_ANIMATION_PIXELS:,} pixels in an animation"
                raise UnreadableError(path, reason)
            frame.load()
            if not delays:
                width, height = to_display_rgb(frame).size  # which also finds a conversion that fails
            delay_ms = frame.info.get("duration") or 0
            delays.append(delay_ms / 1000 if delay_ms > 10 else 0.1)  # browsers slow such short frames down
    if len(delays) == 1:
        return Probe(1, height, width)
    fps = round(len(delays) / sum(delays), 6)
    start_times = np.cumsum([0, *delays[:-1]])
    return Probe(len(delays), height, width, fps, times=variable_frame_times(start_times, fps))


def picture_frames(path: File, wanted: Collection[int]) -> Iterator[Image.Image]:
    with open_picture(path) as image:
        for index, frame in zip(range(max(wanted) + 1), iter_frames(image), strict=False):
            if index in wanted:
                yield to_display_rgb(frame)


def numbered_frames(names: Iterable[str]) -> list[str]:
    """The image names in frame order, if most of them form one sequence such as img_2.png, img_10.png."""
    num_images = 0
    frames = {}  # by (prefix, postfix, frame number)
    for name in names:
        stem, suffix = os.path.splitext(name)
        if name[0] != "." and suffix.lower() in STILL_SUFFIXES:
            num_images += 1
            if match := re.fullmatch(r"(.*?)([0-9]+)([^0-9]*)", stem):
                prefix, number, postfix = match.groups()
                frames[prefix, postfix, int(number)] = name
    sequences = {(prefix, postfix) for prefix, postfix, _ in frames}
    num_strays = num_images - len(frames)  # such as cover.jpg
    if len(sequences) != 1 or num_strays > len(frames) / 2:
        return []
    return [frames[key] for key in sorted(frames)]


def frame_files(folder: Path) -> list[Path]:
    if names := numbered_frames(os.listdir(folder)):
        return [folder / name for name in names]
    raise UnreadableError(folder, "a folder, but not one sequence of numbered pictures")


def probe_folder(folder: Path, thorough: bool) -> Probe:
    files = frame_files(folder)
    first = probe_picture(files[0])
    if thorough:
        for file in files[1:]:
            probe_picture(file)  # raises if the file is damaged
    return Probe(len(files), first.height, first.width)


def folder_frames(folder: Path, wanted: Collection[int]) -> Iterator[Image.Image]:
    for index, file in enumerate(frame_files(folder)):
        if index in wanted:
            yield from picture_frames(file, {0})
