"""Reproducible random numbers: every draw follows from (seed, purpose, step, position) and nothing else.

    seed        The run's --seed.
    purpose     A string that names the use, such as "loss", "augment" or "sample".
    step        The training step, or another counter, such as the epoch for a shuffle.
    position    The sample's index in the global batch of that step, counted across all ranks.

The four numbers [seed, crc32(purpose), step, position] seed a new NumPy generator on the CPU. Successive
draws advance that generator, so their order matters: a draw added in the middle changes all later ones,
unless it has a purpose of its own.

No generator state is ever saved, and a sample gets the same noise on any rank, with any local batch size and
on any device. The one exception is dropout: see `seed_dropout`.
"""

import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from models.runtime.distributed import to_device

_MIN_THREADED_NUMEL = 1 << 19  # Drawing fewer numbers does not repay starting the threads.


def make_generator(seed: int, purpose: str, step: int = 0, position: int = 0) -> np.random.Generator:
    # The key always has four fields, because NumPy gives [7, 1] and [7, 1, 0] the same stream.
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), step, position])


class BatchRNG:
    """One generator for each sample of a batch. Draws have the shape (B, *shape) and are on `device`."""

    def __init__(
        self, seed: int, purpose: str, step: int, positions: Iterable[int], device: torch.device
    ) -> None:
        self.seed = seed
        self.purpose = purpose
        self.step = step
        self.positions = list(positions)
        self.device = device

    @cached_property
    def generators(self) -> list[np.random.Generator]:
        return [make_generator(self.seed, self.purpose, self.step, position) for position in self.positions]

    def part(self, name: str, rows: slice) -> "BatchRNG":
        """Independent generators for a slice of the batch, with `name` appended to the purpose."""
        return BatchRNG(self.seed, f"{self.purpose} {name}", self.step, self.positions[rows], self.device)

    def normal(self, *shape: int) -> Tensor:
        noise = np.empty((len(self.generators), *shape), dtype=np.float32)

        def fill(row: int) -> None:
            self.generators[row].standard_normal(dtype=np.float32, out=noise[row, ...])

        if noise.size < _MIN_THREADED_NUMEL:
            for row in range(len(noise)):
                fill(row)
        else:
            # The device waits for these. NumPy releases the GIL, and no two rows share a generator.
            with ThreadPoolExecutor() as pool:
                list(pool.map(fill, range(len(noise))))
        return to_device(torch.from_numpy(noise), self.device)

    def uniform(self, *shape: int) -> Tensor:
        """Values in [0, 1)."""
        return self.stack([rng.random(shape, dtype=np.float32) for rng in self.generators])

    def integers(self, end: int, *shape: int) -> Tensor:
        """Values from 0 to end - 1."""
        return (self.uniform(*shape) * end).long().clamp(max=end - 1)

    def permutations(self, count: int) -> np.ndarray:
        """A permutation of range(count) for each sample: (B, count), on the CPU."""
        return np.stack([rng.permutation(count) for rng in self.generators])

    def stack(self, samples: list[np.ndarray]) -> Tensor:
        return to_device(torch.from_numpy(np.stack(samples)), self.device)


def seed_dropout(seed: int, step: int, rank: int, device: torch.device) -> None:
    """Seed torch's own generator for one step. Only dropout uses it, so only dropout depends on the rank."""
    torch_seed = int(make_generator(seed, "dropout", step, rank).integers(2**32))
    if device.type == "cpu":
        torch.default_generator.manual_seed(torch_seed)
    else:
        torch.manual_seed(torch_seed)  # This seeds every device, which takes a millisecond.
