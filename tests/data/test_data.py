"""The plan, data.jsonl, files that fail in mid-run, and the cache."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from data import scan as scanning
from data.buckets import read_buckets, single_size_buckets
from data.clips import Source
from data.formats.media import Resize, read_frames
from data.formats.probe import Stride
from data.formats.writer import write_clip
from data.loader import fixed_batch_specs, load_batch
from data.scan import scan
from models.runtime.console import InputError
from tests.footage import card, gif_folder, noisy_frames, write_video
from tests.launch import INPUTS, Job, lines, logged, refuse, run
from tests.scripts.test_contract import KILL, at_steps, on_call

SMALL = ["--size", 16, "--frames", 4, "--batch-size", 2, "--log-every", 1, "--sample-every", 0, "--val-every", 0]
FROM_DISK = "import data.scan; data.scan.MEMORY_BYTES = 0\n"


def scanned(path, out, frames=4, thorough=False, **source):
    out.mkdir(exist_ok=True)
    [(train, val)] = scan([Source(path, single_size_buckets((16, 16), frames, 2), **source)], None, out, thorough)
    return train, val, {Path(line["path"]).name: line for line in lines(out / "data.jsonl")}


@pytest.mark.slow
def test_damaged_files_are_each_named_once(tmp_path):
    output = run("train_dit.py", "--data", INPUTS / "damaged", "--out", tmp_path, *SMALL, "--steps", 3, ranks=2)
    assert [output.count(name) for name in ("zero_bytes", "no_index", "truncated_tail", "._good")] == [1, 1, 1, 0]
    found = {Path(line["path"]).stem: (line["status"], line["frames"]) for line in lines(tmp_path / "data.jsonl")}
    skipped = dict.fromkeys(["zero_bytes", "truncated_no_index"], ("skipped", None))
    assert found == {"good": ("used", 24), "truncated_tail": ("used", 12)} | skipped


def test_a_dry_run_prints_the_plan_and_builds_nothing(clips, tmp_path):
    output = run("train_dit.py", "--data", clips, "--out", tmp_path, *SMALL, "--grad-accum", 2, "--dry-run")
    for part in ("13 files used, 0 skipped", "9 clips of 4 frames", "4 stills", "global batch 4", "3 steps per epoch"):
        assert part in output
    assert sorted(os.listdir(tmp_path)) == ["data.jsonl", "run.lock"]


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


def test_names_and_captions_as_people_type_them(clips, tmp_path):
    (tmp_path / "m.csv").write_text(f"path,text\n{clips}/CLIP0X.GIF,a\n{clips}/clip1x.gif,{'x' * 20_001}\n,lost\n")
    train, _, records = scanned(tmp_path / "m.csv", tmp_path / "out")
    assert len(train.sizes) == 1 and records["clip0x.gif"]["frames"] == 6 and "limit" in records["clip1x.gif"]["reason"]
    assert len(records) == 3


def test_nothing_left_names_the_setting(clips, tmp_path):
    (tmp_path / "b.json").write_text('{"240p": {"4": [1, 2]}}')
    message = refuse("train_dit.py", "--data", clips, "--out", tmp_path / "run", "--buckets", tmp_path / "b.json")
    assert "too small" in message and "--buckets" in message


def test_a_long_manifest_is_trusted_until_a_file_is_read(tmp_path, capsys):
    rows = [f"{INPUTS}/media/phone_rotated.mp4,x,240,144,256"] + [f"absent{n}.mp4,x,24,144,256" for n in range(10_000)]
    (tmp_path / "m.csv").write_text("path,text,num_frames,height,width\n" + "\n".join(rows))
    train, val, records = scanned(tmp_path / "m.csv", tmp_path / "out")
    assert len(train.sizes) + len(val.sizes) == 10_001 and not any("probe" in record for record in records.values())
    for _ in range(2):
        assert train.window(0, (4, 16, 16), 0.99)["fps"] == 30
    assert capsys.readouterr().out.count("frames 240 but the file has 24") == 1


def test_held_out_files_depend_on_their_names_only(tmp_path):
    data = gif_folder(tmp_path / "data", clips=0, stills=49)
    train, val, _ = scanned(data, tmp_path / "out")
    assert train is val
    train, val, records = scanned(gif_folder(data, clips=0, stills=75), tmp_path / "out")
    held = {name for name, record in records.items() if record["split"] == "valid"}
    assert (len(train.sizes), len(held)) == (72, 3) and held == {Path(val.record(r)["path"]).name for r in range(3)}
    _, _, records = scanned(data.rename(tmp_path / "moved"), tmp_path / "out")
    assert held == {name for name, record in records.items() if record["split"] == "valid"}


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
    [(train, val)] = scan([source], clips, tmp_path, thorough=False)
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


def test_clips_kept_in_memory_equal_clips_from_the_disk(tmp_path):
    train, _, _ = scanned(INPUTS / "layouts/sidecars", tmp_path)
    order = fixed_batch_specs(train.sizes, train.buckets[:1], 2)[0]
    kept = load_batch(train, order)["video"]
    assert train.kept
    train.memory, train.kept = 0, {}
    assert torch.equal(kept, load_batch(train, order)["video"])


def test_a_file_that_fails_in_mid_run_is_named_once_and_replaced(tmp_path):
    data = gif_folder(tmp_path / "data", clips=4, stills=1)
    spoil = at_steps([1], f"open('{data}/clip1x.gif', 'w').write('GIF89a'); os.remove('{data}/clip4x.png')")
    flags = ["--data", data, "--out", tmp_path / "run", *SMALL, "--steps", 12, "--workers", 2]
    output = run("train_dit.py", *flags, ranks=2, before=FROM_DISK + spoil)
    assert (output.count("clip1x.gif"), output.count("clip4x.png")) == (1, 1) and len(logged(tmp_path / "run")) == 12
    assert "clip1x.gif" in (tmp_path / "run/report.html").read_text()


def test_when_every_file_is_gone(tmp_path):
    train, _, _ = scanned(gif_folder(tmp_path / "data", clips=2), tmp_path / "out")
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(InputError, match="2 of the last 2 files could not be read"):
        load_batch(train, fixed_batch_specs(train.sizes, train.buckets, 1)[0])


def entries(cache):
    return {kind: len(list(cache.glob(f"{kind}/*/*.pt"))) for kind in ("latents", "text")}


@pytest.mark.slow
def test_the_cache(tmp_path):
    data, cache = gif_folder(tmp_path / "data", clips=5, stills=1, frames=4), tmp_path / "cache"

    def command(name, *flags):
        return ["train_dit.py", "--data", data, "--out", tmp_path / name, *SMALL, "--steps", 4, *flags]

    run(*command("plain"), ranks=2)
    cached = ["--cache", cache]
    assert Job(*command("cached", *cached), before=on_call("data.cache.write_entry", [4], KILL)).wait() != 0
    assert "9 entries added" in run(*command("cached", *cached), ranks=2)
    assert entries(cache) == {"latents": 6, "text": 6}
    assert logged(tmp_path / "cached") == pytest.approx(logged(tmp_path / "plain"), rel=1e-5)

    cached += ["--init", tmp_path / "plain"]
    no_decoding = on_call("data.clips.read_window", [1], "raise KeyError")
    assert " 0 entries added" in run(*command("warm", *cached), before=no_decoding)
    (data / "clip0x.txt").write_text("another caption")
    shutil.copy(INPUTS / "media/animated.webp", data / "clip1x.gif")  # 8 frames: room for several windows
    next(cache.glob("text/*/*.pt")).write_text("cut short")
    run(*command("changed", *cached, "--cache-windows", 3))
    assert entries(cache) == {"latents": 9, "text": 7}
    assert "9 entries added" in run(*command("resized", *cached, "--size", 8))
    assert "9 entries added" in run(*command("refitted", "--cache", cache))


def test_files_of_one_name_have_their_own_entries(tmp_path):
    flags = ["--data", INPUTS / "layouts/gif_tree", "--cache", tmp_path / "cache", "--cache-windows", 1, "--frames", 3]
    run("train_dit.py", "--out", tmp_path / "run", *SMALL, *flags, "--steps", 1, "--sample-every", 1)
    a, b = (torch.load(path)["moments"] for path in (tmp_path / "cache").glob("latents/*/*.pt"))
    assert not np.allclose(a, b)


@pytest.mark.parametrize("fps, stride", [(0.25, Stride()), (2, Stride(fps=0.5)), (2, Stride(3))])
def test_a_slow_clip_is_trained_at_the_rate_that_is_stored(tmp_path, fps, stride):
    write_clip(tmp_path / "a.gif", np.stack(noisy_frames(16)), fps)
    train, _, _ = scanned(tmp_path / "a.gif", tmp_path / "out", stride=stride)
    assert train.window(0, (4, 16, 16), 0)["fps"] == train.fps == 1


@pytest.mark.parametrize("caption", ["x" * 140_000, '"' + "a long line\n" * 20_000 + '"'], ids=["line", "lines"])
def test_one_huge_caption_costs_only_its_row(clips, tmp_path, caption):
    (tmp_path / "m.csv").write_text(f"path,text\n{clips}/clip0x.gif,{caption}\n{clips}/clip1x.gif,short\n")
    train, _, records = scanned(tmp_path / "m.csv", tmp_path / "out")
    assert len(train.sizes) == 1 and train.caption(0) == "short" and "20,000" in records["clip0x.gif"]["reason"]


def manifest(folder, *rows):
    (folder / "m.json").write_text(json.dumps(rows))
    return folder / "m.json"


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
            sample = train.window(row, (4, 16, 16), start)
            assert torch.equal(sample["video"], whole[:, first : first + 4, 8:24, 40:56])
            assert sample["text"] == train.text(row, (4, 16, 16), start) == ["early", "late"][row]


def test_a_segment_has_its_own_frame_rate(tmp_path):
    write_video(tmp_path / "a.mp4", [card(k) for k in range(20)], stamps=[*range(10), *range(10, 60, 5)])
    path = manifest(tmp_path, *({"path": "a.mp4", "cut": cut} for cut in ([0, 10], [10, 18], [5, 13])))
    train, _, _ = scanned(path, tmp_path / "out", stride=Stride(fps=10))
    assert [train.record(row)["fps"] for row in range(3)] == [25, 5, 10]
    greys = train.window(2, (4, 16, 16), 0)["video"][0, :, 12, 12]
    assert ((greys - 16) / 8).round().tolist() == [5, 7, 10, 10]


def test_keys_tell_segments_apart_and_stay_the_same_for_whole_files(tmp_path):
    file = gif_folder(tmp_path, clips=1) / "clip0x.gif"

    def keys(**segment):
        train, _, _ = scanned(manifest(tmp_path, {"path": file.name, "text": "a", **segment}), tmp_path / "out")
        return train.identity(0), train.fingerprint

    stamp = [file.stat().st_size, file.stat().st_mtime_ns]
    assert keys() == (f"'{file}' {stamp} {Stride()} {Resize()} False", "4f941e8693d04287")  # as in release 0.1
    assert keys(cut=[0, 6], crop=[0, 64, 0, 48]) == keys(cut=None, crop=[None] * 4) == keys()
    parts = [keys(cut=[0, 4]), keys(cut=[1, 5]), keys(crop=[0, 8, 0, 8]), keys(crop=[1, 9, 0, 8])]
    assert len({key for pair in parts for key in pair}) == 8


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


def test_the_plan_counts_hdr_files_and_mixed_rates(tmp_path, capsys):
    def plan(*names, **source):
        rows = [{"path": f"{INPUTS}/media/{name}"} for name in names]
        scanned(manifest(tmp_path, *rows), tmp_path / "out", **source)
        return capsys.readouterr().out

    for _ in range(2):  # the second scan reuses the first one's probes
        assert "2 HDR files" in plan("hlg.mov", "pq.mov", "ten_bit.mp4")
    mixed = ["phone_rotated.mp4", "plain.mp4", "bt709.mp4", "cmyk.jpg"]
    assert "mixed frame rates: 2 at 24 fps, 1 at 30 fps. --fps" in plan(*mixed)
    assert "varies within 1 clip" in plan("variable_rate.mp4")
    quiet = plan(*mixed, stride=Stride(fps=24)) + plan("phone_rotated.mp4", "cmyk.jpg")
    assert "mixed frame" not in quiet and "HDR" not in quiet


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
