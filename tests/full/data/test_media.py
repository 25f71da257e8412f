"""A frame is what a viewer shows, and a window is the same frames of a full decode."""

import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from data.formats import videos
from data.formats.media import probe, read_window
from data.formats.probe import MATTE, Stride, UnreadableError
from data.formats.writer import write_clip
from models.runtime.console import MissingExtraError
from tests.footage import GREEN, card, noisy_frames, quadrants, read_frames, write_video
from tests.launch import INPUTS, REAL

MEDIA = INPUTS / "media"
CARDS = {  # frames, height, width, fps
    "media/plain.mp4": (24, 144, 256, 24),
    "media/one_frame.gif": (1, 144, 256, 24),
    "media/variable_delays.gif": (6, 144, 256, 6 / 1.72),
    "media/animated.webp": (8, 144, 256, 8),
    "media/exif_rotated.jpg": (1, 256, 144, 24),
    "media/cmyk.jpg": (1, 144, 256, 24),
    "media/phone_rotated.mp4": (24, 256, 144, 30),
    "media/variable_rate.mp4": (20, 144, 256, 9.9),
    "media/odd_size.webm": (17, 143, 255, 24),
    "media/no_frame_count.webm": (24, 144, 256, 24),
    "media/ten_bit.mp4": (24, 144, 256, 24),
    "media/bt709.mp4": (8, 144, 256, 24),
    "media/bt601.mp4": (8, 144, 256, 24),
    "media/UPPER_CASE.MOV": (17, 144, 256, 24),
    "media/海边 café.mp4": (17, 144, 256, 24),
    "damaged/good.mp4": (24, 144, 256, 24),
    "damaged/truncated_tail.mp4": (12, 144, 256, 24),
    "frames/clip": (12, 144, 256, 24),
    "layouts/gif_tree/lift/0.gif": (3, 144, 256, 10),
}


def assert_cards(frames, levels=4):
    for k, frame in enumerate(frames):
        assert np.abs(quadrants(frame) - quadrants(card(k))).max() <= levels, k


@pytest.mark.parametrize("name", CARDS)
def test_cards(name):
    frames, known = read_frames(INPUTS / name), probe(INPUTS / name)
    assert frames.dtype == np.uint8 and frames.shape == (*CARDS[name][:3], 3)
    assert (known.frames, known.height, known.width, known.fps) == pytest.approx(CARDS[name], abs=0.01)
    assert_cards(frames, 0 if name.endswith((".gif", ".webp", "clip")) else 4)


@pytest.mark.parametrize("name, codec, pix_fmt", [("a.mov", "png", "rgba"), ("a.webm", "libvpx-vp9", "yuva420p")])
def test_video_transparency(tmp_path, name, codec, pix_fmt):
    pixels = np.dstack([card(0), np.full((48, 64), 255, np.uint8)])
    pixels[:24, :32, 3] = 0
    found = quadrants(read_frames(write_video(tmp_path / name, [pixels] * 3, codec, pix_fmt=pix_fmt))[1])
    assert np.abs(found[0] - MATTE).max() <= 4 and np.abs(found[1] - GREEN).max() <= 6


