"""Probing, seeking and decoding video files with PyAV.

Frame k is the k-th frame that a player shows from the start, whatever the header says.
"""

import bisect
import heapq
import itertools
import math
import re
import threading
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from data.formats.display import HLG, PQ, deinterlace, to_image
from data.formats.probe import (
    DEFAULT_FPS,
    MATTE,
    SEEK_TRIES,
    Probe,
    UnreadableError,
    check_pixels,
    variable_frame_times,
)
from data.formats.tars import File, Member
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
    "protocol_whitelist": "file,subfile",
}
ONE_FRAME_A_PACKET = {"h264", "hevc", "vp9", "av1", "mpeg2video", "mjpeg", "prores", "dnxhd", "ffv1"}
PROGRAM_STREAM = "mpeg"  # .mpg stores few timestamps. FFmpeg guesses the others, at times wrongly
ASPECT_TOLERANCE = 0.03  # a change of resolution rounds the sides, and so alters the shape a little
LOG_LOCK = threading.Lock()  # FFmpeg has one log level for all threads
MIN_SKIPPED_FRAMES = 32  # decoding fewer is about as quick as opening the file again and seeking
Timestamps = list[tuple[Any, bool]]  # each frame's timestamp or None, and whether it is a keyframe


class Frame(NamedTuple):
    picture: Any  # PyAV's
    pts: Any  # the timestamp, or None
    aspect: float  # width over height as the codec states it, with its pixel aspect ratio
    held: bool = False  # this frame is lost, and the picture is the one before it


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
def open_video(path: File) -> Iterator[Any]:
    """Open a file's first video stream that is not cover art."""
    av = import_av(f"reading {path.name}")
    if isinstance(path, Member):
        filename = f"subfile,,start,{path.offset},end,{path.offset + path.size},,:{path.shard}"
    else:
        filename = str(path.absolute())
    with av.open(filename, container_options=dict(OPTIONS), metadata_errors="ignore") as container:
        cover_art = av.stream.Disposition.attached_pic
        streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
        if not streams or streams[0].codec_context is None:
            raise UnreadableError(path, "it has no video stream that can be decoded")
        check_pixels(path, streams[0].height, streams[0].width)
        yield streams[0]


def container_border(stream: Any) -> list[int]:
    """The left, right, top and bottom pixels that the container hides. PyAV gives them only in FFmpeg's log."""
    log = import_av("reading video").logging
    with LOG_LOCK, log.Capture(local=False):  # which keeps other threads' messages off the terminal
        level = log.get_level()
        log.set_level(log.INFO)
        try:
            description = stream.container.dumps_format()
        finally:
            log.set_level(level)
    pattern = rf"Stream #0:{stream.index}\D(?:(?!Stream #).)*?Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)"
    match = re.search(pattern, description, re.S | re.I)
    border = [int(pixels) for pixels in match.groups()] if match else []
    return border if any(border) else []


def decode(stream: Any, hold: bool) -> Iterator[Frame]:
    """With `hold`, each packet gives one frame: if it is damaged, the picture before it stays on screen."""
    av = import_av("reading video")
    decoder = stream.codec_context
    has_alpha = "1" in (stream.metadata.get("alpha_mode"), stream.metadata.get("ALPHA_MODE"))
    if has_alpha and decoder.name in ("vp8", "vp9"):  # only the libvpx decoders read the alpha channel
        decoder = av.CodecContext.create("libvpx-vp9" if decoder.name == "vp9" else "libvpx", "r")
    packets = (packet for packet in stream.container.demux(stream) if packet.size)
    due: list[int] = []  # a heap of the timestamps of packets whose frames have not come out
    shown = None
    for packet in itertools.chain(packets, [None]):  # None flushes the decoder
        if hold and packet is not None and packet.pts is not None and not packet.is_discard:
            heapq.heappush(due, packet.pts)
        try:
            pictures = decoder.decode(packet)
        except av.FFmpegError as error:
            starts_late = shown is None and isinstance(error, av.InvalidDataError)  # between keyframes
            if hold or starts_late:
                continue
            raise
        for picture in pictures:
            if hold and picture.pts not in due:  # it comes too late, after damage
                continue
            while due and due[0] <= picture.pts:
                pts = heapq.heappop(due)
                if shown and pts < picture.pts:
                    yield shown._replace(pts=pts, held=True)
            if shown is None or picture.key_frame:  # the decoder runs ahead, so it is asked only here
                pixel_aspect = float(decoder.sample_aspect_ratio or 1)
            shown = Frame(picture, picture.pts, picture.width * pixel_aspect / picture.height)
            yield shown


