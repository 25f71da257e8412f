"""Bucket files, the size tables, the assignment of clips, and the sampler."""

import contextlib
import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.buckets import (
    RESOLUTIONS,
    VIDEO_AREAS,
    aspect_table,
    bucket_probabilities,
    parse_bucket_table,
    parse_buckets,
    reachable_shapes,
    read_buckets,
    single_size_buckets,
)
from data.formats.probe import Stride
from data.loader import Epoch, batch_specs, load_batch
from data.shapes import ShapesDataset
from models.runtime.console import InputError

CONFIG = {
    "144p": {1: (1.0, 2), 16: (1.0, 2), 32: (1.0, 2)},
    "256": {1: (1.0, 2), 16: (1.0, 2), 32: (0.0, None)},
    "480p": {16: (1.0, 2)},
}


def buckets_of(config):
    return parse_buckets(parse_bucket_table(json.loads(json.dumps(config))))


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


KEYS = st.sampled_from(["240p", "32x48", "0x1", "16", "1", "2s", "-1", "²", "bucket_config"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
)
FILES = st.dictionaries(KEYS, st.dictionaries(KEYS, VALUES, max_size=2), max_size=2) | VALUES


@given(
    st.binary(max_size=40)
    | FILES.map(lambda v: json.dumps(v).encode())
    | FILES.map(lambda v: f"bucket_config={v}".encode())
)
def test_any_bytes_give_buckets_or_our_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "buckets"
    path.write_bytes(content)
    with contextlib.suppress(InputError):
        assert all(bucket.batch_size >= 1 and 0 <= bucket.keep <= 1 for bucket in read_buckets(path))


ROWS = st.lists(st.sampled_from([(1, 64, 64), (9, 64, 64), (20, 64, 64), (20, 16, 16)]), min_size=1, max_size=60)
MIXED = buckets_of({"64x64": {1: (1, 3), 16: (0.5, 1)}, "16x16": {1: (1, 4), 8: (1, 2)}})


def steps(sizes, buckets, ranks, accumulate, count, **start):
    """For each step, the orders of all ranks."""
    streams = [batch_specs(sizes, buckets, 5, rank, ranks, accumulate, **start) for rank in range(ranks)]
    return [[order for stream in streams for order in itertools.islice(stream, accumulate)] for _ in range(count)]


@given(ROWS, st.integers(1, 4), st.integers(1, 2), st.integers(1, 11))
def test_sampler(rows, ranks, accumulate, stop):
    sizes = np.array(rows)
    whole = steps(sizes, MIXED, ranks, accumulate, 12)
    assert (
        steps(sizes, MIXED, ranks, accumulate, 12 - stop, step=stop, data_position=whole[stop - 1][0].place)
        == whole[stop:]
    )
    for step in whole:
        positions = sorted(position for order in step for position in order.positions)
        assert positions == list(range(len(positions))) and len({(order.step, order.place) for order in step}) == 1
    for epoch, found in itertools.groupby(itertools.chain(*whole), lambda order: order.place[0]):
        if len(Epoch(sizes, MIXED, 5, epoch)) >= ranks * accumulate:
            assert max(Counter(row for order in found for row in set(order.rows)).values()) == 1


@given(st.integers(1, 40), st.sampled_from([(1, 4), (2, 2), (4, 1), (2, 1)]))
def test_a_global_batch_does_not_depend_on_how_it_is_shared_out(count, sharing):
    def rows(ranks, accumulate):
        buckets = single_size_buckets((8, 8), 4, 4 // (ranks * accumulate) or 1)
        found = steps(np.tile((4, 8, 8), (count, 1)), buckets, ranks, accumulate, 15)
        return [
            sorted((p, r) for order in step for p, r in zip(order.positions, order.rows, strict=True)) for step in found
        ]

    assert rows(*sharing) == rows(1, 1)


@pytest.mark.parametrize("count, batch_size, ranks", [(7, 4, 1), (5, 1, 4), (5, 8, 4), (3, 1, 2)])
def test_no_clip_is_dropped_for_good(count, batch_size, ranks):
    found = steps(np.tile((4, 8, 8), (count, 1)), single_size_buckets((8, 8), 4, batch_size), ranks, 1, 20)
    assert {row for step in found for order in step for row in order.rows} == set(range(count))
    assert {len(order.rows) for step in found for order in step} == {batch_size}


def test_seeds_and_streams_shuffle_apart():
    sizes, buckets = np.tile((4, 8, 8), (50, 1)), single_size_buckets((8, 8), 4, 8)
    specs = [next(batch_specs(sizes, buckets, seed, stream=stream)) for seed, stream in ((0, 0), (1, 0), (0, 1))]
    assert len({tuple(spec.rows) for spec in specs}) == 3
    assert not set(specs[0].positions) & set(specs[2].positions), "two datasets of a mix would share their noise"


def test_a_clip_is_augmented_anew_in_each_step():
    dataset = ShapesDataset("train", 1, single_size_buckets((8, 8), 2, 2))
    dataset.sample = lambda row, shape, rng: {"drawn": rng.random()}
    specs = itertools.islice(batch_specs(dataset.sizes, dataset.buckets, seed=0), 3)
    assert len({drawn for spec in specs for drawn in load_batch(dataset, spec)["drawn"].tolist()}) == 6
