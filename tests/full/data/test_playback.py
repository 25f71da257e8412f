"""Files that a plain decode shows otherwise than a player, and what an earlier scan or cache kept of them."""

import json
import shutil
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from data import records as scanning
from data.clips import file_stamp
from data.formats.media import probe, read_window
from data.formats.probe import Stride, UnreadableError
from data.formats.writer import write_clip
from models.stdit import STDiT3, STDiTConfig
from tests.datasets import manifest, scanned
from tests.footage import card, noisy_frames, quadrants, read_frames, write_video
from tests.launch import INPUTS, REAL, lines

MEDIA = INPUTS / "media"


def assert_seeks_equal_a_full_decode(path, step=1):
    known, whole = probe(path), read_frames(path)
    assert known.frames == len(whole)
    for k in range(0, len(whole), step):
        assert np.array_equal(read_window(path, known, [k])[0], whole[k]), k


def joined(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


def test_a_repeated_timestamp():
    known = probe(MEDIA / "repeated_timestamp.webm")
    assert known.fps == pytest.approx(29.8, abs=0.05)
    assert Stride(fps=16).window(known, 17, 0) == [0, 1, 4, 5, 7, 9, 10, 12, 14, 16, 18, 20, 22, 24, 26, 27, 29]


def test_timestamps_that_start_again_keep_their_pace(tmp_path):
    fast = write_video(tmp_path / "fast.ts", noisy_frames(40))
    slow = write_video(tmp_path / "slow.ts", noisy_frames(20), stamps=range(0, 60, 3))
    known = probe(joined(tmp_path / "a.ts", fast, slow))
    assert np.diff(known.times) == pytest.approx([0.04] * 40 + [0.12] * 19)
    steady = probe(joined(tmp_path / "b.ts", fast, fast))
    assert (steady.fps, steady.times, steady.corrections) == (25, [], [])


def test_a_damaged_packet_holds_the_picture():
    path = MEDIA / "damaged_packet.mp4"
    frames = read_frames(path)
    assert len(frames) == 100 and np.array_equal(frames[41], frames[40])
    assert "frame 41" in probe(path, thorough=True).note
    assert_seeks_equal_a_full_decode(path, step=3)


@pytest.mark.parametrize("lost", [20, 27])  # a keyframe, and another
@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_frames_after_damage_keep_their_numbers(tmp_path, codec, lost):
    options = {"g": "20", "x265-params": "keyint=20:scenecut=0:log-level=none", "x264-params": "scenecut=0"}
    path = write_video(tmp_path / "a.mp4", noisy_frames(80), codec, options=options)
    clean = read_frames(path)
    with av.open(str(path)) as container:
        packet = list(container.demux(video=0))[lost]
    with path.open("r+b") as file:
        file.seek(packet.pos + 4)
        file.write(b"\xff" * (packet.size - 4))
    known = probe(path)
    assert known.frames == probe(path, thorough=True).frames == 80
    assert np.array_equal(read_window(path, known, range(80))[60:], clean[60:])
    for k in range(15, 45, 3):
        read_window(path, known, [k])


def roundness(frame):
    rows, columns = np.nonzero(frame[..., 0] > 128)
    return (np.ptp(columns) + 1) / (np.ptp(rows) + 1)


def test_a_disc_stays_round_when_the_shape_changes():
    frames = read_frames(MEDIA / "shape_change.ts")
    assert [roundness(frame) for frame in frames] == pytest.approx([1] * 40, abs=0.1)


@pytest.mark.parametrize("width, pixel_aspect", [(48, 1), (48, 2), (96, 2)])
def test_a_shape_is_judged_with_its_pixel_aspect(tmp_path, width, pixel_aspect):
    def disc(name, width, pixel_aspect):
        def setup(stream):
            stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)

        y, x = np.mgrid[:48, :width] + 0.5
        inside = np.hypot(y - 24, (x - width / 2) * pixel_aspect) < 20
        return write_video(tmp_path / name, [np.dstack([inside * np.uint8(255)] * 3)] * 10, setup=setup)

    usual = disc("usual.ts", 96, 1)
    frames = read_frames(joined(tmp_path / "a.ts", usual, disc("other.ts", width, pixel_aspect), usual))
    assert [roundness(frame) for frame in frames] == pytest.approx([1] * 30, abs=0.1)


def test_a_container_crop(tmp_path):
    with av.open(str(MEDIA / "container_crop.mp4")) as source, av.open(str(tmp_path / "a.mkv"), "w") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                copy.mux(packet)
    with av.open(str(MEDIA / "container_crop.mp4")) as source:
        stored = np.stack([frame.to_ndarray(format="rgb24") for frame in source.decode(video=0)])
    for path in (MEDIA / "container_crop.mp4", tmp_path / "a.mkv"):
        assert np.array_equal(read_frames(path), stored[:, 16:64])
    assert av.logging.get_level() is None


def test_seeking_among_guessed_timestamps():
    assert_seeks_equal_a_full_decode(MEDIA / "seek.mpg", step=5)


