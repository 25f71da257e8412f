"""--cache: VAE latents and text features, computed once before training.

Each entry is a file named by a hash of all that it depends on. Latents are stored as the VAE's moments, so
training still samples the posterior at every step.
"""

import contextlib
import hashlib
import itertools
import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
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
from models.runtime.distributed import moved_to
from models.runtime.rng import BatchRNG, make_generator
from models.runtime.weights import compact_cpu_copy, is_intact
from models.text_encoder import TextEncoder
from models.vae.base import Autoencoder, check_finite

MAX_BATCH_NUMEL = 1 << 24  # a larger clip keeps a GPU busy on its own
Window = tuple[int, Shape, float]  # a row, a shape, and a start in [0, 1)


@dataclass(frozen=True)
class Cache:
    folder: Path
    windows: int  # the most windows to cache for each clip and bucket
    vae: str  # the VAE's fingerprint
    text: str | None  # the text encoder's fingerprint, if there is one
    precision: str

    def path(self, kind: str, key: str) -> Path:
        name = hashlib.sha256(f"{key} {self.precision}".encode()).hexdigest()[:32]
        return self.folder / f"{kind}/{name[:2]}/{name}.pt"

    def text_path(self, text: str) -> Path:
        return self.path("text", f"{self.text} {text!a}")


class CachedDataset:
    """A dataset whose samples have the VAE's "moments" and the text's "features" in place of pixels."""

    def __init__(self, dataset: ClipDataset | ShapesDataset, cache: Cache) -> None:
        self.dataset = dataset
        self.cache = cache
        self.sizes = dataset.sizes
        self.buckets = dataset.buckets
        self.fingerprint = dataset.fingerprint
        self.fps = dataset.fps
        self.caption = dataset.caption
        # Samples are kept in memory too, because opening a file is much of a small model's step.
        self.kept: dict[Window, dict[str, Any]] = {}
        self.memory = MEMORY_BYTES  # bytes left for `kept`

    def columns(self, row: int) -> dict[str, Any]:
        return self.dataset.columns(row) if hasattr(self.dataset, "columns") else {}

    def starts(self, row: int, shape: Shape) -> list[float]:
        """Where a clip's cached windows start: evenly spread, and no more than the clip has room for."""
        if isinstance(self.dataset, ClipDataset) and self.dataset.source.first_frames:
            return [0.0]
        count = min(self.cache.windows, max(1, self.sizes[row, 0] - shape[0] + 1))
        return [float((index + 0.5) / count) for index in range(count)]

    def latent_path(self, row: int, shape: Shape, start: float) -> Path:
        return self.cache.path("latents", f"{self.cache.vae} {self.dataset.identity(row)} {shape} {start}")

    def text_path(self, text: str) -> Path:
        return self.cache.text_path(text)

    def sample(self, row: int, shape: Shape, rng: np.random.Generator) -> dict[str, Any]:
        starts = self.starts(row, shape)
        window = (row, shape, starts[rng.integers(len(starts))])
        if window in self.kept:
            return self.kept[window]
        latent_path = self.latent_path(*window)
        if not latent_path.exists():
            # A file that could not be cached raises UnreadableError again, so the loader replaces it.
            self.dataset.window(*window)
        text = self.dataset.text(*window)
        paths = [latent_path, self.text_path(text)] if self.cache.text else [latent_path]
        sample: dict[str, Any] = {"text": text, "columns": self.columns(row)}
        for path in paths:
            sample |= read_entry(path)
        if self.memory > 0:
            self.memory -= sum(path.stat().st_size for path in paths)
            self.kept[window] = sample
        return sample

    def __getitem__(self, window: Window) -> tuple[Path, dict[str, Any] | None]:
        """A window's cache path, and its sample unless it is unreadable."""
        with contextlib.suppress(UnreadableError):
            return self.latent_path(*window), self.dataset.window(*window)
        return self.latent_path(*window), None

    def __getitems__(self, windows: list[Window]) -> list[tuple[Path, dict[str, Any] | None]]:
        """The same for windows of one row and shape, from one pass over the file. DataLoader calls this."""
        if isinstance(self.dataset, ClipDataset):
            row, shape, _ = windows[0]
            with contextlib.suppress(UnreadableError):  # then some of the windows may still be readable
                samples = self.dataset.windows(row, shape, [start for *_, start in windows])
                return [
                    (self.latent_path(*window), sample)
                    for window, sample in zip(windows, samples, strict=True)
                ]
        return [self[window] for window in windows]

    def all_windows(self) -> Iterator[Window]:
        for _, shape, rows in reachable_shapes(self.sizes, self.buckets):
            for row in rows.tolist():
                for start in self.starts(row, shape):
                    yield row, shape, start

    @torch.no_grad()
    def fill(
        self, vae: Autoencoder, text_encoder: nn.Module | None, workers: int, rank: int, ranks: int
    ) -> int:
        """Compute this rank's shard, of `ranks`, of the missing or damaged entries. Return their number.

        A job is all the windows of a file at one shape. It is always encoded whole, and captions one at a
        time, so that no entry depends on what else was missing.
        """
        device = next(vae.parameters()).device
        all_jobs = (
            (row, shape)
            for _, shape, rows in reachable_shapes(self.sizes, self.buckets)
            for row in rows.tolist()
        )
        jobs = []
        texts = {}
        for row, shape in itertools.islice(all_jobs, rank, None, ranks):
            windows = [(row, shape, start) for start in self.starts(row, shape)]
            if not all(is_intact(self.latent_path(*window)) for window in windows):
                jobs.append(windows)
            for window in windows if text_encoder else []:
                with contextlib.suppress(UnreadableError):
                    text = self.dataset.text(*window)
                    texts[self.text_path(text)] = text
        texts = {path: text for path, text in texts.items() if not is_intact(path)}
        options: dict[str, Any] = {"num_workers": workers, "prefetch_factor": 1} if workers and jobs else {}
        loader = DataLoader(self, batch_sampler=jobs, collate_fn=list, **options)  # type: ignore
        written = 0
        with progress_bar(
            "filling the cache", sum(map(len, jobs)) + len(texts), unit="entry", delay=1
        ) as bar:
            for job, samples in zip(jobs, loader, strict=True):
                for path, entry in latent_entries(vae, samples, device):
                    if not is_intact(path):
                        write_entry(path, entry)
                        written += 1
                bar.update(len(job))
            if text_encoder and texts:
                with moved_to(text_encoder, device):  # so that it is never there while the VAE works
                    for path, text in texts.items():
                        write_entry(path, text_entry(text_encoder, text))
                        bar.update()
        return written + len(texts)


