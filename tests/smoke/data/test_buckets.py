"""Bucket files, the size tables, and the assignment of clips to buckets."""

import json

import numpy as np
import pytest

from data.buckets import (
    bucket_probabilities,
    buckets_key,
    parse_bucket_table,
    parse_buckets,
    reachable_shapes,
    read_buckets,
    single_size_buckets,
)
from data.formats.probe import Stride
from data.resolutions import RESOLUTIONS, VIDEO_AREAS, aspect_table
from data.sampler import Epoch
from models.runtime.console import InputError

CONFIG = {
    "144p": {1: (1.0, 2), 16: (1.0, 2), 32: (1.0, 2)},
    "256": {1: (1.0, 2), 16: (1.0, 2), 32: (0.0, None)},
    "480p": {16: (1.0, 2)},
}


def buckets_of(config):
    return parse_buckets(parse_bucket_table(json.loads(json.dumps(config))))


def test_stored_fingerprints_of_buckets_stay_the_same():
    stored = {
        "67296b1de1e6637c": single_size_buckets((16, 24), 4, 2),
        "357666c5167ebc8f": single_size_buckets((16, 24), 1, 7),
        "f508550c225d0bff": single_size_buckets((16, 24), 4, 2, pad=True),
        "dec176f2d026d047": buckets_of({"240p": {16: ((0.5, 0.25), 3), 1: (0, None)}, "8x24": {5: (1, 1)}}),
    }
    assert [buckets_key(buckets) for buckets in stored.values()] == list(stored)


def test_size_tables():
    tables = {name: dict(aspect_table(name)[1]) for name in RESOLUTIONS}
    assert {name: len(table) for name, table in tables.items()} == {
        n: 17 if n in VIDEO_AREAS else 40 for n in RESOLUTIONS
    }
    keys = "0.38 0.43 0.48 0.50 0.53 0.54 0.56 0.62 0.67 0.75 1.00 1.33 1.50 1.78 1.89 2.00 2.08"
    assert list(tables["720p"]) == [float(key) for key in keys.split()]
    examples = {
        ("144p", 0.38): (117, 312), ("144p", 0.75): (166, 221), ("144p", 0.56): (144, 256), ("240p", 0.56): (240, 426),
        ("240p", 0.67): (262, 393), ("480p", 0.48): (444, 925), ("480p", 1.33): (740, 555), ("720p", 0.56): (720, 1280),
        ("256", 3.62): (464, 128), ("1024", 0.52): (704, 1344), ("2880", 0.25): (1408, 5760),
        ("2880", 4.0): (5760, 1408),
    }  # fmt: skip
    assert {(name, key): tables[name][key] for name, key in examples} == examples
    assert (21 * 16, 11 * 16) not in tables["256"].values() and (59 * 64, 30 * 64) not in tables["2880"].values()


@pytest.mark.parametrize(
    "frames, height, width, interval, want",
    [
        (100, 1080, 1920, 1, ("480p", 16, 480, 854)),
        (100, 1920, 1080, 1, ("480p", 16, 854, 480)),
        (17, 480, 640, 1, ("256", 16, 208, 288)),
        (32, 480, 640, 1, ("144p", 32, 166, 221)),
        (33, 480, 640, 1, ("144p", 32, 166, 221)),
        (16, 480, 640, 1, ("256", 16, 208, 288)),
        (15, 480, 640, 1, None),
        (40, 144, 176, 1, None),
        (1, 1080, 1920, 1, ("256", 1, 192, 336)),
        (20, 229, 229, 1, ("256", 16, 256, 256)),
        (20, 228, 229, 1, ("144p", 16, 192, 192)),
        (20, 200, 2000, 1, ("480p", 16, 392, 1046)),
        (48, 480, 640, 3, ("256", 16, 208, 288)),
        (49, 480, 640, 3, ("256", 16, 208, 288)),
        (3, 480, 640, 3, None),
        (40, 128, 128, 1, None),
    ],
)
def test_assignment(frames, height, width, interval, want):
    sizes = np.array([[Stride(interval).usable(frames, 24), height, width]])
    found = [(bucket.resolution, *shape) for bucket, shape, _ in reachable_shapes(sizes, buckets_of(CONFIG))]
    assert found == ([want] if want else [])


def test_probabilities():
    buckets = buckets_of({"240p": {16: (1, 1), 32: ((0.5, 0.25), 1)}, "144p": {16: (1, 1), 32: (1, 1)}})
    sizes = np.tile((100, 240, 426), (20000, 1))
    assert [chance[0] for _, chance in bucket_probabilities(sizes, buckets)] == [0.125, 0.75, 0.125, 0]
    drawn = {shape[:2]: len(rows) / len(sizes) for shape, _, rows in Epoch(sizes, buckets, 0, 0).groups}
    assert drawn == pytest.approx({(16, 240): 0.75, (32, 240): 0.125, (32, 144): 0.125}, abs=0.01)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(CONFIG).upper().replace("NULL", "null").encode("utf-16"),
        json.dumps({"bucket_config": CONFIG}).encode("utf-8-sig"),
        ("// mine\n" + json.dumps(CONFIG)[:-1] + ", // last\n}").encode(),
        f"import os\nos.mkdir('ran')\nbucket_config = {CONFIG}  # sizes\nmodel = dict(depth=os.cpu_count())".encode(),
    ],
    ids=range(4),
)
def test_forms_of_the_file(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "buckets").write_bytes(text)
    assert read_buckets(tmp_path / "buckets") == buckets_of(CONFIG) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text, cause",
    [
        ('{"241p": {"16": [1, 2]}}', "241p.*240p"),
        ('{"240p": {"16": [2, 2]}}', "probability"),
        ('{"240p": {"16": [1, 0]}}', "batch size"),
        ('{"240p": {"16": [1, [2, 8]]}}', "bench_buckets"),
        ('{"240p": {"16": [1, 2], "16": [1, 4]}}', "twice"),
        ('{"240p": {"51": [1, 2], "2s": [1, 4]}}', "twice"),
        ('{"240p": {"16": [0, null]}}', "no bucket"),
        ("bucket_config = make()", "never run"),
        ("bucket_config = {'256': {1: (1, 1)}}\nbucket_config['512'] = {}", "never run"),
        ("[" * 100_000, "nested|recursion"),
        (" " * (1 << 21), "limit"),
    ],
    ids=range(11),
)
def test_mistakes_in_the_file(tmp_path, text, cause):
    (tmp_path / "b.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_buckets(tmp_path / "b.json")
