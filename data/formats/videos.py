"""Video files, through PyAV. Frame k is the k-th picture of a decode from the start, whatever the header says."""

import itertools
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from data.formats.images import to_display_rgb
from data.formats.probe import DEFAULT_FPS, Probe, UnreadableError, check_pixels, variable_frame_times
from models.runtime.console import import_extra

VIDEO_SUFFIXES = set(
    ".mp4 .m4v .mov .mkv .webm .avi .ts .mts .m2ts .mpg .mpeg .wmv .flv .ogv .3gp .mxf .y4m".split()
)
# No playlists, which would make FFmpeg open whatever files and addresses they name.
OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,asf,flv,ogg,mxf,yuv4mpegpipe,ivf,nut,h264,hevc,m4v,mpegvideo",
    "protocol_whitelist": "file",
}
ONE_FRAME_A_PACKET = {"h264", "hevc", "vp9", "av1", "mpeg2video", "mjpeg", "prores", "dnxhd", "ffv1"}
Timestamps = list[tuple[Any, bool]]  # each frame's timestamp or None, and whether it is a keyframe


@contextmanager
def open_video(path: Path) -> Iterator[Any]:
    """The video stream of a file."""
    av = import_extra("av", "video", f"reading {path.name}")
    with av.open(
        str(path.absolute()), container_options=dict(OPTIONS), metadata_errors="ignore"
    ) as container:
        streams = [
            s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic
        ]
        if not streams or streams[0].codec_context is None:
            raise UnreadableError(path, "it has no video stream that can be decoded")
        check_pixels(path, streams[0].height, streams[0].width)
        yield streams[0]


def decode(stream: Any) -> Iterator[Any]:
    av = import_extra("av", "video", "reading video")
    decoder, started = stream.codec_context, False
    if "1" in (stream.metadata.get("alpha_mode"), stream.metadata.get("ALPHA_MODE")) and decoder.name in (
        "vp8",
        "vp9",
    ):
        decoder = av.CodecContext.create(
            "libvpx" + "-vp9" * (decoder.name == "vp9"), "r"
        )  # only these read alpha
    for packet in itertools.chain((p for p in stream.container.demux(stream) if p.size), [None]):
        try:
            frames = decoder.decode(packet)
        except av.InvalidDataError:
            if started:
                raise
            continue  # a recording may begin between keyframes
        started = started or bool(frames)
        yield from frames


def decode_from(path: Path, keyframes: list[tuple[int, int]], first: int) -> Iterator[tuple[int, Any]]:
    """Numbered frames from the last keyframe at or before frame `first`, or from the start if seeking misses it."""
    earlier = [keyframe for keyframe in keyframes if keyframe[0] <= first][-3:]
    for _, aim in reversed(earlier):  # some containers land after the place asked for
        number, stamp = earlier[-1]
        with open_video(path) as stream:
            try:
                stream.container.seek(aim, stream=stream)
                frames = decode(stream)
                head = next((frame for frame in frames if frame.pts is None or frame.pts >= stamp), None)
            except import_extra("av", "video", "reading video").FFmpegError:
                continue
            if head is not None and head.pts == stamp:
                yield from enumerate(itertools.chain([head], frames), number)
                return
    with open_video(path) as stream:
        yield from enumerate(decode(stream))


def is_increasing(values: list[Any]) -> bool:
    return None not in values and all(a < b for a, b in itertools.pairwise(values))


def seekable_keyframes(stamps: Timestamps) -> list[tuple[int, int]]:
    """At most one in 16 frames, and none if timestamps do not identify frames."""
    if not is_increasing([stamp for stamp, _ in stamps]):
        return []
    return list(
        {
            number // 16: (number, stamp) for number, (stamp, key) in enumerate(stamps) if key and number
        }.values()
    )