@pytest.mark.skipif(not REAL.exists(), reason="needs ../shared")
def test_seeking_in_the_video_of_an_old_x264():
    path = REAL / "cockatoo.mp4"
    known = probe(path)
    from_start = read_window(path, replace(known, keyframes=[]), [78])
    assert np.array_equal(read_window(path, known, [78]), from_start) and known.corrections == ["resynchronised"]


@pytest.mark.parametrize("name", ["hlg.mov", "pq.mov"])
def test_hdr_is_tone_mapped(name):
    *colours, white = quadrants(read_frames(MEDIA / name)[0])
    assert np.abs(colours - quadrants(card(0))[:3]).max() <= 20
    assert white == pytest.approx([224] * 3, abs=6)  # which leaves room for highlights


def write_interlaced(path, count=40):
    """A bar that moves 3 pixels a field, bottom field first. Returns the frames at the first fields' times."""

    def bar(field):
        return np.roll(np.pad(np.full((48, 16, 3), 255, np.uint8), ((0, 0), (0, 48), (0, 0))), 3 * field, 1)

    woven = [np.where(np.arange(48)[:, None, None] % 2, bar(2 * k), bar(2 * k + 1)) for k in range(count)]
    write_video(path, woven, options={"crf": "5", "g": "16", "flags": "+ildct"})
    return np.stack([bar(2 * k) for k in range(count)])


def test_interlaced_video_is_not_combed(tmp_path):
    progressive = write_interlaced(tmp_path / "a.mp4")
    frames = read_frames(tmp_path / "a.mp4").astype(int)
    assert np.abs(np.diff(frames, axis=1)).mean() < 2  # 24 if combed
    assert np.abs(frames - progressive).mean() < 2
    assert_seeks_equal_a_full_decode(tmp_path / "a.mp4", step=4)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_tiff_of_unknown_range_is_skipped(tmp_path, dtype):
    Image.fromarray(np.full((16, 16), 200, dtype)).save(tmp_path / "a.tif")
    with pytest.raises(UnreadableError, match="no standard range"):
        probe(tmp_path / "a.tif")


@pytest.mark.parametrize("value", [np.uint16(200 * 257), np.float32(200 / 255)])
def test_a_tiff_of_known_range_is_scaled(tmp_path, value):
    Image.fromarray(np.full((16, 16), value)).save(tmp_path / "a.tif")
    assert (read_frames(tmp_path / "a.tif") == 200).all()


def test_only_files_whose_frames_change_lose_their_cache_entries(tmp_path, monkeypatch):
    changed = "hlg.mov repeated_timestamp.webm shape_change.ts container_crop.mp4 seek.mpg".split()
    same = "plain.mp4 variable_rate.mp4 no_frame_count.webm phone_rotated.mp4 animated.webp".split()
    (data := tmp_path / "data").mkdir()
    for name in changed + same:
        shutil.copy(MEDIA / name, data)
    write_interlaced(data / "interlaced.mp4", count=8)
    *_, fresh = scanned(data, tmp_path)

    # An index as release 0.2 wrote it, which knew nothing of the corrections.
    old = lines(tmp_path / "data.jsonl")
    for record in old:
        kept = {"stamp", "times", "keyframes", "turn"}
        record["probe"] = {key: value for key, value in record["probe"].items() if key in kept}
        record["probe"] |= {"hdr": True} if record["path"].endswith("hlg.mov") else {}
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in old))
    opened = []
    monkeypatch.setattr(scanning, "probe", lambda path, thorough: opened.append(path.name) or probe(path, thorough))
    train, _, records = scanned(data, tmp_path)
    assert records == fresh and "animated.webp" not in opened
    opened.clear()
    assert scanned(data, tmp_path)[2] == fresh and not opened

    def old_key(path):
        settings = "Stride(interval=1, fps=None) Resize(antialias=True, stretch=False) False"
        return f"{str(path)!a} {file_stamp(path)} {settings}"

    keys = {train.key(row) for row in range(len(records))}
    assert {path.name for path in data.iterdir() if old_key(path) in keys} == set(same)


def test_a_sample_plays_at_the_exact_rate(tmp_path):
    path = write_video(tmp_path / "a.mp4", noisy_frames(12), rate=Fraction(24000, 1001))
    train, _, _ = scanned(path, tmp_path / "out", stride=Stride(2))
    write_clip(tmp_path / "b.mp4", read_frames(path), train.fps)
    assert probe(tmp_path / "b.mp4").fps == pytest.approx(11.988, abs=1e-3)


def test_the_model_is_conditioned_on_whole_rates():
    model = STDiT3(STDiTConfig(hidden_size=8, depth=1, num_heads=1, caption_channels=4, model_max_length=2))
    seen = []
    model.fps_embedder.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].flatten().tolist()))
    rates = torch.tensor([11.988, 0.5, 24])
    model(torch.zeros(3, 4, 2, 2, 2), torch.zeros(3), torch.zeros(3, 2, 4), None, rates, (16, 16))
    assert seen == [11, 1, 24]


def test_a_long_manifest_is_not_trusted_for_cache_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "TRUST_ABOVE", 0)
    path = manifest(tmp_path, {"path": str(MEDIA / "hlg.mov"), "num_frames": 12, "height": 48, "width": 64})
    assert scanned(path, tmp_path / "out", cached=True)[0].key(0).endswith(" tone-mapped")
