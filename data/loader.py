"""A rank's shard of the data, and loading the batches that sampler.py chooses for it.

A batch is a dict of B samples that have one shape. Its tensors are on the CPU.

    "video"    uint8 (B, 3, T, H, W), RGB from 0 to 255. `to_video` makes it float32 in [-1, 1] on the device.
               A user's dataset class may give floats in [-1, 1] instead. A still has T = 1.
    "frames"   int64 (B, T), the numbers of these frames in each sample's file
    "text"     a list of B captions
    "fps"      float64 (B,), the frame rate after striding; STILL_FPS for a still
    "columns"  a list of B dicts, each with the cells of the sample's row in the manifest, if there is one
    "actions"  with --use-actions, a list of B tensors (N, A): the rows that led from first to last frame
    "spec"     the BatchSpec that was loaded, whose seed, step and positions key the batch's random draws

With --cache, the VAE's "moments" (B, C, T, H, W at latent size) replace "video", and a text encoder adds
"features", a list of B tensors (L, D). A pose batch has only "spec", "photos" (B, 2, 3, H, W) and
"poses" (B, 2, 20, H, W), both uint8 from 0 to 255.
"""

import contextlib
import itertools
import os
import signal
import threading
import zlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, default_convert

from data.buckets import MIN_PROBABILITY, bucket_probabilities, reachable_shapes
from data.dataset import Batch, Dataset
from data.formats.probe import UnreadableError
from data.sampler import BatchSpec, DataPosition, Epoch, batch_specs, fixed_batch_specs
from models.runtime.config import Shape
from models.runtime.console import InputError
from models.runtime.distributed import all_gather_dict
from models.runtime.rng import make_generator
from models.runtime.stopping import STOP_SIGNALS

VAL_SAMPLES = 64
_RECENT_FILES = 256  # training stops once more than half of the latest files cannot be read
FEWER_WORKERS = "try fewer --workers, even 0, or give the container a larger --shm-size"


