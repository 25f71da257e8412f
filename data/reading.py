"""What one data-parallel rank reads: its datasets, and its place among the ranks that share them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from data.loader import Dataset
from data.plan import describe_batch
from data.sampler import Order, Place, fixed_orders, orders

VAL_SAMPLES = 64


@dataclass
class Reading:
    train: Dataset
    val: Dataset
    rank: int
    ranks: int
    accumulate: int
    stream: int = 0  # in a mix, ranks with one number share out one sequence of batches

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
