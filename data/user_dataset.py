"""A user's own dataset class, from a mix file or a fork, as a dataset that the loader takes."""

import itertools
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from data.buckets import single_size_buckets
from data.dataset import Batch, Dataset, Sample
from data.formats.probe import DEFAULT_FPS
from data.hold_out import HOLD_OUT_FROM
from data.loader import VAL_SAMPLES
from models.runtime.config import Shape
from models.runtime.console import InputError
from models.runtime.rng import make_generator
from models.runtime.weights import fingerprint
from models.stdit import STILL_FPS

STREAM_EPOCH = 100_000  # the nominal length of an iterable dataset, whose epochs only key the random draws
MAX_FLOAT_PIXEL = 2  # resizing can overshoot [-1, 1], but not this far
STREAM_HEAD = 4 * VAL_SAMPLES  # a quarter of a stream's first items are for validation


def item_fingerprint(item: Sample) -> str:
    return fingerprint({ascii(item["text"]): item["video"]})


class UserDataset(Dataset):
    """Adapts a user's dataset, whose items are {"video", "text"} and perhaps "fps", to the loader.

    A video is (3, T, H, W), as uint8 or as floats in [-1, 1]. A map-style dataset is read in our sampler's
    order. An iterable one is read as a stream, which starts again when it ends.
    """

    listed = False

    def __init__(self, items: Any, name: str, batch_size: int) -> None:
        self.items = items
        self.name = name
        self.streamed = isinstance(items, IterableDataset) or not hasattr(items, "__getitem__")
        # One iterator for each process id, because a forked worker must not go on with its parent's.
        self.streams: dict[int, Iterator[Any]] = {}
        self.held_out: dict[int, str] = {}  # the fingerprints of a stream's validation items, by position
        self.collate_fn = getattr(items, "collate_fn", None)
        count = STREAM_EPOCH if self.streamed else len(items)
        if not count:
            raise InputError(f"{name} has no items for this rank")
        first = self.checked(next(iter(items), None) if self.streamed else items[0])
        frames, height, width = first["video"].shape[1:]
        sizes = np.tile((frames, height, width), (count, 1))
        buckets = single_size_buckets((height, width), frames, batch_size)
        super().__init__(sizes, buckets, f"{name} {count}", DEFAULT_FPS)
        self.first_caption = first["text"]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"streams": {}}

    def checked(self, item: Any) -> Sample:
        """Check an item, make its video a tensor, and give it a default "fps"."""
        has_keys = isinstance(item, dict) and {"video", "text"} <= item.keys()
        video = torch.as_tensor(item["video"]) if has_keys else None
        if video is None or video.dim() != 4 or len(video) != 3:
            raise InputError(
                f'{self.name} must give items {{"video": (3, T, H, W), "text": str}}, and at least one'
            )
        if video.is_floating_point() and (peak := max(video.amax(), -video.amin())) > MAX_FLOAT_PIXEL:
            raise InputError(
                f"{self.name} gave a video of floats as large as {peak:.4g}: "
                "it must be floats in [-1, 1], or uint8 from 0 to 255"
            )
        return {"fps": STILL_FPS if video.shape[1] == 1 else DEFAULT_FPS} | item | {"video": video}

    def row(self, i: int) -> dict[str, Any]:
        caption = self.first_caption if self.streamed else self.items[i]["text"]
        return {"path": f"{self.name} {i}", "caption": caption, "columns": {}}

    def sample(self, i: int, shape: Shape, rng: np.random.Generator) -> Sample:
        # Seed every global generator, so that a resume is exact whichever one the user's class draws from.
        seed = int(rng.integers(2**32))
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if not self.streamed:
            return self.checked(self.items[i])
        pid = os.getpid()
        item = next(self.streams[pid], None) if pid in self.streams else None
        if item is None:
            self.streams[pid] = self.training_items()
            item = next(self.streams[pid], None)
        return item or self.checked(None)  # which refuses an empty stream

    def training_items(self) -> Iterator[Sample]:
        """One pass. Content tells a shuffled stream's validation items, and position an augmented one's."""
        worker = get_worker_info()
        positions = itertools.count(worker.id, worker.num_workers) if worker else itertools.count()
        fingerprints = set(self.held_out.values())
        for position, item in zip(positions, map(self.checked, self.items), strict=False):
            if position not in self.held_out and item_fingerprint(item) not in fingerprints:
                yield item

    def collate(self, samples: list[Sample]) -> Batch:
        """The user's collate_fn may drop "fps". Unless items say otherwise, each is a whole file."""
        fps = torch.tensor([samples[0]["fps"]] * len(samples))
        batch = (self.collate_fn or super().collate)(samples)
        count, _, length, _, _ = batch["video"].shape
        return {"fps": fps, "frames": torch.arange(length).repeat(count, 1)} | batch

    def for_validation(self) -> "UserDataset":
        """A dataset whose items stay the same: this one, or items of a stream, which it then holds out."""
        if not self.streamed:
            return self
        # Scattered, so that every worker keeps some items, however the class divides them.
        chosen = make_generator(0, "hold out").permutation(STREAM_HEAD) < VAL_SAMPLES
        seen = set()
        items = {}  # by position
        for position, item in enumerate(map(self.checked, itertools.islice(self.items, STREAM_HEAD))):
            if chosen[position] and item_fingerprint(item) not in seen:
                items[position] = item
            seen.add(item_fingerprint(item))
        if len(seen) >= HOLD_OUT_FROM:
            self.held_out = {position: item_fingerprint(item) for position, item in items.items()}
        else:
            items = dict(enumerate(itertools.islice(self.items, VAL_SAMPLES)))
        val = UserDataset(list(items.values()), self.name, self.buckets[0].batch_size)
        val.is_trained_on = not self.held_out
        val.collate_fn = self.collate_fn
        return val
