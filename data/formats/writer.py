"""Writing clips as GIF, MP4 or PNG, a few frames at a time, so that a long one is never all in memory."""

import itertools
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import GifImagePlugin, Image

from data.formats.videos import import_av


def clip_name(position: int, caption: str) -> str:
    """A file name such as 0007-a-red-square. Only the caption's letters and digits reach it."""
    words = "-".join(re.findall(r"[^\W_]+", caption.lower()))
    slug = words.encode()[:60].decode(errors="ignore")  # file names are limited in bytes, not characters
    return f"{position:04}-{slug}".rstrip("-")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _replace_frames(new: Path, folder: Path) -> None:
    """Put the folder `new` in the place of `folder`, of which everything but the frames is kept."""

    def frame_names(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent) == folder and re.fullmatch(r"\d{5,}\.png", name)]

    shutil.copytree(folder, new, symlinks=True, ignore=frame_names, dirs_exist_ok=True)
    old = folder.with_name(f".old-{folder.name}")  # a rename cannot replace a folder that has files
    _remove(old)
    folder.rename(old)
    new.rename(folder)
    _remove(old)


class ClipWriter:
    """The format follows the suffix. A path without one is a folder of numbered PNG frames.

    Frames go to a hidden file, which `close` moves to the path. A `with` block that fails discards it.
    """

    def __init__(self, path: Path, fps: float) -> None:
        self.path = path
        self.fps = fps
        self.count = 0  # frames written so far
        self.file: Any = None
        self.target = path.resolve()  # a link is written through
        self.partial = self.target.with_name(f".partial-{path.name}")
        path.parent.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> "ClipWriter":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self.close()
        finally:
            if self.file is not None:
                with suppress(Exception):  # it would only repeat the error of the write
                    self.file.close()
            _remove(self.partial)

    def write(self, frames: np.ndarray) -> None:
        """Append uint8 (T, H, W, 3) frames."""
        if self.count == 0:
            _remove(self.partial)  # a killed launch leaves it behind
        for frame in frames:
            if self.path.suffix == ".gif":
                self.write_gif(Image.fromarray(frame).quantize())
            elif self.path.suffix == ".mp4":
                self.write_mp4(frame)
            elif self.path.suffix:
                Image.fromarray(frame).save(self.partial)
            else:
                self.partial.mkdir(exist_ok=True)
                Image.fromarray(frame).save(self.partial / f"{self.count:05}.png")
            self.count += 1

    def write_gif(self, image: Image.Image) -> None:
        # Image.save is avoided because it keeps all frames in memory and merges equal ones.
        if self.file is None:
            self.file = self.partial.open("wb")
            self.file.writelines(GifImagePlugin.getheader(image.copy(), info={"loop": 0})[0])
        # GIF counts in hundredths of a second. Rounding times, not delays, keeps the mean frame rate.
        start = round(100 * self.count / self.fps)
        end = round(100 * (self.count + 1) / self.fps)
        delay_ms = 10 * max(end - start, 2)  # viewers slow down anything shorter
        self.file.writelines(GifImagePlugin.getdata(image, duration=delay_ms, include_color_table=True))

    def write_mp4(self, frame: np.ndarray) -> None:
        av = import_av("writing MP4")
        if self.file is None:
            self.file = av.open(str(self.partial), "w")
            rate = Fraction(self.fps).limit_denominator(1001)
            stream = self.file.add_stream("libx264", rate, {"crf": "17"})
            stream.height, stream.width = frame.shape[:2]
            has_odd_side = stream.height % 2 or stream.width % 2
            stream.pix_fmt = "yuv444p" if has_odd_side else "yuv420p"  # 4:2:0 needs even sides
            stream.codec_context.colorspace = 1  # tag it as BT.709, so that no player has to guess
        stream = self.file.streams.video[0]
        picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")
        picture = picture.reformat(format=stream.pix_fmt, dst_colorspace="ITU709", dst_color_range="MPEG")
        picture.pts = self.count
        self.file.mux(stream.encode(picture))

    def close(self) -> None:
        """Finish the clip and move it into place. Without frames, nothing is replaced."""
        if self.file is not None:
            if self.path.suffix == ".mp4":
                self.file.mux(self.file.streams.video[0].encode())  # flush the encoder
            else:
                self.file.write(b";")  # the GIF trailer
            self.file.close()
            self.file = None
        if self.count == 0:  # several ranks may open one path, of which only one writes
            return
        if self.partial.is_dir() and self.target.is_dir():
            _replace_frames(self.partial, self.target)
        elif self.partial.exists():
            self.partial.replace(self.target)


def numbered(name: str) -> Iterator[str]:
    """The name, and then name-2, name-3 and so on, for a result that must not replace an earlier one."""
    yield name
    yield from (f"{name}-{number}" for number in itertools.count(2))


def clip_path(folder: Path, name: str, frames: int, format: str | None = None) -> Path:
    """The default format is GIF, or PNG for a still. Several frames as PNG make a folder."""
    format = format or ("png" if frames == 1 else "gif")
    return folder / (name if format == "png" and frames > 1 else f"{name}.{format}")


def write_clip(path: Path, frames: np.ndarray, fps: float) -> None:
    with ClipWriter(path, fps) as writer:
        writer.write(frames)
