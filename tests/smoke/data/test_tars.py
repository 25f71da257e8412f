"""Tar shards give what their files give when they are loose."""

import json
import os
import random
import tarfile

import pytest
import torch

from data.formats.manifest import read_manifest
from data.formats.rows import Layout
from data.formats.tars import expand_braces
from models.runtime.console import InputError
from tests.datasets import make, pairs, scanned, write_shard
from tests.footage import gif_folder
from tests.launch import INPUTS

STILL = (INPUTS / "media/cmyk.jpg").read_bytes()


def test_windows_and_captions_equal_those_of_loose_files_in_any_order_of_members(clips, tmp_path):
    members = [(f"./deep/{'long' * 40}/{path.name}", path.read_bytes()) for path in sorted(clips.iterdir())]
    random.Random(0).shuffle(members)
    loose, _, _ = scanned(clips, tmp_path / "loose")
    packed, _, _ = scanned(write_shard(tmp_path / "0.tar", members), tmp_path / "packed")
    rows = {packed.caption(row): row for row in range(len(packed.sizes))}
    assert len(rows) == len(loose.sizes) == 13 and len({packed.key(row) for row in rows.values()}) == 13
    for row, (frames, _, _) in enumerate(loose.sizes.tolist()):
        ours, theirs = (
            each.window(index, (min(frames, 4), 16, 16), 0.7)
            for each, index in ((packed, rows[loose.caption(row)]), (loose, row))
        )
        assert torch.equal(ours["video"], theirs["video"]) and ours["fps"] == theirs["fps"]


@pytest.mark.parametrize(
    "members, expected",
    [
        ({"a.JPG": STILL, "a.TXT": "\ufeffa cat\r\n", "._a.JPG": "x", "__meta__/b.jpg": STILL}, [("a.JPG", "a cat")]),
        ({"a.jpg": STILL, "a.txt": "a cat".encode("utf-16")}, [("a.jpg", "a cat")]),
        ({"a.jpg": STILL, "a.json": '{"Caption": ["a cat", "b"]}'}, [("a.jpg", "a cat")]),
        ({"a.jpg": STILL, "a.json": '{"description": "subscribe!"}', "a.txt": "a cat"}, [("a.jpg", "a cat")]),
        ({"a.jpg": STILL, "a.json": '{"caption": "a cat"}', "a.txt": ""}, [("a.jpg", "a cat")]),
        ({"a.jpg": STILL, "a.depth.mp4": "", "a.mp4": "", "a.mp4.txt": "a cat"}, [("a.mp4", "a cat")]),
        ({"v1.0/a.rgb.jpg": STILL, "v1.0/a.txt": "a cat", "v1.1/a.txt": "b"}, [("a.rgb.jpg", "a cat")]),
        ({"a.left.jpg": STILL, "a.right.jpg": STILL, "a.txt": "which?"}, []),
        ({"a.jpg": STILL, "a.json": "{"}, []),
        ([("a.jpg", STILL), ("a.txt", "1"), ("a.jpg", STILL), ("a.txt", "2")], [("a.jpg", "1"), ("a.jpg", "2")]),
    ],
)
def test_samples(tmp_path, members, expected):
    assert pairs(write_shard(tmp_path / "0.tar", members)) == expected


def test_captions_in_an_unknown_field_or_encoding_stop_the_scan(tmp_path):
    shard = write_shard(tmp_path / "0.tar", {"a.jpg": STILL, "a.json": '{"blip": "a cat", "n": 2}'})
    with pytest.raises(InputError, match="--caption-column: blip"):
        pairs(shard)
    [row] = read_manifest(shard, Layout(caption_column="blip"))
    assert row.caption == "a cat" and row.columns["n"] == 2
    write_shard(shard, {"a.jpg": STILL, "a.txt": "café noir".encode("cp1252")})
    with pytest.raises(InputError, match="0.tar/a.txt is not UTF-8"):
        pairs(shard)
    assert pairs(shard, encoding="cp1252") == [("a.jpg", "café noir")]


def test_a_shard_that_is_cut_anywhere_is_skipped_whole(tmp_path):
    shard = write_shard(tmp_path / "0.tar", {f"{n}.{end}": "x" * 700 for n in range(3) for end in ("jpg", "txt")})
    content = shard.read_bytes()
    end = len(content.rstrip(b"\0")) // 512 * 512 + 512
    for length in {*range(512, end + 1, 512), *random.Random(0).sample(range(512, end + 512), 40)}:
        shard.write_bytes(content[:length])
        [row] = read_manifest(shard)
        assert row.problem.startswith("cut off"), length


@pytest.mark.parametrize("name, mode", [("0.tar", "w:gz"), ("0.tar.gz", "w:gz"), ("0.tar", "w:xz")])
def test_a_compressed_shard_is_named_as_such(tmp_path, name, mode):
    shard = write_shard(tmp_path / "data" / name, {"a.jpg": STILL}, mode)
    for data in (shard, shard.parent):
        with pytest.raises(InputError, match="decompress"):
            scanned(data, tmp_path / "out")


def test_a_folder_and_patterns_give_the_same_split_wherever_they_are(tmp_path):
    for number in range(8, 12):
        members = {f"{k}.{end}": x for k in range(15) for end, x in (("jpg", STILL), ("txt", f"{number} {k}"))}
        write_shard(tmp_path / f"data/{number:03}.tar", members)
    make(tmp_path / "data", {"teaser.jpg": STILL, "008.parquet": "", "008_stats.json": json.dumps({"count": 15})})
    found = set()
    for data in ("data", "data/*.tar", "data/{008..011}.tar", "d*/0{08,09,1?}.tar"):
        train, val, _ = scanned(tmp_path / data, tmp_path / "out")
        found.add((train.fingerprint, len(train.sizes), *(val.caption(row) for row in range(len(val.sizes)))))
    [(_, count, *held_out)] = found
    assert (count, len(held_out)) == (58, 2)
    with pytest.raises(InputError, match="012.tar: no such shard"):
        scanned(tmp_path / "data/{008..012}.tar", tmp_path / "out")


def test_shards_that_were_unpacked_in_place_are_not_read_twice(tmp_path):
    data = gif_folder(tmp_path / "data", clips=3)
    with tarfile.open(data / "0.tar", "w") as tar:
        for name in os.listdir(data):
            tar.add(data / name, name)
    train, _, records = scanned(data, tmp_path / "out")
    assert len(train.sizes) == 3 and "FOLDER/*.tar" in records["0.tar"]["reason"]


def test_braces():
    assert expand_braces("{a,b}/{9..10}") == ["a/9", "a/10", "b/9", "b/10"]
    assert expand_braces("{09..10}{x}") == ["09{x}", "10{x}"]
    with pytest.raises(InputError, match="limit"):
        expand_braces("{0..999999}{0..999}.tar")
