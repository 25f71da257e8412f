"""A user's dataset class, in the form that the loader knows.

Its items are {"video", "text"} and perhaps "fps". A video is (3, T, H, W): uint8, or floats in [-1, 1].
"""

import itertools
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from data.buckets import Shape, one_size
from data.probe import DEFAULT_FPS
from models.messages import InputError
from models.stdit import STILL_FPS

STREAM_EPOCH = 100_000  # a stream has no length, and its epochs only set the random draws


class UserDataset:
    """By index, in our sampler's order, or as a stream that starts again when it ends."""

    def __init__(self, items: Any, name: str, batch_size: int) -> None:
        self.items, self.name, self.fps = items, name, DEFAULT_FPS
        self.streamed = isinstance(items, IterableDataset) or not hasattr(items, "__getitem__")
        self.streams: dict[int, Iterator[Any]] = {}  # by process: a forked worker must not go on with its parent's
        self.collate_fn = getattr(items, "collate_fn", None)
        if not (count := STREAM_EPOCH if self.streamed else len(items)):
            raise InputError(f"{name} has no items for this rank")
        first = self.checked(next(iter(items), None) if self.streamed else items[0])
        frames, height, width = first["video"].shape[1:]
        self.buckets = one_size((height, width), frames, batch_size)
        self.sizes = np.tile((frames, height, width), (count, 1))
        self.fingerprint, self.first_caption = f"{name} {count}", first["text"]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"streams": {}}

    def checked(self, item: Any) -> dict[str, Any]:
        video = torch.as_tensor(item["video"]) if isinstance(item, dict) and {"video", "text"} <= item.keys() else None
        if video is None or video.dim() != 4 or len(video) != 3:
            raise InputError(f'{self.name} must give items {{"video": (3, T, H, W), "text": str}}, and at least one')
        return {"fps": STILL_FPS if video.shape[1] == 1 else DEFAULT_FPS} | item | {"video": video}

    def caption(self, row: int) -> str:
        return self.first_caption if self.streamed else self.items[row]["text"]

    def sample(self, row: int, shape: Shape, rng: np.random.Generator) -> dict[str, Any]:
        # The class may draw from any global generator, and a resume is still exact.
        seed = int(rng.integers(2**32))
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(seed)
        if not self.streamed:
            return self.checked(self.items[row])
        if (item := next(self.streams.get(os.getpid(), iter(())), None)) is None:
            self.streams[os.getpid()] = iter(self.items)
            item = next(self.streams[os.getpid()], None)
        return self.checked(item)

    def for_validation(self) -> "UserDataset":
        """Items that stay the same: a stream's first few."""
        if not self.streamed:
            return self
        first = UserDataset(list(itertools.islice(self.items, 64)), self.name, self.buckets[0].batch_size)
        first.collate_fn = self.collate_fn
        return first
