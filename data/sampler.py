"""The order of the data: a function of the seed alone, so all ranks agree and a run can start anywhere in it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from data.buckets import Bucket, Shape, by_shape, chances
from models.draws import generator
from models.messages import InputError

Place = tuple[int, int]  # an epoch, and how many of its batches have been consumed


@dataclass(frozen=True)
class Order:
    """One batch for one rank: what to load, and the keys of its random draws."""

    rows: list[int]
    shape: Shape
    seed: int
    step: int
    positions: range  # in the step's global batch
    place: Place  # once this step is done


class Epoch:
    """One shuffled pass, cut into batches of one shape each. It does not depend on the number of ranks."""

    def __init__(self, sizes: np.ndarray, buckets: list[Bucket], seed: int, epoch: int, stream: int = 0) -> None:
        rng = generator(seed, "epoch", epoch, stream)
        shuffled, luck = rng.permutation(len(sizes)), rng.random(len(sizes))
        self.groups: list[tuple[Shape, int, np.ndarray]] = []
        for bucket, chance in chances(sizes, buckets):
            chosen = (luck >= 0) & (luck < chance)
            luck -= chance
            for shape, rows in by_shape(sizes, shuffled[chosen[shuffled]], bucket):
                self.groups.append((shape, bucket.batch_size, rows))
        # A remainder is cut after the shuffle, so it is another one each epoch. Too few rows repeat to fill a batch.
        self.counts = [max(1, len(rows) // batch_size) for _, batch_size, rows in self.groups]
        self.labels = rng.permutation(np.repeat(np.arange(len(self.groups)), self.counts))
        self.turns = np.empty_like(self.labels)  # 0 for a group's first batch, 1 for its second, ...
        self.turns[self.labels.argsort(kind="stable")] = [turn for count in self.counts for turn in range(count)]

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, index: int) -> tuple[Shape, list[int]]:
        """Past the end, the groups go round again: that fills the one step of a set too small for all ranks."""
        lap, index = divmod(index, len(self))
        shape, batch_size, rows = self.groups[self.labels[index]]
        start = (self.turns[index] + lap * self.counts[self.labels[index]]) * batch_size
        return shape, rows[(start + np.arange(batch_size)) % len(rows)].tolist()


def orders(
    sizes: np.ndarray,
    buckets: list[Bucket],
    seed: int,
    rank: int = 0,
    ranks: int = 1,
    accumulate: int = 1,
    step: int = 0,
    place: Place = (0, 0),
    stream: int = 0,
) -> Iterator[Order]:
    """This rank's batches without end, `accumulate` for each step after `step`."""
    (first, done), per_step, empty = place, ranks * accumulate, 0
    for number in itertools.count(first):
        epoch = Epoch(sizes, buckets, seed, number, stream)
        empty = 0 if len(epoch) else empty + 1
        if empty > 1000:
            raise InputError("the buckets kept no clip in 1,000 epochs: raise their probabilities")
        while len(epoch) and done + per_step <= max(len(epoch), per_step):
            step, position = step + 1, stream << 20  # the datasets of a mix never share a position
            for index in range(per_step):
                shape, rows = epoch.batch(done + index)
                if index % ranks == rank:
                    positions = range(position, position + len(rows))
                    yield Order(rows, shape, seed, step, positions, place=(number, done + per_step))
                position += len(rows)
            done += per_step
        done = 0


def fixed_orders(sizes: np.ndarray, buckets: list[Bucket], samples: int) -> list[Order]:
    """At least `samples` samples that are the same in every run, for validation and for fitting."""
    found = []
    for order in orders(sizes, buckets, seed=0, accumulate=samples):
        found.append(order)
        if order.positions.stop >= samples:
            break
    return found