def timestamps_from_packets(path: Path) -> Timestamps | None:
    """Without decoding the middle of the file. None unless decoding its start and its end confirms them."""
    av = import_extra("av", "video", "reading video")
    try:
        with open_video(path) as stream:
            if stream.codec_context.codec.canonical_name not in ONE_FRAME_A_PACKET:
                return None
            packets = [
                (p.pts, p.is_keyframe, p.dts, p.is_discard, p.is_corrupt)
                for p in stream.container.demux(stream)
                if p.size
            ]
        if any(pts is None or corrupt for pts, _, _, _, corrupt in packets):
            return None
        stamps = sorted((pts, key) for pts, key, _, discard, _ in packets if not discard)
        times = [stamp for stamp, _ in stamps]
        if not is_increasing(times) or not is_increasing(
            [packet[2] for packet in packets if packet[2] is not None]
        ):
            return None
        with open_video(path) as stream:
            head = [frame.pts for frame in itertools.islice(decode(stream), 8)]
        tail = [
            (number, frame.pts)
            for number, frame in decode_from(path, seekable_keyframes(stamps), len(stamps))
        ]
    except av.FFmpegError:
        return None
    return stamps if tail and head == times[:8] and tail == list(enumerate(times))[tail[0][0] :] else None


def probe_video(path: Path, thorough: bool) -> Probe:
    av = import_extra("av", "video", f"reading {path.name}")
    stamps, note = (None if thorough else timestamps_from_packets(path)) or [], ""
    with open_video(path) as stream:
        frames = decode(stream)
        if (first := next(frames, None)) is None:
            raise UnreadableError(path, "it has no frame that can be decoded")
        if not stamps:
            try:
                for frame in itertools.chain([first], frames):
                    stamps.append((frame.pts, frame.key_frame))
            except av.FFmpegError:
                note = f"damaged: decoding fails after {len(stamps)} frames"
        stated = stream.duration and stream.frames and (stream.start_time or 0) + stream.duration
        if (
            not note
            and stream.frames > len(stamps) + 2
            and stated
            and (stamps[-1][0] or stated) < 0.75 * stated
        ):
            note = f"cut short: it has {len(stamps)} of the {stream.frames} frames that its header states"
        fps, times = float(stream.guessed_rate or stream.average_rate or DEFAULT_FPS), []
        if is_increasing([stamp for stamp, _ in stamps]):
            seconds = np.array([stamp - stamps[0][0] for stamp, _ in stamps]) * float(stream.time_base)
            if variable_frame_times(seconds, fps):
                fps = len(stamps) / (seconds[-1] + min(1 / fps, np.diff(seconds).max()))
                times = variable_frame_times(seconds, fps)
        height, width = first.height, max(1, round(first.width * (stream.sample_aspect_ratio or 1)))

    # The display matrix shows the stored pixel (x, y) at (a x + c y, b x + d y).
    matrix = first.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    turn = (True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)
    height, width = (width, height) if turn[0] else (height, width)
    check_pixels(path, height, width)
    return Probe(
        len(stamps), height, width, round(float(fps), 6), times, seekable_keyframes(stamps), turn, note
    )


def video_frames(path: Path, probe: Probe, wanted: set[int]) -> Iterator[Image.Image]:
    turns = (Image.Transpose.TRANSPOSE, Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.FLIP_LEFT_RIGHT)
    converter, last = (
        import_extra("av.video.reformatter", "video", "reading video").VideoReformatter(),
        max(wanted),
    )
    with closing(decode_from(path, probe.keyframes, min(wanted))) as frames:  # type: ignore[type-var]
        for number, frame in frames:
            if number in wanted:
                alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
                # The conversion takes the colour matrix and range from the frame's own tags.
                image = Image.fromarray(
                    converter.reformat(frame, format="rgba" if alpha else "rgb24").to_ndarray()
                )
                for turn in itertools.compress(turns, probe.turn):
                    image = image.transpose(turn)
                yield to_display_rgb(image) if alpha else image
            if number == last:
                return