def decode_from(
    path: File, keyframes: list[tuple[int, int]], first: int, hold: bool
) -> Iterator[tuple[int, Frame]]:
    """Yield (index, frame) from the last keyframe up to frame `first`, or from 0 if seeking misses it."""
    earlier = [(index, pts) for index, pts in keyframes if index <= first][-SEEK_TRIES:]
    for _, seek_pts in reversed(earlier):
        key_index, key_pts = earlier[-1]  # always the target: only the place to seek to moves back
        with open_video(path) as stream:
            try:
                # Only the first packet names the encoder, whose known bugs the decoder has to follow.
                with suppress(import_av("reading video").InvalidDataError):
                    next(stream.container.demux(stream)).decode()
                stream.container.seek(seek_pts, stream=stream)
                frames = decode(stream, hold)
                head = next((frame for frame in frames if frame.pts is None or frame.pts >= key_pts), None)
            except import_av("reading video").FFmpegError:
                continue
            # A wrongly guessed timestamp shows as a frame that is no keyframe.
            if head is not None and head.pts == key_pts and head.picture.key_frame:
                yield from enumerate(itertools.chain([head], frames), key_index)
                return
    with open_video(path) as stream:
        yield from enumerate(decode(stream, hold))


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


def timestamps_from_packets(path: File) -> tuple[Timestamps, list[Frame]]:
    """The frames' timestamps from packet headers, and the last frame. The middle of the file is not decoded.

    Both lists are empty unless decoding the start and the end of the file confirms the timestamps.
    """
    av = import_av("reading video")
    try:
        with open_video(path) as stream:
            if stream.codec_context.codec.canonical_name not in ONE_FRAME_A_PACKET:
                return [], []
            stamps = []
            decode_times = []
            for packet in stream.container.demux(stream):
                if not packet.size:
                    continue
                if packet.pts is None or packet.is_corrupt:
                    return [], []
                if not packet.is_discard:
                    stamps.append((packet.pts, packet.is_keyframe))
                if packet.dts is not None:
                    decode_times.append(packet.dts)
        stamps.sort()  # from decoding order to display order
        times = [pts for pts, _ in stamps]
        if not is_increasing(times) or not is_increasing(decode_times):
            return [], []
        with open_video(path) as stream:
            head = [frame.pts for frame in itertools.islice(decode(stream, hold=False), 8)]
        tail = []
        for index, frame in decode_from(path, seekable_keyframes(stamps), first=len(stamps), hold=False):
            tail.append((index, frame.pts))
    except av.FFmpegError:
        return [], []
    if not tail or head != times[:8]:
        return [], []
    tail_start, _ = tail[0]
    return (stamps, [frame]) if tail == list(enumerate(times))[tail_start:] else ([], [])


def _is_truncated(stream: Any, stamps: Timestamps) -> bool:
    """Whether the video falls short of both the frame count and the duration that its header states."""
    if not stream.duration or stream.frames <= len(stamps) + 2:
        return False
    stated_end = (stream.start_time or 0) + stream.duration
    last_pts = stamps[-1][0] or stated_end
    return stated_end != 0 and last_pts < 0.75 * stated_end


