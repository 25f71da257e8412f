"""The sampler: which rows make each batch, and which rank loads it.

Every rank computes the same shuffled list of batches from the seed and the epoch number. An
optimiser step consumes the next world_size * grad_accum of them, and rank r loads numbers r,
r + world_size, and so on. Batches that do not fill a last step are dropped. So a batch size is per rank,
ranks may have different shapes in one step, and a run can resume anywhere, at any world size. Rank and
world size count only the data-parallel ranks that read this dataset: the ranks of a sequence-parallel
group all load the same batch, and --mix gives each dataset ranks of its own.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from data.buckets import Bucket, bucket_probabilities, group_by_shape
from models.runtime.config import Shape
from models.runtime.console import InputError
from models.runtime.rng import make_generator

_POSITIONS_PER_STREAM = 1 << 20  # keeps the random draws of a mix's datasets apart
DataPosition = tuple[int, int]  # an epoch, and how many of its batches have been consumed


@dataclass(frozen=True)
class BatchSpec:
    """One batch for one rank: what to load, and the keys of its random draws."""

    rows: list[int]
    shape: Shape
    seed: int
    step: int
    positions: range  # of its samples in the step's global batch
    place: DataPosition  # where to resume once this step is done

    @property
    def epoch(self) -> int:
        return self.place[0]


class Epoch:
    """One shuffled pass over a dataset, in batches of one shape each. It is the same at any world size."""

    def __init__(
        self, sizes: np.ndarray, buckets: list[Bucket], seed: int, epoch: int, stream: int = 0
    ) -> None:
        rng = make_generator(seed, "epoch", epoch, stream)
        shuffled = rng.permutation(len(sizes))
        # A row goes to the bucket at which its cumulative probability passes its uniform draw.
        uniform = rng.random(len(sizes))
        self.groups: list[tuple[Shape, int, np.ndarray]] = []  # a shape, its batch size, and its rows
        for bucket, probability in bucket_probabilities(sizes, buckets):
            chosen = (uniform >= 0) & (uniform < probability)
            uniform -= probability
            for shape, rows in group_by_shape(sizes, shuffled[chosen[shuffled]], bucket):
                self.groups.append((shape, bucket.batch_size, rows))
        # A group's remainder is dropped after the shuffle, so other rows are dropped in each epoch.
        # A group that is smaller than a batch repeats its rows to fill one.
        self.counts = [max(1, len(rows) // batch_size) for _, batch_size, rows in self.groups]
        # The epoch's batch i is batch number turns[i] of group labels[i].
        self.labels = rng.permutation(np.repeat(np.arange(len(self.groups)), self.counts))
        self.turns = np.empty_like(self.labels)
        by_group = self.labels.argsort(kind="stable")
        self.turns[by_group] = [turn for count in self.counts for turn in range(count)]

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, index: int) -> tuple[Shape, list[int]]:
        """A batch's shape and rows. Indices wrap, so a dataset too small for all ranks fills one step."""
        lap, index = divmod(index, len(self))
        group = self.labels[index]
        shape, batch_size, rows = self.groups[group]
        start = (self.turns[index] + lap * self.counts[group]) * batch_size
        return shape, rows[(start + np.arange(batch_size)) % len(rows)].tolist()


def batch_specs(
    sizes: np.ndarray,
    buckets: list[Bucket],
    seed: int,
    rank: int = 0,
    world_size: int = 1,
    grad_accum: int = 1,
    step: int = 0,
    data_position: DataPosition = (0, 0),
    stream: int = 0,
) -> Iterator[BatchSpec]:
    """The sampler: this rank's batches without end, `grad_accum` of them for each step after `step`."""
    first_epoch, consumed = data_position
    batches_per_step = world_size * grad_accum
    empty_epochs = 0
    for epoch_index in itertools.count(first_epoch):
        epoch = Epoch(sizes, buckets, seed, epoch_index, stream)
        empty_epochs = 0 if len(epoch) else empty_epochs + 1
        if empty_epochs > 1000:
            raise InputError("the buckets kept no clip in 1,000 epochs: raise their probabilities")
        while len(epoch) and consumed + batches_per_step <= max(len(epoch), batches_per_step):
            step += 1
            resume_at = (epoch_index, consumed + batches_per_step)
            position = stream * _POSITIONS_PER_STREAM
            for index in range(batches_per_step):
                shape, rows = epoch.batch(consumed + index)
                if index % world_size == rank:
                    positions = range(position, position + len(rows))
                    yield BatchSpec(rows, shape, seed, step, positions, place=resume_at)
                position += len(rows)
            consumed += batches_per_step
        consumed = 0


def fixed_batch_specs(sizes: np.ndarray, buckets: list[Bucket], samples: int) -> list[BatchSpec]:
    """Batches of at least `samples` samples in all, the same in every run, for validation and fitting."""
    specs = []
    for spec in batch_specs(sizes, buckets, seed=0, grad_accum=samples):
        specs.append(spec)
        if spec.positions.stop >= samples:
            break
    return specs