@pytest.mark.skipif(not hasattr(av.VideoStream, "set_display_rotation"), reason="this PyAV cannot write a rotation")
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirror", [False, True])
def test_rotation_and_mirroring(tmp_path, degrees, mirror):
    """PyAV documents the order: a turn against the clock, and then the flip."""
    path = write_video(tmp_path / "a.mp4", [card(0)] * 2, setup=lambda s: s.set_display_rotation(degrees, hflip=mirror))
    want = np.rot90(card(0), degrees // 90)[:, :: -1 if mirror else 1]
    frame = read_frames(path)[0]
    assert frame.shape == want.shape and np.abs(quadrants(frame) - quadrants(want)).max() <= 4


def test_pixel_aspect_and_full_range(tmp_path):
    def setup(stream):
        stream.codec_context.sample_aspect_ratio, stream.codec_context.color_range = Fraction(3, 2), 2

    frames = read_frames(
        write_video(tmp_path / "a.mp4", [card(k) for k in range(3)], setup=setup, options={"crf": "5"})
    )
    assert frames.shape == (3, 48, 96, 3)
    assert_cards(frames)


def test_content_counts_and_not_the_suffix(tmp_path):
    for name, alias in [("plain.mp4", "a.gif"), ("animated.webp", "b.mp4"), ("cmyk.jpg", "c.png"), ("plain.mp4", "d")]:
        assert np.array_equal(read_frames(shutil.copy(MEDIA / name, tmp_path / alias)), read_frames(MEDIA / name))


def test_a_playlist_is_not_followed(tmp_path):
    shutil.copy(MEDIA / "plain.mp4", tmp_path / "other.mp4")
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(UnreadableError):
        probe(tmp_path / "a.mp4")


@pytest.mark.parametrize("name", ["zero_bytes.mp4", "truncated_no_index.mp4", "absent.mp4"])
def test_unreadable_files_are_named(name):
    with pytest.raises(UnreadableError, match=name):
        read_frames(INPUTS / "damaged" / name)


def test_pixel_limit(tmp_path):
    Image.new("1", (12000, 12000)).save(tmp_path / "huge.png")
    with pytest.raises(UnreadableError, match="above the limit"):
        probe(tmp_path / "huge.png")


GOP = {"g": "20", "bf": "3"}
ENCODINGS = {
    "b-frames.mp4": dict(options=GOP),
    "open-gop.mkv": dict(options=GOP | {"x264-params": "open-gop=1:b-adapt=0"}),
    "refresh.mp4": dict(options={"g": "20", "x264-params": "intra-refresh=1"}),
    "late-start.ts": dict(options=GOP, stamps=list(range(500, 590))),
    "edit-list.mp4": dict(options=GOP, stamps=list(range(-7, 83))),
    "gaps.mp4": dict(options=GOP, stamps=[k + 40 * (k // 30) for k in range(90)]),
    "no-stamps.h264": dict(options=GOP),
    "b-frames.avi": dict(options=GOP),
    "mpeg4.avi": dict(codec="mpeg4", options=GOP),
    "mpeg2.mpg": dict(codec="mpeg2video", options=GOP),
    "hevc.mp4": dict(codec="libx265", options={"x265-params": "keyint=20:log-level=none"}),
    "vp8.webm": dict(codec="libvpx", options={"g": "20"}),
    "vp9.webm": dict(codec="libvpx-vp9", options={"g": "20", "cpu-used": "8"}),
}


def assert_windows_equal_a_full_decode(path, step=7):
    with av.open(str(path)) as container:
        whole = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    known = probe(path)
    assert known.frames == len(whole)
    for first in [*range(0, len(whole) - 5, step), len(whole) - 5]:
        numbers = [first, first + 1, first + 4]
        assert np.array_equal(read_window(path, known, numbers), whole[numbers]), first


@pytest.mark.parametrize("name", ENCODINGS)
def test_windows(tmp_path, name):
    path = write_video(tmp_path / name, noisy_frames(90), **ENCODINGS[name])
    assert_windows_equal_a_full_decode(path.rename(path.with_suffix(".mp4")))


def test_windows_when_timestamps_start_again(tmp_path):
    parts = [write_video(tmp_path / f"{k}.ts", noisy_frames(80)[k : k + 40], options=GOP) for k in (0, 40)]
    (tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert_windows_equal_a_full_decode(tmp_path / "joined.ts")


def test_a_window_decodes_little_else(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", noisy_frames(400), options=GOP)
    decode, decoded = videos.decode, []
    monkeypatch.setattr(
        videos, "decode", lambda *args, **named: (decoded.append(1) or frame for frame in decode(*args, **named))
    )
    read_window(path, probe(path), range(200, 208))
    assert 8 <= len(decoded) < 80


@pytest.mark.skipif(not REAL.exists(), reason="needs ../shared")
def test_real_clips():
    counts = {
        "bigbuckbunny.mp4": 132,
        "cockatoo.mp4": 280,
        "realshort.mp4": 36,
        "newtonscradle.gif": 36,
        "tree.avi": 68,
    }
    assert {name: probe(REAL / name).frames for name in counts} == counts
    assert probe(REAL / "tree.avi").fps == pytest.approx(2.3, abs=0.05) and not probe(REAL / "tree.avi").note
    assert_windows_equal_a_full_decode(REAL / "tree.avi")


@pytest.mark.parametrize("name", ["a.gif", "a.mp4", "a"])
@pytest.mark.parametrize("size", [(48, 64), (47, 63)])
def test_written_clips_read_back(tmp_path, name, size):
    frames = np.stack([card(k) for k in (0, 1, 1, 1, 2)])[:, : size[0], : size[1]]
    write_clip(tmp_path / name, frames, 8)
    found = read_frames(tmp_path / name)
    assert found.shape == frames.shape and probe(tmp_path / name).fps == pytest.approx(
        24 if name == "a" else 8, abs=0.1
    )
    assert max(np.abs(quadrants(a) - quadrants(b)).max() for a, b in zip(found, frames, strict=True)) <= 4


@pytest.mark.parametrize("version", ["9.2.0", "14.0.1", "16.1.0"])
def test_an_old_pyav_is_refused_by_its_number(monkeypatch, version):
    monkeypatch.setattr(av, "__version__", version)
    with pytest.raises(MissingExtraError, match=f"plain.mp4 needs PyAV 17 or later, but {version} "):
        probe(MEDIA / "plain.mp4")
    monkeypatch.setattr(av, "__version__", "17.0.0rc1")
    assert probe(MEDIA / "plain.mp4").frames == 24


def test_windows_far_apart_are_read_with_a_seek_between_them(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", noisy_frames(200), options={"g": "10"})
    info, whole, decoded = probe(path), read_frames(path), []
    decode = videos.decode
    monkeypatch.setattr(
        videos, "decode", lambda *args, **named: (decoded.append(0) or frame for frame in decode(*args, **named))
    )
    numbers = [3, 4, 25, 183, 185, 3]
    assert np.array_equal(read_window(path, info, numbers), whole[numbers]) and len(decoded) < 50


def test_a_variable_rate_is_resampled_by_time():
    known = probe(MEDIA / "variable_rate.mp4")
    assert Stride(fps=5).window(known, Stride(fps=5).usable(known.frames, known.fps), 0.5) == [0, *range(10, 20)]
