"""The scan: data.jsonl, the held-out files, segments, and files that fail later."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from data import records as scanning
from data.buckets import parse_buckets, read_buckets, single_size_buckets
from data.clips import Source
from data.dataset import Index
from data.formats.probe import Stride
from data.formats.writer import write_clip
from data.loader import load_batch
from data.sampler import fixed_batch_specs
from data.scan import scan
from models.runtime.console import InputError
from tests.datasets import index_in, manifest, scanned
from tests.footage import gif_folder, noisy_frames
from tests.launch import INPUTS, lines


def test_names_and_captions_as_people_type_them(clips, tmp_path):
    (tmp_path / "m.csv").write_text(f"path,text\n{clips}/CLIP0X.GIF,a\n{clips}/clip1x.gif,{'x' * 20_001}\n,lost\n")
    train, _, records = scanned(tmp_path / "m.csv", tmp_path / "out")
    assert len(train.sizes) == 1 and records["clip0x.gif"]["frames"] == 6 and "limit" in records["clip1x.gif"]["reason"]
    assert len(records) == 3


def test_held_out_files_depend_on_their_names_only(tmp_path):
    data = gif_folder(tmp_path / "data", clips=0, stills=49)
    train, val, _ = scanned(data, tmp_path / "out")
    assert train is val
    train, val, records = scanned(gif_folder(data, clips=0, stills=75), tmp_path / "out")
    held = {name for name, record in records.items() if record["split"] == "valid"}
    assert (len(train.sizes), len(held)) == (72, 3) and held == {Path(val.record(r)["path"]).name for r in range(3)}
    _, _, records = scanned(data.rename(tmp_path / "moved"), tmp_path / "out")
    assert held == {name for name, record in records.items() if record["split"] == "valid"}
    assert held == {"clip54x.png", "clip51x.png", "clip43x.png"}, "a stored run must go on with its own split"


def test_each_split_keeps_its_own_files_sizes(tmp_path):
    for number in range(50):
        write_clip(tmp_path / f"{number}.gif", np.zeros((4, 8, 8 + number, 3), np.uint8), 10)
    train, val, _ = scanned(tmp_path, tmp_path / "out")
    assert (len(train.sizes), len(val.sizes)) == (48, 2)
    for split in (train, val):
        numbers = [int(Path(split.record(row)["path"]).stem) for row in range(len(split.sizes))]
        assert split.sizes.tolist() == [[4, 8, 8 + number] for number in numbers]


def test_a_separate_validation_set_replaces_the_held_out_files(clips, tmp_path):
    source = Source(gif_folder(tmp_path / "data", clips=0, stills=50), single_size_buckets((16, 16), 4, 2))
    [(train, val)] = scan([source], clips, index_in(tmp_path), thorough=False)
    assert (len(train.sizes), len(val.sizes)) == (50, 13)
    splits = {(Path(record["path"]).parent, record["split"]) for record in lines(tmp_path / "data.jsonl")}
    assert splits == {(source.path, "train"), (clips, "valid")}


def test_a_dry_run_trusts_no_manifest(clips, tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "TRUST_ABOVE", 1)
    sizes = {"num_frames": 6, "height": 48, "width": 64}
    path = manifest(tmp_path, {"path": f"{clips}/clip0x.gif", **sizes}, {"path": "gone.gif", **sizes})
    for thorough, status in [(False, "used"), (True, "skipped")]:
        assert scanned(path, tmp_path / "out", thorough=thorough)[2]["gone.gif"]["status"] == status


def test_a_second_start_probes_only_what_changed(tmp_path, monkeypatch):
    data = gif_folder(tmp_path / "data", clips=3)
    first = scanned(data, tmp_path / "out")[2]
    shutil.copy(INPUTS / "media/animated.webp", data / "clip1x.gif")
    probe, probed = scanning.probe, []
    monkeypatch.setattr(scanning, "probe", lambda path, thorough: probed.append(path.name) or probe(path, thorough))
    second = scanned(data, tmp_path / "out")[2]
    assert (
        probed == ["clip1x.gif"] and second["clip1x.gif"]["frames"] == 8 and second["clip0x.gif"] == first["clip0x.gif"]
    )


def test_clips_kept_in_memory_equal_clips_from_the_disk(clips, tmp_path):
    train, _, _ = scanned(clips, tmp_path)
    spec = fixed_batch_specs(train.sizes, train.buckets[:1], 2)[0]
    kept = load_batch(train, spec)["video"]
    assert train.kept
    train.memory, train.kept = 0, {}
    assert torch.equal(kept, load_batch(train, spec)["video"])


def test_when_every_file_is_gone(tmp_path):
    train, _, _ = scanned(gif_folder(tmp_path / "data", clips=2), tmp_path / "out")
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(InputError, match="2 of the last 2 files could not be read"):
        load_batch(train, fixed_batch_specs(train.sizes, train.buckets, 1)[0])


@pytest.mark.parametrize("name, advice", [("data.jsonl", "data.jsonl has each"), (".scan.jsonl", "--dry-run lists")])
def test_nothing_left_points_to_no_temporary_file(clips, tmp_path, name, advice):
    source = Source(clips / "clip0x.gif", single_size_buckets((16, 16), 99, 2))
    with pytest.raises(InputError, match=advice):
        scan([source], None, Index(tmp_path / name, tmp_path / "problems"), thorough=False)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("fps, stride", [(0.25, Stride()), (2, Stride(fps=0.5)), (2, Stride(3))])
def test_a_slow_clip_is_trained_at_the_rate_that_is_stored(tmp_path, fps, stride):
    write_clip(tmp_path / "a.gif", np.stack(noisy_frames(16)), fps)
    train, _, _ = scanned(tmp_path / "a.gif", tmp_path / "out", stride=stride)
    assert train.window(0, (4, 16, 16), 0)["fps"] == train.fps == pytest.approx(stride.fps or fps / stride.interval)


@pytest.mark.parametrize("caption", ["x" * 140_000, '"' + "a long line\n" * 20_000 + '"'], ids=["line", "lines"])
def test_one_huge_caption_costs_only_its_row(clips, tmp_path, caption):
    (tmp_path / "m.csv").write_text(f"path,text\n{clips}/clip0x.gif,{caption}\n{clips}/clip1x.gif,short\n")
    train, _, records = scanned(tmp_path / "m.csv", tmp_path / "out")
    assert len(train.sizes) == 1 and train.caption(0) == "short" and "20,000" in records["clip0x.gif"]["reason"]


def test_segments_of_a_file_are_probed_once_and_held_out_together(tmp_path, monkeypatch):
    rows = []
    for number in range(50):
        write_clip(tmp_path / f"{number}.gif", np.zeros((4, 8, 8, 3), np.uint8), 10)
        rows += [{"path": f"{number}.gif", "cut": [0, 2]}, {"path": f"./{number}.GIF", "cut": [2, 4]}]
    probe, probed = scanning.probe, []
    monkeypatch.setattr(scanning, "probe", lambda path, thorough: probed.append(path) or probe(path, thorough))
    splits = scanned(manifest(tmp_path, *rows[::2], *rows[1::2]), tmp_path / "out", frames=2)[:2]
    train, val = ({split.record(row)["path"] for row in range(len(split.sizes))} for split in splits)
    assert (len(train), len(val)) == (48, 2) and not train & val and 50 <= len(probed) < 60


@pytest.mark.parametrize(
    "segment, cause",
    [
        ({"cut": [2, 7]}, "[2, 7] of 6 frames"),
        ({"cut": [0, 3]}, "too short"),
        ({"crop": [0, 48, 0, 64]}, "64 wide and 48 high"),
        ({"crop": [0, 65, 0, 48]}, "64 wide and 48 high"),
        *(({"cut": cut}, "[first frame, end frame]") for cut in ([4, 4], [-1, 5], [0.5, 4.5], [3], "yes")),
        ({"crop": [0, 0, 64, 48]}, "[x0, x1, y0, y1]"),
    ],
)
def test_a_segment_that_does_not_fit_is_skipped(clips, tmp_path, segment, cause):
    path = manifest(tmp_path, {"path": f"{clips}/clip0x.gif", **segment}, {"path": f"{clips}/clip1x.gif"})
    train, _, records = scanned(path, tmp_path / "out")
    assert len(train.sizes) == 1 and cause in records["clip0x.gif"]["reason"]


@pytest.mark.parametrize(
    "text",
    ['{"path": "@"}', '{"@": 1}', '{"path": "a", "@": 1}', '{"path": "a", "@": 1, "b": 2}', '{"path": "a", "cut": "@"}']
    + ['{"@": {}}', '{"240p": {"@": 1}}', '{"240p": {"1": "@"}}', '{"@": 1, "@": 2}'],
)
def test_quoted_input_is_cut_short(tmp_path, capsys, text):
    (tmp_path / "m.json").write_text(text.replace("@", "x" * 50_000))
    for read in (read_buckets, lambda path: scanned(path, tmp_path / "out")):
        with pytest.raises(InputError) as error:
            read(tmp_path / "m.json")
        assert len(str(error.value) + capsys.readouterr().out) < 1500


def test_nothing_left_names_the_setting(clips, tmp_path):
    source = Source(clips, parse_buckets({"240p": {4: [1, 2]}}))
    with pytest.raises(InputError, match="too small.*--buckets"):
        scan([source], None, index_in(tmp_path), thorough=False)


def test_an_unreadable_file_is_named_once_and_replaced_from_its_batch(tmp_path, capsys):
    train, _, _ = scanned(gif_folder(tmp_path / "data", clips=4), tmp_path / "out")
    (tmp_path / "data/clip1x.gif").write_text("GIF89a")
    for spec in fixed_batch_specs(train.sizes, train.buckets, 16):
        rows = [row for row in spec.rows if row != 1]
        assert load_batch(train, spec)["text"] == [train.caption(row) for row in (2 * rows)[:2]]
    assert capsys.readouterr().out.count("clip1x.gif") == 1
