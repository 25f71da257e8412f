"""From the sampler's orders to batches, in this process or in workers."""

import contextlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from data.buckets import (
    MIN_PROBABILITY,
    Bucket,
    Shape,
    bucket_probabilities,
    group_by_shape,
    reachable_shapes,
)
from data.formats.probe import UnreadableError
from models.compat import keep_old_names
from models.runtime.console import InputError, list_some, pluralize
from models.runtime.distributed import to_device
from models.runtime.rng import make_generator
from models.text_encoder import TextEncoder

# The order of the data: a function of the seed alone, so all ranks agree and a run can start anywhere in it.


DataPosition = tuple[int, int]  # an epoch, and how many of its batches have been consumed


@dataclass(frozen=True)
class BatchSpec:
    """One batch for one rank: what to load, and the keys of its random draws."""

    rows: list[int]
    shape: Shape
    seed: int
    step: int
    positions: range  # in the step's global batch
    place: DataPosition  # once this step is done


class Epoch:
    """One shuffled pass, cut into batches of one shape each. It does not depend on the number of ranks."""

    def __init__(
        self, sizes: np.ndarray, buckets: list[Bucket], seed: int, epoch: int, stream: int = 0
    ) -> None:
        rng = make_generator(seed, "epoch", epoch, stream)
        shuffled, luck = rng.permutation(len(sizes)), rng.random(len(sizes))
        self.groups: list[tuple[Shape, int, np.ndarray]] = []
        for bucket, chance in bucket_probabilities(sizes, buckets):
            chosen = (luck >= 0) & (luck < chance)
            luck -= chance
            for shape, rows in group_by_shape(sizes, shuffled[chosen[shuffled]], bucket):
                self.groups.append((shape, bucket.batch_size, rows))
        # A remainder is cut after the shuffle, so it is another one each epoch. Too few rows repeat to fill a batch.
        self.counts = [max(1, len(rows) // batch_size) for _, batch_size, rows in self.groups]
        self.labels = rng.permutation(np.repeat(np.arange(len(self.groups)), self.counts))
        self.turns = np.empty_like(self.labels)  # 0 for a group's first batch, 1 for its second, ...
        self.turns[self.labels.argsort(kind="stable")] = [
            turn for count in self.counts for turn in range(count)
        ]

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, index: int) -> tuple[Shape, list[int]]:
        """Past the end, the groups go round again: that fills the one step of a set too small for all ranks."""
        lap, index = divmod(index, len(self))
        shape, batch_size, rows = self.groups[self.labels[index]]
        start = (self.turns[index] + lap * self.counts[self.labels[index]]) * batch_size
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
    """This rank's batches without end, `accumulate` for each step after `step`."""
    (first, done), per_step, empty = data_position, world_size * grad_accum, 0
    for number in itertools.count(first):
        epoch = Epoch(sizes, buckets, seed, number, stream)
        empty = 0 if len(epoch) else empty + 1
        if empty > 1000:
            raise InputError("the buckets kept no clip in 1,000 epochs: raise their probabilities")
        while len(epoch) and done + per_step <= max(len(epoch), per_step):
            step, position = step + 1, stream << 20  # the datasets of a mix never share a position
            for index in range(per_step):
                shape, rows = epoch.batch(done + index)
                if index % world_size == rank:
                    positions = range(position, position + len(rows))
                    yield BatchSpec(rows, shape, seed, step, positions, place=(number, done + per_step))
                position += len(rows)
            done += per_step
        done = 0


def fixed_batch_specs(sizes: np.ndarray, buckets: list[Bucket], samples: int) -> list[BatchSpec]:
    """At least `samples` samples that are the same in every run, for validation and for fitting."""
    found = []
    for order in batch_specs(sizes, buckets, seed=0, grad_accum=samples):
        found.append(order)
        if order.positions.stop >= samples:
            break
    return found


Batch = dict[str, Any]  # the samples' entries, stacked, and the "order"


class Dataset(Protocol):
    sizes: np.ndarray  # (N, 3): the usable frames, the height and the width of each row
    buckets: list[Bucket]
    fingerprint: str  # changes when the rows or the buckets do
    fps: float  # the typical frame rate

    def caption(self, row: int) -> str: ...

    def sample(self, row: int, shape: Shape, rng: np.random.Generator) -> dict[str, Any]:
        """{"video": uint8 (3, T, H, W), "text": str, "fps": float}. Every random choice comes from `rng`."""


def load_batch(dataset: Dataset, order: BatchSpec) -> Batch:
    """Samples that cannot be read are replaced by the others of their batch, and a batch with none by another."""
    spares = batch_specs(dataset.sizes, dataset.buckets, seed=order.step)
    for attempt in itertools.chain([order], itertools.islice(spares, 1000)):
        positions = range(order.positions.start, order.positions.start + len(attempt.rows))
        samples = []
        for row, position in zip(attempt.rows, positions, strict=True):
            rng = make_generator(order.seed, "augment", order.step, position)
            with contextlib.suppress(UnreadableError):  # the dataset has named the file
                samples.append(dataset.sample(row, attempt.shape, rng))
        if samples:
            samples = [*itertools.islice(itertools.cycle(samples), len(positions))]
            fps = torch.tensor(
                [samples[0].get("fps", 0)] * len(samples)
            )  # in case a user's collate_fn drops it
            batch = {"fps": fps} | (getattr(dataset, "collate_fn", None) or collate)(samples)
            T, H, W = (
                batch["video"].shape[2:] if "video" in batch else attempt.shape
            )  # a user's items set theirs
            return batch | {
                "order": replace(order, rows=attempt.rows, shape=(T, H, W), positions=positions)
            }
    raise InputError("no file could be read in 1,000 batches: check that the data is still where it was")


def collate(samples: list[dict[str, Any]]) -> Batch:
    """Text features differ in length, and stay a list."""
    if len(shapes := {tuple(sample["video"].shape) for sample in samples if "video" in sample}) > 1:
        raise InputError(
            f"one batch has videos of the shapes {list_some(sorted(shapes))}: give the dataset a batch size of 1"
        )
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    return {
        key: values if key == "features" else default_collate(values) for key, values in columns.items()
    }


class Batches(torch.utils.data.Dataset[Batch | InputError]):
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __getitem__(self, order: BatchSpec) -> Batch | InputError:
        try:
            return load_batch(self.dataset, order)
        except InputError as error:
            return error  # raised in a worker, it would come back with a traceback for a message


def leave_process_group(worker: int) -> None:
    os.setpgrp()  # torchrun signals a rank's whole process group, and a rank cannot save once its workers have died


def load_batches(
    dataset: Dataset, stream: Iterable[BatchSpec], workers: int, device: torch.device, **options: Any
) -> Iterator[Batch]:
    """`options` are DataLoader's, from a mix file."""
    workers = options.pop("num_workers", workers)
    loader = DataLoader(
        Batches(dataset),
        sampler=stream,
        batch_size=None,
        num_workers=workers,
        **options if workers else {},
        worker_init_fn=leave_process_group,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # or starting the loader would draw from the global one
    )
    for batch in loader:
        if isinstance(batch, InputError):
            raise batch
        yield batch


def to_video(pixels: Tensor, device: torch.device) -> Tensor:
    """uint8 -> float32 in [-1, 1], converted on the device. Floats are taken to be in that range."""
    return (
        to_device(pixels.float(), device)
        if pixels.is_floating_point()
        else to_device(pixels, device) / 127.5 - 1
    )


def single_batches(dataset: Dataset, count: int) -> Iterator[Batch]:
    """Batches of one, the same in every run and at any batch size."""
    buckets = [replace(bucket, batch_size=1) for bucket in dataset.buckets]
    return (load_batch(dataset, order) for order in fixed_batch_specs(dataset.sizes, buckets, count))


def preview_videos(dataset: Dataset, count: int, device: torch.device) -> list[Tensor]:
    """Clips (3, T, H, W) for previews."""
    return [
        to_video(batch["video"], device)[0]
        for batch in single_batches(dataset, min(count, len(dataset.sizes)))
    ]


def clips_for_pca(dataset: Dataset) -> Iterator[Tensor]:
    """Up to 128 clips on the CPU, and fewer if they are large."""
    values = 0
    for batch in single_batches(dataset, 128):
        yield to_video(batch["video"], torch.device("cpu"))
        if (values := values + batch["video"].numel()) > 3e8:
            return


# What one data-parallel rank reads: its datasets, and its place among the ranks that share them.


VAL_SAMPLES = 64


@dataclass
class DataShard:
    """The datasets that one data-parallel rank reads, and its position among the ranks that share them."""

    train: Dataset
    val: Dataset
    rank: int  # among the data-parallel ranks that read this dataset
    ranks: int  # how many of them there are
    accumulate: int  # batches for each optimiser step
    # Only --mix sets the rest.
    stream: int = 0  # ranks with the same stream divide one sequence of batches among them
    loss_weight: float = 1.0
    loader_options: dict[str, Any] = field(default_factory=dict)  # keywords of DataLoader
    # {"loss/i": factor}: the mean of factor * loss over all ranks is the loss on dataset i.
    dataset_loss_factors: dict[str, float] = field(default_factory=dict)

    def train_specs(self, seed: int, step: int, place: DataPosition) -> Iterator[BatchSpec]:
        """This rank's training batches, without end, from the step after `step`."""
        return batch_specs(
            self.train.sizes,
            self.train.buckets,
            seed,
            rank=self.rank,
            world_size=self.ranks,
            grad_accum=self.accumulate,
            step=step,
            data_position=place,
            stream=self.stream,
        )

    def val_specs(self) -> list[BatchSpec]:
        """All validation batches of this dataset. The caller takes its rank's slice."""
        return fixed_batch_specs(self.val.sizes, self.val.buckets, VAL_SAMPLES)

    orders = train_specs  # release 0.1's names
    val_orders = val_specs

    def describe(self) -> dict[str, Any]:
        """What a resume compares. A place counts batches, so it is converted if --batch-size has changed."""
        bucket = self.train.buckets[0]
        return {
            "fingerprint": self.train.fingerprint,
            "batch_size": 1 if bucket.min_area else bucket.batch_size,
            "global_batch": describe_batch(self.train, self.ranks * self.accumulate),
            "exact": not getattr(self.train, "streamed", False),
        }


# The lines that say what a run will train on, before any model is built.


def describe_batch(dataset: Dataset, batches: int) -> str:
    """The samples in a step of that many batches: one number, or a range if buckets differ."""
    sizes = {
        b.batch_size * batches
        for b, chance in bucket_probabilities(dataset.sizes, dataset.buckets)
        if chance.max() > MIN_PROBABILITY
    }
    return " to ".join(map(str, sorted({min(sizes), max(sizes)})))


def describe_plan(train: Dataset, val: Dataset, seed: int, ranks: int, accumulate: int) -> str:
    """Clips per bucket, the global batch, and the steps of the first epoch."""
    lines = []
    for bucket, chance in bucket_probabilities(train.sizes, train.buckets):
        if (clips := chance.sum()) > MIN_PROBABILITY:
            kind = (
                getattr(train, "noun", "stills")
                if bucket.frames == 1
                else f"clips of {bucket.frames} frames"
            )
            amount = f"{clips:,.0f}" if abs(clips - round(clips)) < 1e-6 else f"about {clips:,.1f}"
            kind = re.sub(r"s\b", "", kind, count=1) if amount == "1" else kind
            lines.append(f"  bucket {bucket.resolution}: {amount} {kind}, batch size {bucket.batch_size}")
    steps = max(1, len(Epoch(train.sizes, train.buckets, seed, 0)) // (ranks * accumulate))
    batch = describe_batch(train, ranks * accumulate)
    held = "on training files" if val.sizes is train.sizes else f"on {len(val.sizes):,} held-out samples"
    parts = pluralize(ranks, "rank") + f", {accumulate} batches each" * (accumulate > 1)
    lines.append(f"global batch {batch} ({parts}), {pluralize(steps, 'step')} per epoch")
    return "\n".join([*lines, f"validation {held}"])


def preview_captions(dataset: Dataset, count: int) -> list[str]:
    """The first few that differ."""
    return list(dict.fromkeys(dataset.caption(row) for row in range(min(len(dataset.sizes), 256))))[:count]


def preview_shape(dataset: Dataset) -> Shape:
    """The shape that most clips can have, or most stills if there are no clips."""
    options = reachable_shapes(dataset.sizes, dataset.buckets)
    return max(options, key=lambda option: (option[1][0] > 1, len(option[2])))[1]


def describe_captions(datasets: list[Dataset], encoder: TextEncoder) -> str:
    """How many captions the text encoder will cut. Of many rows, an even sample of 20,000 is counted."""
    step, limit = -(-sum(len(dataset.sizes) for dataset in datasets) // 20_000), encoder.max_length
    captions = Counter(
        dataset.caption(row) for dataset in datasets for row in range(0, len(dataset.sizes), step)
    )
    try:
        long = step * sum(
            count for caption, count in captions.items() if encoder.count_tokens(caption) > limit
        )
    except (
        InputError
    ) as error:  # a dry run can do without the tokenizer; a real one stops when it loads the weights
        return f"captions were not counted: {error}"
    if not long:
        return f"captions fit in {limit} tokens"
    return f"{'about ' * (step > 1)}{long:,} captions are longer than {limit} tokens, and will be cut"


keep_old_names(__name__)  # release 0.1's names still import from here
