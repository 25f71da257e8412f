"""Scanning video files: their damage, colours, frame rates and segments."""

import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from data.formats.probe import Stride
from data.formats.writer import write_clip
from tests.datasets import manifest, scanned
from tests.footage import card, gif_folder, noisy_frames, read_frames, write_video
from tests.launch import INPUTS


def test_a_dry_run_decodes_everything(tmp_path):
    path = write_video(tmp_path / "a.mp4", noisy_frames(200), options={"g": "20"})
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2] + b"\xff" * 6000 + content[len(content) // 2 + 6000 :])
    assert scanned(path, tmp_path / "out")[2]["a.mp4"]["frames"] == 200
    assert "damaged" in scanned(path, tmp_path / "out", thorough=True)[2]["a.mp4"]["reason"]


def test_wrong_manifests(tmp_path, capsys):
    _, _, records = scanned(INPUTS / "manifests/stale_num_frames.csv", tmp_path)
    assert [(r["frames"], r["height"]) for r in records.values()] == [(24, 144), (8, 144), (24, 256)]
    assert [r["reason"][:8] for r in records.values()] == ["mismatch", "", "mismatch"]
    assert len(scanned(INPUTS / "manifests/missing_file.csv", tmp_path)[0].sizes) == 2
    assert "moved_away.mp4: no such file" in capsys.readouterr().out


def test_a_long_manifest_is_trusted_until_a_file_is_read(tmp_path, capsys):
    shutil.copy(INPUTS / "media/phone_rotated.mp4", tmp_path / "a.mp4")  # names decide the order and the split
    rows = ["a.mp4,x,240,144,256"] + [f"absent{n}.mp4,x,24,144,256" for n in range(10_000)]
    (tmp_path / "m.csv").write_text("path,text,num_frames,height,width\n" + "\n".join(rows))
    train, val, records = scanned(tmp_path / "m.csv", tmp_path / "out")
    assert len(train.sizes) + len(val.sizes) == 10_001 and not any("probe" in record for record in records.values())
    for _ in range(2):
        assert train.window(0, (4, 16, 16), 0.99)["fps"] == 30
    assert capsys.readouterr().out.count("frames 240 but the file has 24") == 1


@pytest.mark.parametrize("name", ["a.mp4", "a.gif", "a"])
def test_a_row_is_its_segment_and_box(tmp_path, name):
    if name == "a.mp4":
        write_video(tmp_path / name, noisy_frames(90), options={"g": "20"})
    else:
        write_clip(tmp_path / name, np.stack(noisy_frames(90)), 10)
    whole = torch.from_numpy(read_frames(tmp_path / name)).permute(3, 0, 1, 2)
    path = manifest(
        tmp_path, *({"path": name, "cut": [k, k + 30], "crop": [40, 56, 8, 24], "num_frames": 30} for k in (0, 55))
    )
    for memory in (0, 1 << 20):  # the second scan also reuses the first one's probes
        train, _, records = scanned(path, tmp_path / "out", spans=lambda row: [(0, 50, "early"), (50, 90, "late")])
        train.memory = memory
        assert train.sizes.tolist() == [[30, 16, 16]] * 2 and not records[name]["reason"]
        for row, start, first in [(0, 0, 0), (0, 0.999, 26), (1, 0, 55), (1, 0.999, 81)]:
            sample = train.sample(row, (4, 16, 16), Mock(random=lambda start=start: start))
            assert sample["frames"].tolist() == list(range(first, first + 4)) and bool(train.kept) == bool(memory)
            assert torch.equal(sample["video"], whole[:, first : first + 4, 8:24, 40:56])
            assert sample["text"] == train.text(row, 4, start) == ["early", "late"][row]


def test_a_segment_has_its_own_frame_rate(tmp_path):
    write_video(tmp_path / "a.mp4", [card(k) for k in range(20)], stamps=[*range(10), *range(10, 60, 5)])
    path = manifest(tmp_path, *({"path": "a.mp4", "cut": cut} for cut in ([0, 10], [10, 18], [5, 13])))
    train, _, _ = scanned(path, tmp_path / "out", stride=Stride(fps=10))
    assert [train.record(row)["fps"] for row in range(3)] == [25, 5, 10]
    greys = train.window(2, (4, 16, 16), 0)["video"][0, :, 12, 12]
    assert ((greys - 16) / 8).round().tolist() == [5, 7, 10, 10]


def test_the_plan_counts_mixed_rates(tmp_path, capsys):
    def plan(*names, **source):
        rows = [{"path": f"{INPUTS}/media/{name}"} for name in names]
        scanned(manifest(tmp_path, *rows), tmp_path / "out", **source)
        return capsys.readouterr().out

    mixed = ["phone_rotated.mp4", "plain.mp4", "bt709.mp4", "cmyk.jpg"]
    assert "mixed frame rates: 2 at 24 fps, 1 at 30 fps. --fps" in plan(*mixed)
    assert "varies within 1 clip" in plan("variable_rate.mp4")
    quiet = plan(*mixed, stride=Stride(fps=24)) + plan("phone_rotated.mp4", "cmyk.jpg")
    assert "mixed frame" not in quiet


def test_the_scan_finds_a_failing_colour_conversion(tmp_path):
    data = gif_folder(tmp_path / "data", clips=1)
    shutil.copy(INPUTS / "media/ycgco.mp4", data)
    parts = [
        write_video(tmp_path / f"{matrix}.h264", noisy_frames(8), options={"x264-params": f"colormatrix={matrix}"})
        for matrix in ("bt709", "YCgCo")
    ]
    (data / "later.mp4").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert scanned(data, tmp_path / "out")[2]["ycgco.mp4"]["status"] == "skipped"
    train, _, records = scanned(data, tmp_path / "out", thorough=True)
    assert len(train.sizes) == 1
    assert all("cannot be converted" in records[name]["reason"] for name in ("ycgco.mp4", "later.mp4"))
