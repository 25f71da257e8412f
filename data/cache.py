"""--cache: VAE latents and text features, computed once before training.

Each entry is a file named by a hash of all that it depends on. Latents are stored as the VAE's moments, so
training still samples the posterior at every step. The pixel recipe's would be the pixels as floats, so it
stores them as bytes.
"""

import contextlib
import copy
import hashlib
import io
import itertools
import json
import math
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from data.buckets import reachable_shapes
from data.dataset import Dataset, Sample, spread
from data.formats.probe import UnreadableError
from data.loader import DataShard
from data.scan import MEMORY_BYTES
from models.runtime.config import Shape, plain
from models.runtime.console import InputError, print0, progress_bar
from models.runtime.distributed import moved_to
from models.runtime.files import is_intact, replacing
from models.runtime.rng import BatchRNG, make_generator
from models.runtime.weights import compact_cpu_copy
from models.text_encoder import TextEncoder
from models.vae.base import Autoencoder, check_finite, to_video
from models.vae.pixel import Pixels
from models.wan_image import first_frame_clip

ENTRY_FORMAT = 1
MAX_BATCH_NUMEL = 1 << 24  # a larger clip keeps a GPU busy on its own
Window = tuple[int, Shape, float]  # a row, a shape, and a start in [0, 1)
Job = tuple[int, Shape, list[float]]  # the windows of a row that are one batch of the VAE


@dataclass(frozen=True)
class Cache:
    folder: Path
    windows: int | None  # the most windows to cache for each clip and bucket; None covers the clip
    vae: str  # the VAE's fingerprint
    text: str | None  # the text encoder's fingerprint, if there is one
    precision: str
    images: bool = False  # entries also have "image_moments", the first frame's input to I2V-A14B

    def path(self, kind: str, key: str) -> Path:
        name = hashlib.sha256(f"{key} {self.precision}".encode()).hexdigest()[:32]
        return self.folder / f"{kind}/{name[:2]}/{name}.pt"

    def text_path(self, text: str) -> Path:
        return self.path("text", f"{self.text} {text!a}")