@dataclass
class DataShard:
    """The datasets that one data-parallel rank reads, and its position among the ranks that share them."""

    train: Dataset
    val: Dataset
    rank: int  # among the data-parallel ranks that read this dataset
    ranks: int  # how many of them there are
    accumulate: int  # gradient accumulation: this rank's batches in each optimiser step
    # Only --mix sets the rest.
    stream: int = 0  # ranks with the same stream divide one sequence of batches among them
    loss_weight: float = 1.0
    loader_options: dict[str, Any] = field(default_factory=dict)  # keywords of DataLoader
    # {"loss/i": factor}: the mean of factor * loss over all ranks is the loss on dataset i.
    dataset_loss_factors: dict[str, float] = field(default_factory=dict)
    file_sets: list[Dataset] = field(default_factory=list)  # the training sets of all ranks that read files

    @property
    def train_sets(self) -> list[Dataset]:
        """The training data of the whole run, as far as this rank can read it."""
        return self.file_sets or [self.train]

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

    def val_specs(self, batch_size: int | None = None, samples: int = VAL_SAMPLES) -> list[BatchSpec]:
        """All validation batches of this dataset. The caller takes its rank's slice."""
        buckets = [
            replace(bucket, batch_size=batch_size or bucket.batch_size) for bucket in self.val.buckets
        ]
        return fixed_batch_specs(self.val.sizes, buckets, samples)

    def trial_batch(self) -> Batch:
        """The first validation batch, for passes that are not steps."""
        return load_batch(self.val, self.val_specs()[0])

    def shortest_side(self, group: dist.ProcessGroup) -> int:
        """The shortest side of any rank's buckets. A bucket of many aspect ratios counts as its squarest."""
        side = torch.tensor(
            min(max(min(size) for _, size in bucket.sizes) for bucket in self.train.buckets)
        )
        dist.all_reduce(side, dist.ReduceOp.MIN, group)
        return int(side)

    def steps_per_epoch(self, seed: int, group: dist.ProcessGroup) -> int:
        """The steps of the first epoch, of the longest dataset in a mix. All ranks must call this."""
        batches = len(Epoch(self.train.sizes, self.train.buckets, seed, epoch=0, stream=self.stream))
        steps = max(1, batches // (self.ranks * self.accumulate))
        return max(all_gather_dict(self.stream, steps, group).values())

    def train_batches(
        self, seed: int, step: int, cursor: DataPosition, workers: int, device: torch.device
    ) -> Iterator[Batch]:
        """This rank's endless stream of batches, from the step after `step`."""
        specs = self.train_specs(seed, step, cursor)
        return load_batches(self.train, specs, workers, device, **self.loader_options)

    def val_batches(self, specs: list[BatchSpec], workers: int, device: torch.device) -> Iterator[Batch]:
        """These validation batches, which loader workers decode while the device computes."""
        return load_batches(self.val, specs, min(workers, len(specs)), device, **self.loader_options)

    def named_losses(self, loss: Tensor) -> dict[str, Any]:
        """This rank's terms of the logged losses, which are their means over all ranks."""
        factors = {"loss": self.loss_weight} | self.dataset_loss_factors
        return {name: loss * factor for name, factor in factors.items()}

    def describe(self) -> dict[str, Any]:
        """For a resume and the report. A DataPosition counts batches, so a new --batch-size converts it."""
        bucket = self.train.buckets[0]
        return {
            "fingerprint": self.train.fingerprint,
            "batch_size": 1 if bucket.from_file else bucket.batch_size,
            "global_batch": describe_batch(self.train, self.ranks * self.accumulate),
            "exact": not self.train.streamed,
            "val_is_train": self.val.sizes is self.train.sizes or self.val.is_trained_on,
        }


class FailedReads:
    """Which of the latest files could not be read. A few bad files are skipped, but not most of them."""

    def __init__(self, num_rows: int) -> None:
        self.window = min(num_rows, _RECENT_FILES)
        self.failed: OrderedDict[int, bool] = OrderedDict()  # by row, the latest last

    def add(self, row: int, failed: bool) -> None:
        self.failed[row] = failed
        self.failed.move_to_end(row)
        if len(self.failed) > self.window:
            self.failed.popitem(last=False)
        if failed and (count := sum(self.failed.values())) > self.window / 2:
            raise InputError(
                f"{count} of the last {len(self.failed)} files could not be read: "
                "check that the data is still where it was"
            )


def load_batch(dataset: Dataset, spec: BatchSpec, failed_reads: FailedReads | None = None) -> Batch:
    """An unreadable sample is replaced by one from its batch, and a wholly unreadable batch by another."""
    failed_reads = failed_reads or FailedReads(len(dataset.sizes))
    fallbacks = batch_specs(dataset.sizes, dataset.buckets, seed=spec.step)
    for attempt in itertools.chain([spec], itertools.islice(fallbacks, 1000)):
        positions = range(spec.positions.start, spec.positions.start + len(attempt.rows))
        samples = []
        for row, position in zip(attempt.rows, positions, strict=True):
            rng = make_generator(spec.seed, "augment", spec.step, position)
            try:
                samples.append(dataset.sample(row, attempt.shape, rng))
                failed_reads.add(row, failed=False)
            except UnreadableError:  # the dataset has already reported the file
                failed_reads.add(row, failed=True)
        if not samples:
            continue
        batch = dataset.collate(list(itertools.islice(itertools.cycle(samples), len(positions))))
        # The items of a user's class have shapes of their own.
        T, H, W = batch["video"].shape[2:] if "video" in batch else attempt.shape
        return batch | {"spec": replace(spec, rows=attempt.rows, shape=(T, H, W), positions=positions)}
    raise InputError("no file could be read in 1,000 batches: check that the data is still where it was")


class Batches(torch.utils.data.Dataset[Batch | InputError]):
    """Maps a BatchSpec to its batch, so that a DataLoader worker loads whole batches."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.failed_reads = FailedReads(len(dataset.sizes))

    def __getitem__(self, spec: BatchSpec) -> Batch | InputError:
        try:
            return load_batch(self.dataset, spec, self.failed_reads)
        except InputError as error:
            return error  # if a worker raised it, DataLoader would put a traceback in its message


class FirstWindows(torch.utils.data.Dataset[Batch | None]):
    """Each clip's first window once, for evaluation. A bad file is reported and skipped, not replaced."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __getitem__(self, batch: tuple[Shape, list[int]]) -> Batch | None:
        shape, rows = batch
        samples = []
        for row in rows:
            path = self.dataset.row(row)["path"]
            # A clip's noise is keyed by its file name, so moving or growing the dataset leaves it alone.
            key = zlib.crc32(Path(path).name.encode(errors="replace"))
            with contextlib.suppress(UnreadableError):
                sample = self.dataset.window(row, shape, start=0)
                samples.append(sample | {"row": row, "path": path, "key": key})
        return self.dataset.collate(samples) if samples else None

    def batches(self, batch_size: int, workers: int, rank: int, ranks: int) -> Iterator[Batch]:
        """This rank's shard at world size `ranks`. A shape's last batch is short, not padded or dropped."""
        specs = []
        for _, shape, rows in reachable_shapes(self.dataset.sizes, self.dataset.buckets):
            local_rows = rows[rank::ranks].tolist()
            for start in range(0, len(local_rows), batch_size):
                specs.append((shape, local_rows[start : start + batch_size]))
        return filter(None, run_loader(self, specs, workers))


def in_shared_memory(value: Any) -> Any:
    """DataLoader would put a worker's tensors there in a background thread, and hang if there were no room."""
    if isinstance(value, dict):
        return {key: in_shared_memory(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [in_shared_memory(item) for item in value]
    value = default_convert(value)
    if isinstance(value, Tensor) and not value.is_shared():
        return value.clone().share_memory_()  # a tensor that the dataset keeps would hold its room for good
    return value


def leave_process_group(worker: int) -> None:
    """torchrun signals a rank's whole Unix process group. The rank must stop, and not its workers."""
    os.setpgrp()
    for number in STOP_SIGNALS:
        if number != signal.SIGTERM:  # which is how DataLoader ends a worker
            signal.signal(number, signal.SIG_IGN)


def load_batches(
    dataset: Dataset, stream: Iterable[BatchSpec], workers: int, device: torch.device, **options: Any
) -> Iterator[Batch]:
    """Load a batch for each spec in `stream`. `options` are DataLoader keywords from a mix file."""
    workers = options.pop("num_workers", workers)
    worker_options = options if workers else {}
    return run_loader(Batches(dataset), stream, workers, pin_memory=device.type == "cuda", **worker_options)


def run_loader(
    source: Batches | FirstWindows, stream: Iterable[Any], workers: int, **options: Any
) -> Iterator[Any]:
    """A DataLoader whose workers' failures end in one line."""
    loader = DataLoader(
        source,
        sampler=stream,
        batch_size=None,
        num_workers=workers,
        collate_fn=in_shared_memory if workers else None,
        worker_init_fn=leave_process_group,
        generator=torch.Generator(),  # otherwise starting the loader draws from the global generator
        **options,
    )
    batches = iter(loader)
    if workers and threading.current_thread() is threading.main_thread():
        # DataLoader's handler would raise a worker's death in the middle of a step. Without it, `next` does.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        for batch in batches:
            if isinstance(batch, InputError):
                raise batch
            yield batch
    except (RuntimeError, ConnectionError, EOFError) as error:
        if "</torch_" in str(error):  # how torch names its files in shared memory
            raise InputError(f"the batches do not fit in shared memory: {FEWER_WORKERS}") from None
        # A worker that dies while it hands over a batch breaks the connection that shares the tensors.
        is_lost_connection = workers and not isinstance(error, RuntimeError)
        if not (is_lost_connection or str(error).startswith("DataLoader worker (pid")):
            raise
        raise InputError(f"a data loader worker was killed, often for memory: {FEWER_WORKERS}") from None


def describe_batch(dataset: Dataset, batches: int) -> str:
    """The global batch size of a step of `batches` batches: one number, or a range if buckets differ."""
    sizes = [
        bucket.batch_size * batches
        for bucket, probability in bucket_probabilities(dataset.sizes, dataset.buckets)
        if probability.max() > MIN_PROBABILITY
    ]
    low, high = min(sizes), max(sizes)
    return str(low) if low == high else f"{low} to {high}"
