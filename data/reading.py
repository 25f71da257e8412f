"""What one data-parallel rank reads: its dataset, opened, and its place among the ranks that share it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from data.loader import Dataset
from data.mix import Mix
from data.plan import describe_batch, describe_plan
from data.sampler import Order, Place, fixed_orders, orders
from data.scan import scan
from data.user_dataset import UserDataset
from models.messages import say
from models.ranks import from_rank_zero

VAL_SAMPLES = 64


@dataclass
class Reading:
    train: Dataset
    val: Dataset
    stream: int  # ranks with one number share out one sequence of batches
    rank: int
    ranks: int
    accumulate: int
    others: list[Dataset]  # the training sets of all the mix's files, this one's among them

    def orders(self, seed: int, step: int, place: Place) -> Iterator[Order]:
        sizes, buckets = self.train.sizes, self.train.buckets
        return orders(sizes, buckets, seed, self.rank, self.ranks, self.accumulate, step, place, self.stream)

    def val_orders(self) -> list[Order]:
        """Those of all ranks of this stream."""
        return fixed_orders(self.val.sizes, self.val.buckets, VAL_SAMPLES)

    def describe(self) -> dict[str, Any]:
        """What a resume compares. A place counts batches, so it is converted if --batch-size has changed."""
        bucket = self.train.buckets[0]
        return {
            "fingerprint": self.train.fingerprint,
            "batch_size": 1 if bucket.min_area else bucket.batch_size,
            "global_batch": describe_batch(self.train, self.ranks * self.accumulate),
            "exact": not getattr(self.train, "streamed", False),
        }


def open_mix(
    mix: Mix,
    rank: int,
    ranks: int,
    accumulate: int,
    seed: int,
    val: Path | None,
    out: Path,
    thorough: bool,
    group: dist.ProcessGroup,
) -> Reading:
    """Every process calls this, with its data-parallel rank. Rank 0 checks all files and prints the plan."""
    shares, files = mix.shares(ranks), [index for index, part in enumerate(mix.parts) if not part.target]
    sources = [mix.parts[index].source for index in files]
    found = from_rank_zero(scan(sources, val, out, thorough) if dist.get_rank() == 0 else None, group)
    pairs = dict(zip(files, found, strict=True))
    for index, pair in pairs.items() if dist.get_rank() == 0 else []:
        heading = f"dataset {index}:\n" * (len(mix.parts) > 1)
        say(heading + describe_plan(*pair, seed, sum(share.dataset == index for share in shares), accumulate))

    share, others = shares[rank], list[Dataset](train for train, _ in found)
    part = mix.parts[share.dataset]
    if not part.target:
        return Reading(*pairs[share.dataset], share.dataset, share.partition, share.partitions, accumulate, others)
    # A user's class is told its partition and splits itself, so each of its ranks has a stream of its own.
    items = part.target(partition_id=share.partition, num_partitions=share.partitions, **part.arguments)
    name = f"{part.target.__name__} {share.partition}/{share.partitions}"
    train = UserDataset(items, name, part.source.buckets[0].batch_size)
    return Reading(
        train,
        train.for_validation(),
        share.dataset + share.partition * len(mix.parts),
        0,
        1,
        accumulate,
        others or [train],
    )
