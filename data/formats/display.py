"""What a player does to a decoded picture: it deinterlaces, converts to RGB and tone-maps."""

import functools
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from data.formats.images import to_display_rgb
from data.formats.probe import UnreadableError
from models.runtime.console import import_extra

PQ, HLG = 16, 18  # the HDR transfer functions, as ITU-T H.273 numbers them
WHITE_NITS = 203  # HDR's reference white, from ITU-R BT.2408
PEAK_NITS = 1000
BT2020_LUMA = (0.2627, 0.6780, 0.0593)
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)
LUT_SIZE = 52  # a point at every fifth 8-bit level


def run_filter(name: str, options: str, pictures: list[Any]) -> Any:
    """Pass pictures of one size through an FFmpeg filter, and return the graph to pull the results from."""
    av = import_extra("av", "video", "reading video")
    graph = av.filter.Graph()
    first = pictures[0]
    source = graph.add_buffer(
        width=first.width, height=first.height, format=first.format, time_base=Fraction(1)
    )
    graph.link_nodes(source, graph.add(name, options), graph.add("buffersink")).configure()
    for picture in pictures:
        graph.push(picture)
    return graph


def deinterlace(before: Any, picture: Any, after: Any) -> Any:
    """The picture at the time of its first field. Its neighbours show where it moves."""
    layouts = {(each.width, each.height, each.format.name) for each in (before, picture, after)}
    pictures = [before, picture, after] if len(layouts) == 1 else [picture] * 3
    graph = run_filter("bwdif", "mode=send_frame", pictures)
    graph.pull()  # `before`
    return graph.pull()


def to_nits(signal: np.ndarray, transfer: int) -> np.ndarray:
    """ITU-R BT.2100's EOTFs, from RGB (..., 3) in [0, 1] to the light of a display."""
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        return 10000 * ((root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)) ** (
            1 / 0.1593017578125
        )
    scene = np.where(
        signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    )
    return PEAK_NITS * scene * (scene @ BT2020_LUMA)[..., None] ** 0.2


@functools.cache
def tone_map(transfer: int) -> ImageFilter.Color3DLUT:
    """A table from HDR to BT.709, which keeps mid-tones and rolls highlights off.

    FFmpeg's tonemap filter takes linear light. PyAV lacks zscale to make it, and swscale needs 10 s to set up.
    """
    av = import_extra("av", "video", "reading video")
    blue, green, red = np.mgrid[:LUT_SIZE, :LUT_SIZE, :LUT_SIZE] / (LUT_SIZE - 1)  # in Pillow's order
    signal = np.stack([red, green, blue], -1).reshape(-1, LUT_SIZE, 3)
    light = (to_nits(signal, transfer) / WHITE_NITS @ BT2020_TO_BT709.T).clip(min=0)
    picture = av.VideoFrame.from_ndarray(light.astype(np.float32), format="gbrpf32le")
    graph = run_filter("tonemap", f"mobius:param=0.5:desat=0:peak={PEAK_NITS / WHITE_NITS}", [picture])
    table = graph.pull().to_ndarray().clip(0, 1) ** (1 / 2.4)  # BT.1886's gamma
    return ImageFilter.Color3DLUT(LUT_SIZE, table.ravel())


def to_image(path: object, picture: Any, converter: Any) -> Image.Image:
    """The picture as RGB. The conversion takes the colour matrix, range and transfer from its own tags."""
    av = import_extra("av", "video", "reading video")
    alpha = picture.format.has_palette or any(part.is_alpha for part in picture.format.components)
    try:
        pixels = converter.reformat(picture, format="rgba" if alpha else "rgb24").to_ndarray()
    except av.FFmpegError:
        colours = f"{picture.format.name} with colour matrix {picture.colorspace}"
        reason = f"its colours cannot be converted to RGB: {colours}; encode it again as BT.709"
        raise UnreadableError(path, reason) from None
    image = Image.fromarray(pixels)
    if picture.color_trc in (PQ, HLG):
        image = image.filter(tone_map(picture.color_trc))
    return to_display_rgb(image) if alpha else image