def stated_rate(stream: Any) -> float:
    return float(stream.guessed_rate or stream.average_rate or DEFAULT_FPS)


def frame_timing(stream: Any, stamps: Timestamps) -> tuple[float, list[float]]:
    """The mean frame rate, and the frames' start times in seconds if the rate varies."""
    fps = stated_rate(stream)
    ticks = [pts for pts, _ in stamps]
    if None in ticks or len(set(ticks)) == 1:
        return fps, []
    seconds = (np.array(ticks) - ticks[0]) * float(stream.time_base)
    if not is_increasing(ticks):
        if stream.container.format.name == PROGRAM_STREAM:
            return fps, []
        # Where the clock starts again, as in joined files, time goes on. Lesser disorder is sorted out.
        steps = np.diff(seconds)
        restarts = (steps < -1) | ((steps < 0) & (seconds[1:] <= 0))
        steps[restarts] = np.median(np.abs(steps[steps != 0]))
        seconds = np.sort(np.cumsum([0, *steps]))
        seconds -= seconds[0]
        drift = np.abs(seconds * fps - np.arange(len(seconds))).max()
        if drift < 1.5:  # a repeated timestamp is a frame off
            return fps, []
    if variable_frame_times(seconds, fps):  # the stated rate does not fit, so use the mean rate
        last_frame_seconds = min(1 / fps, np.diff(seconds).max())
        fps = len(stamps) / (seconds[-1] + last_frame_seconds)
    return fps, variable_frame_times(seconds, fps)


def changes_shape(frame: Frame, first_aspect: float) -> bool:
    return not math.isclose(frame.aspect, first_aspect, rel_tol=ASPECT_TOLERANCE)


def has_x264_bug(picture: Any) -> bool:
    """Whether this first picture is 4:4:4 from an x264 before build 151, which departed from the standard."""
    build = re.search(rb"x264 - core (\d+)", bytes(picture.side_data.get("SEI_UNREGISTERED") or b""))
    return build is not None and int(build[1]) < 151 and picture.format.chroma_width() == picture.width


def frame_corrections(frame: Frame, first: Frame) -> set[str]:
    needed = {
        "tone-mapped": frame.picture.color_trc in (PQ, HLG),
        "deinterlaced": frame.picture.interlaced_frame,
        "letterboxed": changes_shape(frame, first.aspect),
        "held": frame.held,
    }
    return {name for name, is_needed in needed.items() if is_needed}


def probe_video(path: File, thorough: bool) -> Probe:
    """Decodes every frame only if `thorough` is set or the packets' timestamps cannot be trusted."""
    av = import_av(f"reading {path.name}")
    packet_stamps, tail = timestamps_from_packets(path)
    hold = bool(packet_stamps)
    note = ""
    with open_video(path) as stream:
        frames = decode(stream, hold)
        if (first := next(frames, None)) is None:
            raise UnreadableError(path, "it has no frame that can be decoded")
        converter = av.video.reformatter.VideoReformatter()
        to_image(path, first.picture, converter)  # a frame that decodes may still fail to convert
        decoded = []
        corrections = set()
        try:
            for frame in itertools.chain([first], tail if hold and not thorough else frames):
                if thorough and frame.picture.key_frame:  # only a keyframe can change the colour format
                    to_image(path, frame.picture, converter)
                decoded.append((frame.pts, frame.picture.key_frame))
                corrections |= frame_corrections(frame, first)
                if frame.held and not note:
                    note = f"damaged: frame {len(decoded) - 1} is lost, so the one before it repeats"
        except av.FFmpegError:
            note = f"damaged: decoding fails after {len(decoded)} frames"
        stamps = packet_stamps or decoded
        if not note and _is_truncated(stream, stamps):
            note = f"cut short: it has {len(stamps)} of the {stream.frames} frames that its header states"
        fps, times = frame_timing(stream, stamps)
        keyframes = seekable_keyframes(stamps)
        if not is_increasing([pts for pts, _ in stamps]) and (times or fps != stated_rate(stream)):
            corrections.add("retimed")
        if keyframes and (stream.container.format.name == PROGRAM_STREAM or has_x264_bug(first.picture)):
            corrections.add("resynchronised")
        if border := container_border(stream):
            corrections.add("cropped")
        left, right, top, bottom = border or (0, 0, 0, 0)
        height = first.picture.height - top - bottom
        width = max(1, round((first.picture.width - left - right) * (stream.sample_aspect_ratio or 1)))

    # The display matrix shows the stored pixel (x, y) at (a x + c y, b x + d y).
    matrix = first.picture.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    if abs(b) > abs(a):
        turn = (True, b < 0, c < 0)
        height, width = width, height
    else:
        turn = (False, d < 0, a < 0)
    check_pixels(path, height, width)
    return Probe(
        frames=len(stamps), height=height, width=width, fps=round(float(fps), 6), times=times,
        keyframes=keyframes, turn=turn, note=note, hold=hold, border=border, aspect=round(first.aspect, 4),
        corrections=sorted(corrections),
    )  # fmt: skip


