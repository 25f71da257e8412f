"""Reading the frames of any video, image or frame folder as a viewer shows them, and resizing them.

This is the entry point for decoding. It picks images.py or videos.py by the file's content.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from data.formats.images import STILL_SUFFIXES, folder_frames, picture_frames, probe_folder, probe_picture
from data.formats.probe import Probe, UnreadableError
from data.formats.tars import File
from data.formats.videos import VIDEO_SUFFIXES, probe_video, video_frames
from models.runtime.console import InputError

MEDIA_SUFFIXES = STILL_SUFFIXES | VIDEO_SUFFIXES | {".gif", ".apng", ".heic"}
IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0|II\*\0|MM\0\*|P[56]\s|....ftypavi[fs]", re.S
)
VIDEO_SIGNATURE = re.compile(
    rb"....(ftyp(?!M4A|hei|mif)|moov|mdat)|\x1aE\xdf\xa3|RIFF....AVI |(G.{187}){3}G|FLV\x01", re.S
)


def media_kind(path: File) -> str | None:
    """One of "folder", "picture", "video" and None, judged by the file's first bytes."""
    if path.is_dir():
        return "folder"
    if not path.is_file():
        return None
    with path.open("rb") as file:
        head = file.read(600)
    if IMAGE_SIGNATURE.match(head):
        return "picture"
    # Rarer video formats have no signature here, and are tried if their suffix says that they are videos.
    if VIDEO_SIGNATURE.match(head) or (head and path.suffix.lower() in VIDEO_SUFFIXES):
        return "video"
    return None


@contextmanager
def as_unreadable(path: File) -> Iterator[None]:
    """Turn a decoder's exception into an UnreadableError that names the file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # decoders answer damaged bytes with exceptions of every type
        reason = getattr(error, "strerror", None) or str(error).replace(repr(str(path)), "")
        if not reason:
            reason = type(error).__name__
        raise UnreadableError(path, f"cannot be read: {reason.strip()}") from None


def read_array(path: Path) -> np.ndarray:
    """A .npy file, mapped from the disk."""
    if path.suffix.lower() != ".npy":
        raise UnreadableError(path, "not a .npy file: write the array with np.save")
    with as_unreadable(path):
        return np.lib.format.open_memmap(path, "r")


def probe(path: File, thorough: bool = False) -> Probe:
    """Count the frames and find the size. With `thorough`, decode the whole file."""
    with as_unreadable(path):
        match media_kind(path):
            case "folder" if isinstance(path, Path):
                return probe_folder(path, thorough)
            case "picture":
                return probe_picture(path)
            case "video":
                return probe_video(path, thorough)
        if not path.exists():
            raise UnreadableError(path, "no such file")
        if path.stat().st_size == 0:
            raise UnreadableError(path, "empty file")
        raise UnreadableError(path, "not a picture or video of a known format")


@dataclass(frozen=True)
class Resize:
    """Scale an image to cover the target size and centre-crop it, or stretch it to that size."""

    antialias: bool = True  # False gives clips the same pixels as the original implementations
    stretch: bool = False

    def __call__(self, image: Image.Image, size: tuple[int, int], still: bool) -> np.ndarray:
        """Return uint8 (H, W, 3). `still` says that the image is not a frame of a clip."""
        height, width = size
        scale = max(height / image.height, width / image.width)
        rows, columns = size if self.stretch else (round(image.height * scale), round(image.width * scale))
        # As in the original, the crop offset is rounded for stills and floored for clips.
        if still:
            top, left = round((rows - height) / 2), round((columns - width) / 2)
        else:
            top, left = (rows - height) // 2, (columns - width) // 2
        if self.antialias or (still and not self.stretch):
            # Pillow takes the crop box in source pixels.
            step_y, step_x = image.height / rows, image.width / columns
            right = min((left + width) * step_x, image.width)
            bottom = min((top + height) * step_y, image.height)
            box = (left * step_x, top * step_y, right, bottom)
            return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC, box))
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].float()
        pixels = F.interpolate(pixels, (rows, columns), mode="bilinear")
        pixels = pixels[0, :, top : top + height, left : left + width]
        return pixels.round().to(torch.uint8).permute(1, 2, 0).numpy()


def decode_frames(path: File, known: Probe, wanted: Collection[int]) -> Iterator[Image.Image]:
    """The frames that have these numbers in the file, in order and uncropped."""
    match media_kind(path):
        case "folder" if isinstance(path, Path):
            images = folder_frames(path, wanted)
        case "picture":
            images = picture_frames(path, wanted)
        case "video":
            images = video_frames(path, known, wanted)
        case _:
            raise UnreadableError(path, "it is gone, or no longer a picture or video")
    height, width = known.uncropped or (known.height, known.width)
    for image in images:
        # The sizes differ if the pixels are not square, or if the resolution changes in mid-clip.
        if image.size != (width, height):
            image = image.resize((width, height), Image.Resampling.BICUBIC)
        yield image


def read_window(
    path: File,
    known: Probe,
    numbers: Sequence[int],
    size: tuple[int, int] | None = None,
    resize: Resize = Resize(),
) -> np.ndarray:
    """Read the frames with the indices `numbers` as uint8 (T, H, W, 3). `known` is the file's probe.

    Indices may repeat and come in any order. Decoding stops one frame after the highest.
    If `known` has a cut or a crop, they count from the cut's first frame, and only the box is returned.
    """
    indices = [known.first_frame + number for number in numbers]
    wanted = sorted(set(indices))
    frames = np.empty((len(wanted), *(size or (known.height, known.width)), 3), np.uint8)
    count = 0
    with as_unreadable(path):
        for count, image in enumerate(decode_frames(path, known, set(wanted)), 1):
            if known.crop:
                x0, x1, y0, y1 = known.crop
                image = image.crop((x0, y0, x1, y1))
            frames[count - 1] = resize(image, size, known.frames == 1) if size else np.asarray(image)
    if count < len(wanted):
        raise UnreadableError(
            path, f"it ends before frame {wanted[count]}, which it had when it was checked"
        )
    return frames if indices == wanted else frames[np.searchsorted(wanted, indices)]
