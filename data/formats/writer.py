"""Writing clips as GIF, MP4 or PNG, a few frames at a time, so that a long one is never all in memory."""

import re
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import GifImagePlugin, Image

from data.formats.videos import import_av

FORMATS = ("gif", "mp4", "png")


def clip_name(position: int, caption: str) -> str:
    """A file name such as 0007-a-red-square. Only the caption's letters and digits reach it."""
    words = "-".join(re.findall(r"[^\W_]+", caption.lower()))
    slug = words.encode()[:60].decode(errors="ignore")  # file names are limited in bytes, not characters
    return f"{position:04}-{slug}".rstrip("-")


class ClipWriter:
    """The format follows the suffix. A path without one is a folder of numbered PNG frames."""

    def __init__(self, path: Path, fps: float) -> None:
        self.path = path
        self.fps = fps
        self.count = 0  # frames written so far
        self.file: Any = None
        folder = path.parent if path.suffix else path
        folder.mkdir(parents=True, exist_ok=True)

    def write(self, frames: np.ndarray) -> None:
        """Append uint8 (T, H, W, 3) frames."""
        for frame in frames:
            if self.path.suffix == ".gif":
                self.write_gif(Image.fromarray(frame).quantize())
            elif self.path.suffix == ".mp4":
                self.write_mp4(frame)
            else:
                path = self.path if self.path.suffix else self.path / f"{self.count:05}.png"
                Image.fromarray(frame).save(path)
            self.count += 1

    def write_gif(self, image: Image.Image) -> None:
        # Image.save is avoided because it keeps all frames in memory and merges equal ones.
        if self.file is None:
            self.file = self.path.open("wb")
            self.file.writelines(GifImagePlugin.getheader(image.copy(), info={"loop": 0})[0])
        # GIF counts in hundredths of a second. Rounding times, not delays, keeps the mean frame rate.
        start = round(100 * self.count / self.fps)
        end = round(100 * (self.count + 1) / self.fps)
        delay_ms = 10 * max(end - start, 2)  # viewers slow down anything shorter
        self.file.writelines(GifImagePlugin.getdata(image, duration=delay_ms, include_color_table=True))

    def write_mp4(self, frame: np.ndarray) -> None:
        av = import_av("writing MP4")
        if self.file is None:
            self.file = av.open(str(self.path.absolute()), "w")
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
        if self.file is not None:
            if self.path.suffix == ".mp4":
                self.file.mux(self.file.streams.video[0].encode())  # flush the encoder
            else:
                self.file.write(b";")  # the GIF trailer
            self.file.close()


def clip_path(folder: Path, name: str, frames: int, format: str | None = None) -> Path:
    """The default format is GIF, or PNG for a still. Several frames as PNG make a folder."""
    format = format or ("png" if frames == 1 else "gif")
    return folder / (name if format == "png" and frames > 1 else f"{name}.{format}")


def write_clip(path: Path, frames: np.ndarray, fps: float) -> None:
    writer = ClipWriter(path, fps)
    writer.write(frames)
    writer.close()
