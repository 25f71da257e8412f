"""The sampler: its epochs, its sharding among ranks, and the position at which a run resumes."""

import itertools
from collections import Counter

import numpy as np
import pytest

from data.buckets import parse_buckets, single_size_buckets
from data.loader import load_batch
from data.sampler import Epoch, batch_specs
from data.shapes import ShapesDataset

MIXED = parse_buckets({"64x64": {1: (1, 3), 16: (0.5, 1)}, "16x16": {1: (1, 4), 8: (1, 2)}})


def steps(sizes, buckets, ranks, accumulate, count, **start):
    """For each step, the orders of all ranks."""
    streams = [batch_specs(sizes, buckets, 5, rank, ranks, accumulate, **start) for rank in range(ranks)]
    return [[order for stream in streams for order in itertools.islice(stream, accumulate)] for _ in range(count)]


@pytest.mark.parametrize("seed", range(24))
def test_ranks_share_an_epoch_and_resume_anywhere(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([(1, 64, 64), (9, 64, 64), (20, 64, 64), (20, 16, 16)], rng.integers(1, 60))
    ranks, accumulate, stop = 1 + seed % 4, 1 + seed // 4 % 2, int(rng.integers(1, 12))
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


@pytest.mark.parametrize("count", [1, 3, 4, 7, 18, 37])
@pytest.mark.parametrize("sharing", [(1, 4), (2, 2), (4, 1), (2, 1)])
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


def test_each_epoch_has_every_row_once_in_an_order_of_its_own():
    found = steps(np.tile((4, 8, 8), (12, 1)), single_size_buckets((8, 8), 4, 2), ranks=3, accumulate=1, count=4)
    assert [(step[0].step, step[0].place) for step in found] == [(1, (0, 3)), (2, (0, 6)), (3, (1, 3)), (4, (1, 6))]
    first, second = np.reshape([spec.rows for step in found for spec in step], (2, 12)).tolist()
    assert sorted(first) == sorted(second) == list(range(12)) and first != second


def test_stored_runs_go_on_with_the_same_batches():
    sizes = np.tile([(1, 64, 64), (9, 64, 64), (20, 64, 64), (20, 16, 16)], (5, 1))
    specs = batch_specs(sizes, MIXED, 5, rank=1, world_size=2, step=7, data_position=(2, 4), stream=1)
    assert [(spec.rows, spec.positions.start) for spec in itertools.islice(specs, 3)] == [
        ([13, 1], 1048578),
        ([5, 18], 1048579),
        ([9, 17], 1048577),
    ]
    dataset = ShapesDataset("train", 64, single_size_buckets((16, 16), 2, 2))
    batch = load_batch(dataset, next(batch_specs(dataset.sizes, dataset.buckets, seed=3)))
    assert batch["video"].sum((1, 2, 3, 4)).tolist() == pytest.approx([55372, 52654], abs=3)
    assert [columns["radius"] for columns in batch["columns"]] == pytest.approx([4.354592, 4.443694])
