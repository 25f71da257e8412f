"""--cache: latents and text features computed once, a file each, named by a hash of all that they depend on."""

import contextlib
import hashlib
import itertools
import os
import uuid
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from data.buckets import Shape, reachable_shapes
from data.clips import ClipDataset
from data.formats.probe import UnreadableError
from data.loader import DataShard, to_video
from data.scan import MEMORY_BYTES
from data.shapes import ShapesDataset
from models.compat import keep_old_names
from models.runtime.checkpoint import FORMAT
from models.runtime.console import InputError, print0, progress_bar
from models.runtime.rng import BatchRNG
from models.runtime.weights import compact_cpu_copy
from models.vae.base import Autoencoder

Window = tuple[int, Shape, float]  # a row, a shape, and a start in [0, 1)


@dataclass(frozen=True)
class Cache:
    folder: Path
    windows: int  # for each clip and bucket
    vae: str  # the encoders' fingerprints
    text: str | None
    precision: str

    def path(self, kind: str, key: str) -> Path:
        name = hashlib.sha256(f"{key} {self.precision}".encode()).hexdigest()[:32]
        return self.folder / f"{kind}/{name[:2]}/{name}.pt"


class CachedDataset:
    """A dataset whose samples have the autoencoder's "moments" and the text's "features" in place of pixels."""

    def __init__(self, dataset: ClipDataset | ShapesDataset, cache: Cache) -> None:
        self.dataset, self.cache = dataset, cache
        self.sizes, self.buckets, self.fingerprint = dataset.sizes, dataset.buckets, dataset.fingerprint
        self.fps, self.caption = dataset.fps, dataset.caption
        self.kept: dict[Window, dict[str, Any]] = {}
        self.memory = (
            MEMORY_BYTES  # left for kept samples: for a small model, opening a file is much of a step
        )

    def starts(self, row: int, shape: Shape) -> list[float]:
        """Evenly spread, and no more than the clip has room for."""
        if isinstance(self.dataset, ClipDataset) and self.dataset.source.first_frames:
            return [0.0]
        count = min(self.cache.windows, max(1, self.sizes[row, 0] - shape[0] + 1))
        return [float((index + 0.5) / count) for index in range(count)]

    def latent_path(self, row: int, shape: Shape, start: float) -> Path:
        return self.cache.path("latents", f"{self.cache.vae} {self.dataset.identity(row)} {shape} {start}")

    def text_path(self, text: str) -> Path:
        return self.cache.path("text", f"{self.cache.text} {text!a}")

    def sample(self, row: int, shape: Shape, rng: np.random.Generator) -> dict[str, Any]:
        starts = self.starts(row, shape)
        window = row, shape, starts[rng.integers(len(starts))]
        if window in self.kept:
            return self.kept[window]
        if not (path := self.latent_path(*window)).exists():
            self.dataset.window(*window)  # a file that could not be cached fails again, and is replaced
        text = self.dataset.text(*window)
        paths = [path, self.text_path(text)] if self.cache.text else [path]
        sample = {"text": text} | {key: value for each in paths for key, value in read_entry(each).items()}
        if self.memory > 0:
            self.kept[window], self.memory = (
                sample,
                self.memory - sum(each.stat().st_size for each in paths),
            )
        return sample

    def __getitem__(self, window: Window) -> tuple[Path, dict[str, Any] | None]:
        """For the loader that fills the cache."""
        with contextlib.suppress(UnreadableError):
            return self.latent_path(*window), self.dataset.window(*window)
        return self.latent_path(*window), None

    def all_windows(self) -> Iterator[Window]:
        for _, shape, rows in reachable_shapes(self.sizes, self.buckets):
            yield from ((row, shape, start) for row in rows.tolist() for start in self.starts(row, shape))

    @torch.no_grad()
    def fill(
        self, vae: Autoencoder, text_encoder: nn.Module | None, workers: int, rank: int, ranks: int
    ) -> int:
        """Compute this rank's share of the missing entries, and return their number.

        One at a time, so that an entry does not depend on what else was missing.
        """
        device = next(vae.parameters()).device
        missing, texts = [], {}
        for index, window in enumerate(self.all_windows()):
            if index % ranks == rank and not zipfile.is_zipfile(self.latent_path(*window)):
                missing.append(window)
            if index % ranks == rank and text_encoder:
                with contextlib.suppress(UnreadableError):
                    text = self.dataset.text(*window)
                    if not zipfile.is_zipfile(path := self.text_path(text)):
                        texts[path] = text
        loader = DataLoader(self, sampler=missing, batch_size=None, num_workers=workers * bool(missing))  # type: ignore
        written = 0
        with progress_bar("filling the cache", len(missing) + len(texts), unit="entry", delay=1) as bar:
            for path, sample in itertools.chain(loader, texts.items()):
                if isinstance(sample, str):
                    assert text_encoder
                    write_entry(path, compact_cpu_copy({"features": text_encoder([sample])[0]}))
                elif sample:
                    moments = vae.encode(
                        to_video(sample["video"][None], device), BatchRNG(0, path.name, 0, [0], device)
                    )
                    write_entry(
                        path,
                        compact_cpu_copy({"moments": moments[0].contiguous()}) | {"fps": sample["fps"]},
                    )
                written += sample is not None
                bar.update()
        return written


def write_entry(path: Path, entry: dict[str, Any]) -> None:
    partial = path.with_name(
        f"{uuid.uuid4().hex}.partial"
    )  # other ranks and runs may be writing the same entry
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"format": FORMAT} | entry, partial)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"--cache: cannot write {path}. Is the disk full or read-only? ({error})"
        ) from None
    os.replace(partial, path)


def read_entry(path: Path) -> dict[str, Any]:
    try:
        entry = torch.load(path, weights_only=True)
        return {key: value for key, value in entry.items() if key != "format"}
    except Exception:  # a damaged pickle can raise anything
        path.unlink(missing_ok=True)
        raise InputError(
            f"--cache: {path} is missing or damaged. The same command again makes it anew"
        ) from None


def fill_cache(
    data: DataShard,
    cache: Cache,
    vae: Autoencoder,
    text_encoder: nn.Module | None,
    workers: int,
    sp_size: int,
    group: dist.ProcessGroup,
) -> DataShard:
    """Every rank calls this. Those of one dataset share out its missing entries, and all wait until they are there."""
    if not isinstance(data.train, (ClipDataset, ShapesDataset)) or not isinstance(
        data.val, (ClipDataset, ShapesDataset)
    ):
        raise InputError("--cache cannot tell when the items of a dataset class change: leave it out")
    train, val = CachedDataset(data.train, cache), CachedDataset(data.val, cache)
    share = (data.rank * sp_size + dist.get_rank() % sp_size, data.ranks * sp_size)
    datasets = [train] if data.val is data.train else [train, val]
    written = torch.tensor(sum(dataset.fill(vae, text_encoder, workers, *share) for dataset in datasets))
    dist.all_reduce(written, group=group)
    print0(
        f"cache {cache.folder}: {written.item():,} entries added. Training sees up to {cache.windows} windows a clip"
    )
    return replace(data, train=train, val=val)


keep_old_names(__name__)  # release 0.1's names still import from here