def runs_between_seeks(indices: list[int], keyframes: list[int]) -> Iterator[tuple[int, int]]:
    """The first and last of each run of sorted indices. A run ends where a seek would skip many frames."""
    first = indices[0]
    for index, following in itertools.pairwise(indices):
        position = bisect.bisect_right(keyframes, following)
        if position and keyframes[position - 1] - index > MIN_SKIPPED_FRAMES:
            yield first, index
            first = following
    yield first, indices[-1]


def with_neighbours(frames: Iterator[tuple[int, Frame]]) -> Iterator[tuple[int, Frame, Frame, Frame]]:
    """(index, the frame before, the frame, the frame after). At either end a frame is its own neighbour."""
    if (head := next(frames, None)) is None:
        return
    index, frame = head
    before = frame
    with suppress(import_av("reading video").FFmpegError):  # damage ends the video
        for _, after in frames:
            yield index, before, frame, after
            before, frame = frame, after
            index += 1
    yield index, before, frame, frame


def show(path: File, probe: Probe, frame: Frame, converter: Any) -> Image.Image:
    """The frame as an upright RGB image. One of another shape than the first gets bars, as in a player."""
    image = to_image(path, frame.picture, converter)
    if probe.border:
        left, right, top, bottom = probe.border
        image = ImageOps.crop(image, (left, top, right, bottom))
    turns = (Image.Transpose.TRANSPOSE, Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.FLIP_LEFT_RIGHT)
    for turn in itertools.compress(turns, probe.turn):
        image = image.transpose(turn)
    if changes_shape(frame, probe.aspect):
        height, width = probe.uncropped or (probe.height, probe.width)
        widening = probe.aspect / frame.aspect if probe.turn[0] else frame.aspect / probe.aspect
        fitted = (math.ceil(width * min(1, widening)), math.ceil(height / max(1, widening)))
        image = ImageOps.pad(image.resize(fitted), (width, height), color=MATTE)
    return image


def video_frames(path: File, probe: Probe, wanted: Collection[int]) -> Iterator[Image.Image]:
    """Yield the frames whose indices are `wanted`, in order, as a player shows them."""
    converter = import_av("reading video").video.reformatter.VideoReformatter()
    for first, last in runs_between_seeks(sorted(wanted), [index for index, _ in probe.keyframes]):
        # Deinterlacing needs the frame before the first.
        with closing(decode_from(path, probe.keyframes, first - 1, probe.hold)) as frames:  # type: ignore[type-var]
            for index, before, frame, after in with_neighbours(frames):
                if index >= first and index in wanted:
                    if frame.picture.interlaced_frame:
                        frame = frame._replace(
                            picture=deinterlace(before.picture, frame.picture, after.picture)
                        )
                    yield show(path, probe, frame, converter)
                if index == last:
                    break
