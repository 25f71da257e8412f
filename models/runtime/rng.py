"""Random numbers that depend on (seed, purpose, step, position in the global batch) and on nothing else.

So no generator state is ever saved, and a sample gets the same noise on any rank, in any batch, on any device.
"""

import zlib
from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from models.runtime.distributed import to_device


def make_generator(seed: int, purpose: str, step: int = 0, position: int = 0) -> np.random.Generator:
    # Always four fields: NumPy gives [7, 1] and [7, 1, 0] the same stream.
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), step, position])


class BatchRNG:
    """One stream for each sample of a batch. Results have the shape (B, *shape) and lie on the device."""

    def __init__(
        self, seed: int, purpose: str, step: int, positions: Iterable[int], device: torch.device
    ) -> None:
        self.seed, self.purpose, self.step, self.positions, self.device = (
            seed,
            purpose,
            step,
            [*positions],
            device,
        )

    @cached_property
    def generators(self) -> list[np.random.Generator]:
        return [make_generator(self.seed, self.purpose, self.step, position) for position in self.positions]

    def part(self, name: str, rows: slice) -> "BatchRNG":
        """Other streams, for some of the samples."""
        return BatchRNG(self.seed, f"{self.purpose} {name}", self.step, self.positions[rows], self.device)

    def normal(self, *shape: int) -> Tensor:
        return self.stack([g.standard_normal(shape, dtype=np.float32) for g in self.generators])

    def uniform(self, *shape: int) -> Tensor:
        """In [0, 1)."""
        return self.stack([g.random(shape, dtype=np.float32) for g in self.generators])

    def integers(self, end: int, *shape: int) -> Tensor:
        """From 0 to end - 1."""
        return (self.uniform(*shape) * end).long().clamp(max=end - 1)

    def permutations(self, count: int) -> np.ndarray:
        """(B, count), on the CPU."""
        return np.stack([g.permutation(count) for g in self.generators])

    def stack(self, samples: list[np.ndarray]) -> Tensor:
        return to_device(torch.from_numpy(np.stack(samples)), self.device)


def seed_dropout(seed: int, step: int, rank: int, device: torch.device) -> None:
    """Dropout alone draws from torch's own generator, and so depends on the rank."""
    seeded = (
        torch.default_generator if device.type == "cpu" else torch
    )  # torch seeds every device, in a millisecond
    seeded.manual_seed(int(make_generator(seed, "dropout", step, rank).integers(2**32)))
