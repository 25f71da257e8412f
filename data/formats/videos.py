"""Probing, seeking and decoding video files with PyAV.

Frame k is the k-th frame that comes out of a decode from the start, whatever the header says.
"""

import bisect
import itertools
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image

from data.formats.images import to_display_rgb
from data.formats.probe import (
    DEFAULT_FPS,
    SEEK_TRIES,
    Probe,
    UnreadableError,
    check_pixels,
    variable_frame_times,
)
from models.runtime.console import MissingExtraError, import_extra

MIN_AV_VERSION = 17  # earlier ones convert BT.709 video with BT.601's colours
VIDEO_SUFFIXES = set(
    ".mp4 .m4v .mov .mkv .webm .avi .ts .mts .m2ts .mpg .mpeg .wmv .flv .ogv .3gp .mxf .y4m".split()
)
# Playlist formats are left out, since they would make FFmpeg open any file or address that they name.
OPTIONS = {
    "format_whitelist": (
        "mov,matroska,avi,mpegts,mpeg,asf,flv,ogg,mxf,yuv4mpegpipe,ivf,nut,h264,hevc,m4v,mpegvideo"
    ),
    "protocol_whitelist": "file",
}
ONE_FRAME_A_PACKET = {"h264", "hevc", "vp9", "av1", "mpeg2video", "mjpeg", "prores", "dnxhd", "ffv1"}
HDR_TRANSFERS = (16, 18)  # PQ and HLG, as ITU-T H.273 numbers them
MIN_SKIPPED_FRAMES = 32  # decoding fewer is about as quick as opening the file again and seeking
Timestamps = list[tuple[Any, bool]]  # each frame's timestamp or None, and whether it is a keyframe


def import_av(purpose: str) -> ModuleType:
    """Import PyAV, or say that `purpose` needs it installed or upgraded."""
    av = import_extra("av", "video", purpose)
    if int(av.__version__.partition(".")[0]) < MIN_AV_VERSION:
        raise MissingExtraError(
            f"{purpose} needs PyAV {MIN_AV_VERSION} or later, but {av.__version__} is installed: "
            "pip install --upgrade av"
        )
    return av


@contextmanager
def open_video(path: Path) -> Iterator[Any]:
    """Open a file's first video stream that is not cover art."""
    av = import_av(f"reading {path.name}")
    filename = str(path.absolute())
    with av.open(filename, container_options=dict(OPTIONS), metadata_errors="ignore") as container:
        cover_art = av.stream.Disposition.attached_pic
        streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
        if not streams or streams[0].codec_context is None:
            raise UnreadableError(path, "it has no video stream that can be decoded")
        check_pixels(path, streams[0].height, streams[0].width)
        yield streams[0]


def decode(stream: Any) -> Iterator[Any]:
    av = import_av("reading video")
    decoder = stream.codec_context
    has_alpha = "1" in (stream.metadata.get("alpha_mode"), stream.metadata.get("ALPHA_MODE"))
    if has_alpha and decoder.name in ("vp8", "vp9"):  # only the libvpx decoders read the alpha channel
        decoder = av.CodecContext.create("libvpx-vp9" if decoder.name == "vp9" else "libvpx", "r")
    packets = (packet for packet in stream.container.demux(stream) if packet.size)
    started = False
    for packet in itertools.chain(packets, [None]):  # None flushes the decoder
        try:
            frames = decoder.decode(packet)
        except av.InvalidDataError:
            if started:
                raise
            continue  # a recording may begin between keyframes
        if frames:
            started = True
        yield from frames


def decode_from(path: Path, keyframes: list[tuple[int, int]], first: int) -> Iterator[tuple[int, Any]]:
    """Yield (index, frame) from the last keyframe up to frame `first`, or from 0 if seeking misses it."""
    earlier = [(index, pts) for index, pts in keyframes if index <= first][-SEEK_TRIES:]
    for _, seek_pts in reversed(earlier):
        key_index, key_pts = earlier[-1]  # always the target: only the place to seek to moves back
        with open_video(path) as stream:
            try:
                stream.container.seek(seek_pts, stream=stream)
                frames = decode(stream)
                head = next((frame for frame in frames if frame.pts is None or frame.pts >= key_pts), None)
            except import_av("reading video").FFmpegError:
                continue
            if head is not None and head.pts == key_pts:
                yield from enumerate(itertools.chain([head], frames), key_index)
                return
    with open_video(path) as stream:
        yield from enumerate(decode(stream))


def is_increasing(values: list[Any]) -> bool:
    return None not in values and all(a < b for a, b in itertools.pairwise(values))