class CachedTextEncoder(TextEncoder):
    """Gives prompts their features from the cache. Only for a new one does the real encoder visit the device."""

    def __init__(self, encoder: TextEncoder, cache: Cache, device: torch.device) -> None:
        super().__init__()
        vars(self)["encoder"] = encoder  # not a submodule, or it would move to the device with this one
        self.cache = cache
        self.device = device
        self.max_length = encoder.max_length
        self.count_tokens = encoder.count_tokens  # type: ignore[method-assign]

    def forward(self, captions: list[str]) -> list[Tensor]:
        paths = {text: self.cache.text_path(text) for text in captions}
        entries = {text: read_entry(path) for text, path in paths.items() if is_intact(path)}
        if missing := [text for text in paths if text not in entries]:
            encoder = vars(self)["encoder"]
            with moved_to(encoder, self.device):
                for text in missing:
                    entries[text] = text_entry(encoder, text)
                    with contextlib.suppress(InputError):  # a full cache may well be read-only
                        write_entry(paths[text], entries[text])
        return [entries[text]["features"] for text in captions]


def latent_entries(
    vae: Autoencoder, samples: list[tuple[Path, dict[str, Any] | None]], device: torch.device
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Encode the readable samples, which have one shape, in batches."""
    readable = [(path, sample) for path, sample in samples if sample]
    batch_size = max(1, MAX_BATCH_NUMEL // readable[0][1]["video"].numel()) if readable else 1
    for start in range(0, len(readable), batch_size):
        batch = readable[start : start + batch_size]
        video = to_video(torch.stack([sample["video"] for _, sample in batch]), device)
        rng = BatchRNG(seed=0, purpose="cache", step=0, positions=range(len(batch)), device=device)
        rng.generators = [make_generator(0, path.name) for path, _ in batch]  # an entry's draws are its own
        all_moments = vae.encode(video, rng)
        check_finite(all_moments, "--cache: the autoencoder's output")
        for (path, sample), moments in zip(batch, all_moments, strict=True):
            yield path, compact_cpu_copy({"moments": moments.contiguous()}) | {"fps": sample["fps"]}


def text_entry(text_encoder: nn.Module, text: str) -> dict[str, Tensor]:
    [features] = text_encoder([text])
    check_finite(features, "--cache: the text encoder's output")
    return compact_cpu_copy({"features": features})


def write_entry(path: Path, entry: dict[str, Any]) -> None:
    # The temporary name is unique, because other ranks and runs may be writing the same entry.
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"format": FORMAT} | entry, partial)
    except (OSError, RuntimeError) as error:
        message = f"--cache: cannot write {path}. Is the disk full or read-only? ({error})"
        raise InputError(message) from None
    os.replace(partial, path)


def read_entry(path: Path) -> dict[str, Any]:
    if is_intact(path):
        with contextlib.suppress(Exception):  # a pickle that is no entry can raise anything
            entry = torch.load(path, weights_only=True)
            return {key: value for key, value in entry.items() if key != "format"}
    path.unlink(missing_ok=True)
    raise InputError(f"--cache: {path} is missing or damaged. The same command again makes it anew")


def check_cache(data: DataShard, folder: Path) -> None:
    """Refuse, before any model is built, what `fill_cache` could not do."""
    if not all(isinstance(dataset, (ClipDataset, ShapesDataset)) for dataset in (data.train, data.val)):
        raise InputError("--cache cannot tell when the items of a dataset class change: leave it out")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"--cache {folder} must be a folder, but {nearest} is a file")
    if nearest != folder and not os.access(nearest, os.W_OK):  # a full cache may well be read-only
        raise InputError(f"--cache {folder} cannot be made, because {nearest} is read-only")


def fill_cache(
    data: DataShard,
    cache: Cache,
    vae: Autoencoder,
    text_encoder: nn.Module | None,
    workers: int,
    sp_size: int,
    group: dist.ProcessGroup,
) -> DataShard:
    """Compute the missing entries, and return a shard that reads from the cache. Every rank calls this.

    The ranks that read a dataset, sequence-parallel ones included, divide its entries among them.
    """
    check_cache(data, cache.folder)
    train, val = (CachedDataset(cast(ClipDataset, dataset), cache) for dataset in (data.train, data.val))
    rank = data.rank * sp_size + dist.get_rank() % sp_size
    world_size = data.ranks * sp_size
    datasets = [train] if data.val is data.train else [train, val]
    local_written = sum(dataset.fill(vae, text_encoder, workers, rank, world_size) for dataset in datasets)
    written = torch.tensor(local_written)
    dist.all_reduce(written, group=group)  # also a barrier: no rank goes on until every entry is there
    print0(
        f"cache {cache.folder}: {written.item():,} entries added. "
        f"Training sees up to {cache.windows} windows a clip"
    )
    return replace(data, train=train, val=val)


keep_old_names(__name__)  # release 0.1's names still import from here
