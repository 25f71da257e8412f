"""From the sampler's orders to batches, in this process or in workers."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from data.buckets import Bucket, Shape
from data.probe import UnreadableError
from data.sampler import Order, fixed_orders, orders
from models.devices import send
from models.draws import generator
from models.messages import InputError, some

Batch = dict[str, Any]  # the samples' entries, stacked, and the "order"


class Dataset(Protocol):
    sizes: np.ndarray  # (N, 3): the usable frames, the height and the width of each row
    buckets: list[Bucket]
    fingerprint: str  # changes when the rows or the buckets do
    fps: float  # the typical frame rate

    def caption(self, row: int) -> str: ...

    def sample(self, row: int, shape: Shape, rng: np.random.Generator) -> dict[str, Any]:
        """{"video": uint8 (3, T, H, W), "text": str, "fps": float}. Every random choice comes from `rng`."""


def load_batch(dataset: Dataset, order: Order) -> Batch:
    """Samples that cannot be read are replaced by the others of their batch, and a batch with none by another."""
    spares = orders(dataset.sizes, dataset.buckets, seed=order.step)
    for attempt in itertools.chain([order], itertools.islice(spares, 1000)):
        positions = range(order.positions.start, order.positions.start + len(attempt.rows))
        samples = []
        for row, position in zip(attempt.rows, positions, strict=True):
            rng = generator(order.seed, "augment", order.step, position)
            with contextlib.suppress(UnreadableError):  # the dataset has named the file
                samples.append(dataset.sample(row, attempt.shape, rng))
        if samples:
            samples = [*itertools.islice(itertools.cycle(samples), len(positions))]
            fps = torch.tensor([samples[0].get("fps", 0)] * len(samples))  # in case a user's collate_fn drops it
            batch = {"fps": fps} | (getattr(dataset, "collate_fn", None) or collate)(samples)
            T, H, W = batch["video"].shape[2:] if "video" in batch else attempt.shape  # a user's items set theirs
            return batch | {"order": replace(order, rows=attempt.rows, shape=(T, H, W), positions=positions)}
    raise InputError("no file could be read in 1,000 batches: check that the data is still where it was")


def collate(samples: list[dict[str, Any]]) -> Batch:
    """Text features differ in length, and stay a list."""
    if len(shapes := {tuple(sample["video"].shape) for sample in samples if "video" in sample}) > 1:
        raise InputError(
            f"one batch has videos of the shapes {some(sorted(shapes))}: give the dataset a batch size of 1"
        )
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    return {key: values if key == "features" else default_collate(values) for key, values in columns.items()}


class Batches(torch.utils.data.Dataset[Batch | InputError]):
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __getitem__(self, order: Order) -> Batch | InputError:
        try:
            return load_batch(self.dataset, order)
        except InputError as error:
            return error  # raised in a worker, it would come back with a traceback for a message


def leave_process_group(worker: int) -> None:
    os.setpgrp()  # torchrun signals a rank's whole process group, and a rank cannot save once its workers have died


def load_batches(
    dataset: Dataset, stream: Iterable[Order], workers: int, device: torch.device, **options: Any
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
    return send(pixels.float(), device) if pixels.is_floating_point() else send(pixels, device) / 127.5 - 1


def single_batches(dataset: Dataset, count: int) -> Iterator[Batch]:
    """Batches of one, the same in every run and at any batch size."""
    buckets = [replace(bucket, batch_size=1) for bucket in dataset.buckets]
    return (load_batch(dataset, order) for order in fixed_orders(dataset.sizes, buckets, count))


def first_videos(dataset: Dataset, count: int, device: torch.device) -> list[Tensor]:
    """Clips (3, T, H, W) for previews."""
    return [to_video(batch["video"], device)[0] for batch in single_batches(dataset, min(count, len(dataset.sizes)))]


def fitting_clips(dataset: Dataset) -> Iterator[Tensor]:
    """Up to 128 clips on the CPU, and fewer if they are large."""
    values = 0
    for batch in single_batches(dataset, 128):
        yield to_video(batch["video"], torch.device("cpu"))
        if (values := values + batch["video"].numel()) > 3e8:
            return