class CachedDataset(Dataset):
    """A dataset whose samples have the VAE's "moments" and the text's "features" in place of pixels."""

    def __init__(self, dataset: Dataset, cache: Cache) -> None:
        super().__init__(dataset.sizes, dataset.buckets, dataset.fingerprint, dataset.fps)
        self.dataset = dataset
        self.cache = cache
        self.built_in = dataset.built_in
        # Samples are kept in memory too, because opening a file is much of a small model's step.
        self.kept: dict[Window, Sample] = {}
        self.memory = MEMORY_BYTES  # bytes left for `kept`
        # `fill` notes what reading the entries needs of the VAE.
        self.settings = ""
        self.moments_shapes: dict[Shape, tuple[int, ...]] = {}
        self.pixel_vae: Pixels | None = None

    @property
    def pixels(self) -> Dataset:
        return self.dataset

    def row(self, i: int) -> dict[str, Any]:
        return self.dataset.row(i)

    def starts(self, i: int, shape: Shape) -> list[float]:
        """Where a clip's cached windows start: evenly spread, so that they cover it or are as many as asked for."""
        if self.dataset.first_frames:
            return [0.0]
        frames, length = self.sizes[i, 0], shape[0]
        if self.cache.windows:
            return spread(min(self.cache.windows, max(1, frames - length + 1))).tolist()
        _, parts = self.dataset.part(i)
        count = math.ceil(frames / length) if length > 1 else parts  # stills need not cover the clip
        return np.linspace(0, 1 - 1e-9, count).tolist() if count > 1 else [0.5]

    def latent_path(self, i: int, shape: Shape, start: float) -> Path:
        """The VAE's settings join the key wherever the same weights have stored an entry under other ones."""
        key = f"{self.cache.vae} {self.dataset.key(i)} {shape} {start}"
        key += " with its image" if self.cache.images else ""
        path = self.cache.path("latents", key)
        try:
            entry = torch.load(path, map_location="meta", weights_only=True)
            if "settings" in entry:
                is_ours = entry["settings"] == self.settings
            else:
                is_ours = entry["moments"].shape == self.moments_shapes[shape]
        except Exception:  # a missing or damaged entry, which can raise anything, leaves its name free
            return path
        return path if is_ours else self.cache.path("latents", f"{key} {self.settings}")

    def sample(self, i: int, shape: Shape, rng: np.random.Generator) -> Sample:
        part, parts = self.dataset.part(i)
        starts = self.starts(i, shape)[part::parts]
        sample = dict(self.stored(i, shape, starts[rng.integers(len(starts))]))
        if self.pixel_vae and "video" in sample:
            video = to_video(sample.pop("video")[None], torch.device("cpu"))
            [sample["moments"]] = self.pixel_vae.encode(video, None)  # type: ignore[arg-type]
        return sample

    def stored(self, i: int, shape: Shape, start: float) -> Sample:
        if (i, shape, start) in self.kept:
            return self.kept[i, shape, start]
        latent_path = self.latent_path(i, shape, start)
        if not latent_path.exists():
            # A file that could not be cached raises UnreadableError again, so the loader replaces it.
            self.dataset.window(i, shape, start)
        text = self.dataset.text(i, shape[0], start)
        paths = [latent_path, self.cache.text_path(text)] if self.cache.text else [latent_path]
        sample = {"text": text, "columns": self.row(i)["columns"]}
        for path in paths:
            sample |= read_entry(path)
        # An entry need not hold its frame numbers.
        sample["frames"] = np.array(sample.get("frames") or self.dataset.listed_frames(i, shape[0], start))
        sample |= self.dataset.actions(i, sample["frames"])
        if self.memory > 0:
            self.memory -= sum(path.stat().st_size for path in paths)
            self.kept[i, shape, start] = sample
        return sample

    def decode(self, i: int, shape: Shape, starts: list[float]) -> list[tuple[Path, Sample]]:
        """The path and the pixels of each of these windows that is readable."""
        try:
            samples = dict(zip(starts, self.dataset.windows(i, shape, starts), strict=True))
        except UnreadableError:  # some of the windows may still be readable
            samples = {}
            for start in starts:
                with contextlib.suppress(UnreadableError):
                    samples[start] = self.dataset.window(i, shape, start)
        return [(self.latent_path(i, shape, start), sample) for start, sample in samples.items()]

    def decode_ahead(self, jobs: list[Job], threads: int) -> Iterator[list[tuple[Path, Sample]]]:
        """Threads need no shared memory, of which a container may have less than one job takes."""
        pending: deque[Future[list[tuple[Path, Sample]]]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for job in jobs:
                pending.append(pool.submit(self.decode, *job))
                if len(pending) > threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def jobs(self) -> Iterator[Job]:
        for _, shape, rows in reachable_shapes(self.sizes, self.buckets):
            batch_size = max(1, MAX_BATCH_NUMEL // (3 * math.prod(shape)))
            for row in rows.tolist():
                part, _ = self.dataset.part(row)
                starts = self.starts(row, shape) if part == 0 else []
                for first in range(0, len(starts), batch_size):
                    yield row, shape, starts[first : first + batch_size]

    @torch.no_grad()
    def fill(
        self, vae: Autoencoder, text_encoder: nn.Module | None, workers: int, rank: int, ranks: int
    ) -> int:
        """Compute this rank's shard, of `ranks`, of the missing or damaged entries. Return their number.

        A job is always encoded whole, and captions one at a time, so no entry depends on what else was missing.
        """
        device = next(vae.parameters()).device
        self.settings = json.dumps(plain(vae.config), sort_keys=True)
        for _, shape, _ in reachable_shapes(self.sizes, self.buckets):
            self.moments_shapes[shape] = vae.moments_shape(*shape)
        if isinstance(vae, Pixels):
            self.pixel_vae = copy.deepcopy(vae).requires_grad_(False).cpu()
        jobs = []
        texts = {}
        for row, shape, starts in itertools.islice(self.jobs(), rank, None, ranks):
            if not all(is_intact(self.latent_path(row, shape, start)) for start in starts):
                jobs.append((row, shape, starts))
            for start in starts if text_encoder else []:
                with contextlib.suppress(UnreadableError):
                    text = self.dataset.text(row, shape[0], start)
                    texts[self.cache.text_path(text)] = text
        texts = {path: text for path, text in texts.items() if not is_intact(path)}
        counts = [len(starts) for _, _, starts in jobs]
        written = 0
        with progress_bar("filling the cache", sum(counts) + len(texts), unit="entry", delay=1) as bar:
            for count, samples in zip(counts, self.decode_ahead(jobs, max(workers, 1)), strict=True):
                entries = latent_entries(vae, samples, device, self.cache.images)
                for (path, sample), entry in zip(samples, entries, strict=True):
                    if not is_intact(path):
                        facts = {"fps": sample["fps"], "frames": sample["frames"].tolist()}
                        write_entry(path, compact_cpu_copy(entry) | facts | {"settings": self.settings})
                        written += 1
                bar.update(count)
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
        self.entries: dict[str, dict[str, Tensor]] = {}  # by text; a full cache may well be read-only
        self.width = encoder.width
        self.max_length = encoder.max_length
        self.count_tokens = encoder.count_tokens  # type: ignore[method-assign]

    def forward(self, captions: list[str]) -> list[Tensor]:
        paths = {text: self.cache.text_path(text) for text in captions if text not in self.entries}
        entries = self.entries
        entries |= {text: read_entry(path) for text, path in paths.items() if is_intact(path)}
        if missing := [text for text in paths if text not in entries]:
            encoder = vars(self)["encoder"]
            with moved_to(encoder, self.device):
                for text in missing:
                    entries[text] = text_entry(encoder, text)
                    with contextlib.suppress(InputError):
                        write_entry(paths[text], entries[text])
        return [entries[text]["features"] for text in captions]


def latent_entries(
    vae: Autoencoder, samples: list[tuple[Path, Sample]], device: torch.device, images: bool
) -> list[dict[str, Tensor]]:
    """Encode the samples, which have one shape, as one batch."""
    if isinstance(vae, Pixels) or not samples:
        return [{"video": sample["video"].contiguous()} for _, sample in samples]
    video = to_video(torch.stack([sample["video"] for _, sample in samples]), device)
    rng = BatchRNG(seed=0, purpose="cache", step=0, positions=range(len(samples)), device=device)
    rng.generators = [make_generator(0, path.name) for path, _ in samples]  # an entry's draws are its own
    outputs = {"moments": vae.encode(video, rng)}
    if images:
        outputs["image_moments"] = vae.encode(first_frame_clip(video, video.shape[2]), rng)
    check_finite(torch.cat(list(outputs.values())), "--cache: the autoencoder's output")
    return [{key: x[row].contiguous() for key, x in outputs.items()} for row in range(len(samples))]


def text_entry(text_encoder: nn.Module, text: str) -> dict[str, Tensor]:
    [features] = text_encoder([text])
    check_finite(features, "--cache: the text encoder's output")
    return compact_cpu_copy({"features": features})


def write_entry(path: Path, entry: dict[str, Any]) -> None:
    content = io.BytesIO()  # torch would not say why a write failed
    torch.save({"format": ENTRY_FORMAT} | entry, content)
    try:
        with replacing(path) as partial:
            partial.write_bytes(content.getbuffer())
    except OSError as error:
        raise InputError(
            f"--cache: cannot write {path}: {error.strerror}. The entries so far are kept"
        ) from None


def read_entry(path: Path) -> dict[str, Any]:
    if is_intact(path):
        with contextlib.suppress(Exception):  # a pickle that is no entry can raise anything
            entry = torch.load(path, weights_only=True)
            return {key: value for key, value in entry.items() if key not in ("format", "settings")}
    path.unlink(missing_ok=True)
    raise InputError(f"--cache: {path} is missing or damaged. The same command again makes it anew")


def check_cache(data: DataShard, folder: Path) -> None:
    """Refuse, before any model is built, what `fill_cache` could not do."""
    if data.train.key(0) is None or data.val.key(0) is None:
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
    train = CachedDataset(data.train, cache)
    val = train if data.val is data.train else CachedDataset(data.val, cache)
    rank = data.rank * sp_size + dist.get_rank() % sp_size
    world_size = data.ranks * sp_size
    datasets = [train] if val is train else [train, val]
    local_written = sum(dataset.fill(vae, text_encoder, workers, rank, world_size) for dataset in datasets)
    written = torch.tensor(local_written)
    dist.all_reduce(written, group=group)  # also a barrier: no rank goes on until every entry is there
    print0(f"cache {cache.folder}: {written.item():,} entries added")
    return replace(data, train=train, val=val)
