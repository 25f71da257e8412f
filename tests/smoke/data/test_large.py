"""A large dataset: its index is reused until anything changes, its scan survives a kill, and a dry run samples it."""

import os
import shutil

import pytest

from data import records
from tests.datasets import make, manifest, scanned, write_shard
from tests.footage import gif_folder
from tests.launch import INPUTS


@pytest.fixture
def probed(monkeypatch):
    """The names of the files that are opened. Any dataset of more than four is large."""
    monkeypatch.setattr(records, "TRUST_ABOVE", 4)
    names, probe = [], records.probe
    monkeypatch.setattr(records, "probe", lambda file, thorough: names.append(file.name) or probe(file, thorough))
    return names


def layout(kind, folder):
    """The data, a function that changes the first caption to "new", and one that makes the first clip longer."""
    clips = gif_folder(folder / "clips", clips=6)
    names = sorted(path.name for path in clips.glob("*.gif"))

    def recaption():
        (clips / "clip0x.txt").write_text("new")

    def lengthen():
        shutil.copyfile(INPUTS / "media/animated.webp", clips / "clip0x.gif")

    def pack():
        return write_shard(folder / "shards/0.tar", {path.name: path.read_bytes() for path in sorted(clips.iterdir())})

    def table(text):
        return manifest(folder, *({"path": f"clips/{name}", "text": text} for name in names))

    if kind == "folder":
        return clips, recaption, lengthen
    if kind == "sidecars":
        return table(""), recaption, lengthen
    if kind == "cells":
        return table("old"), lambda: table("new"), lengthen
    if kind == "lists":
        make(
            folder / "lists", {"videos.txt": "".join(f"../clips/{name}\n" for name in names), "prompts.txt": "a\n" * 6}
        )
        return folder / "lists/videos.txt", lambda: make(folder / "lists", {"prompts.txt": "new\n" * 6}), lengthen
    return pack().with_name("*.tar"), lambda: (recaption(), pack()), lambda: (lengthen(), pack())


@pytest.mark.parametrize("kind", ["folder", "sidecars", "cells", "lists", "shards"])
def test_the_index_is_reused_until_anything_changes(tmp_path, probed, capsys, monkeypatch, kind):
    data, recaption, lengthen = layout(kind, tmp_path / "data")
    first, _, _ = scanned(data, tmp_path / "out")
    with monkeypatch.context() as patches:
        patches.setattr(records, "read_manifest", None)
        second, _, _ = scanned(data, tmp_path / "out")
    assert len(probed) == 6 and capsys.readouterr().out.count("6 files used") == 2
    assert (first.fingerprint, first.fps, first.key(5)) == (second.fingerprint, second.fps, second.key(5))
    assert first.sizes.tolist() == second.sizes.tolist()
    recaption()
    assert scanned(data, tmp_path / "out")[0].caption(0) == "new"
    lengthen()
    assert scanned(data, tmp_path / "out")[0].sizes[0, 0] == 8
    assert len(scanned(data, tmp_path / "out", frames=7)[0].sizes) == 1


@pytest.mark.parametrize("name", ["data.npz", "data.jsonl", "probes.jsonl"])
def test_a_damaged_record_of_a_scan_is_made_anew(tmp_path, probed, name):
    data = gif_folder(tmp_path / "data", clips=6)
    first, _, listed = scanned(data, tmp_path / "out")
    os.truncate(tmp_path / "out" / name, 500)
    second, _, again = scanned(data, tmp_path / "out")
    assert second.fingerprint == first.fingerprint and again == listed and len(probed) == 6


def test_an_interrupted_scan_goes_on(tmp_path, probed, monkeypatch):
    data = gif_folder(tmp_path / "data", clips=9)
    monkeypatch.setattr(records, "CHUNK_ROWS", 2)
    probe = records.probe
    for stop in (2, 6):
        monkeypatch.setattr(records, "probe", lambda *job, stop=stop: probe(*job) if len(probed) < stop else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            scanned(data, tmp_path / "out")
    monkeypatch.setattr(records, "probe", probe)
    listed = scanned(data, tmp_path / "out")[2]
    assert len(probed) == len(set(probed)) == 9 and listed == scanned(data, tmp_path / "fresh")[2]


def test_a_dry_run_checks_a_sample_and_plans_for_all(tmp_path, probed, monkeypatch, capsys):
    monkeypatch.setattr(records, "DRY_RUN_ROWS", 10)
    data = gif_folder(tmp_path / "data", clips=0, stills=40)
    train, _, _ = scanned(data, tmp_path / "out", thorough=True)
    numbers = [int(name[4:-5]) for name in probed]
    assert len(set(numbers)) == 10 and min(numbers) < 20 < max(numbers) and len(train.sizes) == 40
    assert "10 files used, 0 skipped, of a random sample from 40" in capsys.readouterr().out
    assert len(scanned(data, tmp_path / "out")[2]) == len(probed) == 40