def seekable_keyframes(stamps: Timestamps) -> list[tuple[int, int]]:
    """At most one (index, timestamp) in 16 frames, and none if timestamps do not identify frames."""
    if not is_increasing([pts for pts, _ in stamps]):
        return []
    last_in_block = {}
    for index, (pts, is_keyframe) in enumerate(stamps):
        if is_keyframe and index > 0:
            last_in_block[index // 16] = (index, pts)
    return list(last_in_block.values())


def timestamps_from_packets(path: Path) -> Timestamps | None:
    """Read the frames' timestamps from packet headers, without decoding the middle of the file.

    Return None unless decoding the start and the end of the file confirms them.
    """
    av = import_av("reading video")
    try:
        with open_video(path) as stream:
            if stream.codec_context.codec.canonical_name not in ONE_FRAME_A_PACKET:
                return None
            stamps = []
            decode_times = []
            for packet in stream.container.demux(stream):
                if not packet.size:
                    continue
                if packet.pts is None or packet.is_corrupt:
                    return None
                if not packet.is_discard:
                    stamps.append((packet.pts, packet.is_keyframe))
                if packet.dts is not None:
                    decode_times.append(packet.dts)
        stamps.sort()  # from decoding order to display order
        times = [pts for pts, _ in stamps]
        if not is_increasing(times) or not is_increasing(decode_times):
            return None
        with open_video(path) as stream:
            head = [frame.pts for frame in itertools.islice(decode(stream), 8)]
        last_frames = decode_from(path, seekable_keyframes(stamps), first=len(stamps))
        tail = [(index, frame.pts) for index, frame in last_frames]
    except av.FFmpegError:
        return None
    if not tail or head != times[:8]:
        return None
    tail_start, _ = tail[0]
    return stamps if tail == list(enumerate(times))[tail_start:] else None


def _is_truncated(stream: Any, stamps: Timestamps) -> bool:
    """Whether the video falls short of both the frame count and the duration that its header states."""
    if not stream.duration or stream.frames <= len(stamps) + 2:
        return False
    stated_end = (stream.start_time or 0) + stream.duration
    last_pts = stamps[-1][0] or stated_end
    return stated_end != 0 and last_pts < 0.75 * stated_end


def to_image(path: Path, frame: Any, converter: Any) -> Image.Image:
    """The frame as RGB. The conversion takes the colour matrix and range from the frame's own tags."""
    alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    try:
        pixels = converter.reformat(frame, format="rgba" if alpha else "rgb24").to_ndarray()
    except import_av("reading video").FFmpegError:
        colours = f"{frame.format.name} with colour matrix {frame.colorspace}"
        reason = f"its colours cannot be converted to RGB: {colours}; encode it again as BT.709"
        raise UnreadableError(path, reason) from None
    image = Image.fromarray(pixels)
    return to_display_rgb(image) if alpha else image


def probe_video(path: Path, thorough: bool) -> Probe:
    """Decodes every frame only if `thorough` is set or the packets' timestamps cannot be trusted."""
    av = import_av(f"reading {path.name}")
    stamps = None if thorough else timestamps_from_packets(path)
    note = ""
    with open_video(path) as stream:
        frames = decode(stream)
        if (first := next(frames, None)) is None:
            raise UnreadableError(path, "it has no frame that can be decoded")
        converter = av.video.reformatter.VideoReformatter()
        to_image(path, first, converter)  # a frame that decodes may still fail to convert
        if not stamps:
            stamps = []
            try:
                for frame in itertools.chain([first], frames):
                    if thorough and frame.key_frame:  # only a keyframe can change the colour format
                        to_image(path, frame, converter)
                    stamps.append((frame.pts, frame.key_frame))
            except av.FFmpegError:
                note = f"damaged: decoding fails after {len(stamps)} frames"
        if not note and _is_truncated(stream, stamps):
            note = f"cut short: it has {len(stamps)} of the {stream.frames} frames that its header states"
        fps = float(stream.guessed_rate or stream.average_rate or DEFAULT_FPS)
        times = []
        if is_increasing([pts for pts, _ in stamps]):
            seconds = np.array([pts - stamps[0][0] for pts, _ in stamps]) * float(stream.time_base)
            if variable_frame_times(seconds, fps):  # the stated rate does not fit, so use the mean rate
                last_frame_seconds = min(1 / fps, np.diff(seconds).max())
                fps = len(stamps) / (seconds[-1] + last_frame_seconds)
                times = variable_frame_times(seconds, fps)
        hdr = first.color_trc in HDR_TRANSFERS
        height = first.height
        width = max(1, round(first.width * (stream.sample_aspect_ratio or 1)))

    # The display matrix shows the stored pixel (x, y) at (a x + c y, b x + d y).
    matrix = first.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    if abs(b) > abs(a):
        turn = (True, b < 0, c < 0)
        height, width = width, height
    else:
        turn = (False, d < 0, a < 0)
    check_pixels(path, height, width)
    keyframes = seekable_keyframes(stamps)
    return Probe(len(stamps), height, width, round(float(fps), 6), times, keyframes, turn, note, hdr)


def runs_between_seeks(indices: list[int], keyframes: list[int]) -> Iterator[tuple[int, int]]:
    """The first and last of each run of sorted indices. A run ends where a seek would skip many frames."""
    first = indices[0]
    for index, following in itertools.pairwise(indices):
        position = bisect.bisect_right(keyframes, following)
        if position and keyframes[position - 1] - index > MIN_SKIPPED_FRAMES:
            yield first, index
            first = following
    yield first, indices[-1]


def video_frames(path: Path, probe: Probe, wanted: set[int]) -> Iterator[Image.Image]:
    """Yield the frames whose indices are `wanted`, in order, as upright RGB images."""
    turns = (Image.Transpose.TRANSPOSE, Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.FLIP_LEFT_RIGHT)
    converter = import_av("reading video").video.reformatter.VideoReformatter()
    for first, last in runs_between_seeks(sorted(wanted), [index for index, _ in probe.keyframes]):
        with closing(decode_from(path, probe.keyframes, first)) as frames:  # type: ignore[type-var]
            for index, frame in frames:
                if index >= first and index in wanted:
                    image = to_image(path, frame, converter)
                    for turn in itertools.compress(turns, probe.turn):
                        image = image.transpose(turn)
                    yield image
                if index == last:
                    break
