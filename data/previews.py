"""Fixed picks from a dataset, the same in every run: for previews, and for fitting a small autoencoder."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data.buckets import reachable_shapes
from data.dataset import Batch, Dataset
from data.formats.parsers import MAX_CAPTION, MAX_PROMPTS_BYTES, read_text
from data.formats.probe import UnreadableError
from data.loader import load_batch
from data.sampler import BatchSpec, fixed_batch_specs
from models.prompts import prompt_for_loop
from models.runtime.config import Layer, Shape
from models.runtime.console import InputError
from models.runtime.rng import make_generator
from models.vae.base import to_frames, to_video

_MAX_PCA_NUMEL = 3e8


def single_specs(dataset: Dataset, count: int) -> list[BatchSpec]:
    """Batches of one sample, the same in every run and at any --batch-size."""
    buckets = [replace(bucket, batch_size=1) for bucket in dataset.buckets]
    return fixed_batch_specs(dataset.sizes, buckets, count)


def single_batches(dataset: Dataset, count: int) -> Iterator[Batch]:
    return (load_batch(dataset.pixels, spec) for spec in single_specs(dataset, count))


def clips_for_pca(*datasets: Dataset) -> Iterator[Tensor]:
    """Up to 128 clips (1, 3, T, H, W) of each dataset, in [-1, 1] on the CPU, and fewer if they are large."""
    for dataset in datasets:
        numel = 0
        for batch in single_batches(dataset, 128):
            yield to_video(batch["video"], torch.device("cpu"))
            numel += batch["video"].numel()
            if numel > _MAX_PCA_NUMEL:
                break


def preview_videos(dataset: Dataset, count: int, device: torch.device) -> list[Tensor]:
    """Up to `count` clips (3, T, H, W) in [-1, 1]."""
    batches = single_batches(dataset, min(count, len(dataset.sizes)))
    return [to_video(batch["video"], device)[0] for batch in batches]


def read_prompts(path: Path, encoding: str | None) -> list[str]:
    """Read one prompt from each line that is not blank."""
    lines = read_text(path, MAX_PROMPTS_BYTES, encoding).split("\n")
    prompts = [line.strip() for line in lines if line.strip()]
    if not prompts:
        raise InputError(f"--prompts {path} is empty: write one prompt a line")
    if max(map(len, prompts)) > MAX_CAPTION:
        raise InputError(f"--prompts {path} has a line longer than the limit of {MAX_CAPTION:,} characters")
    for prompt in prompts:
        prompt_for_loop(prompt, 0)  # report bad loop syntax now, not at the first preview
    return prompts


def preview_prompts(dataset: Dataset, file: Path | None, count: int, encoding: str | None) -> list[str]:
    """The lines of --prompts, else the first `count` distinct captions."""
    if file:
        return read_prompts(file, encoding)
    if dataset.built_in and count >= 8:  # a score needs more samples than a glance
        count = 32
    captions = [dataset.caption(row) for row in range(min(len(dataset.sizes), 256))]
    return list(dict.fromkeys(captions))[:count]


def true_clips(dataset: Dataset, captions: list[str], shape: Shape) -> list[np.ndarray | None]:
    """For each caption, a uint8 clip (T, H, W, 3) of the longest of the first rows that have it, if any."""
    dataset = dataset.pixels
    if dataset.streamed:  # a stream has no rows, and training would miss the item
        return [None] * len(captions)
    rows = sorted(range(min(len(dataset.sizes), 256)), key=lambda row: dataset.sizes[row, 0])
    row_of = {dataset.caption(row): row for row in rows}
    clips: list[np.ndarray | None] = [None] * len(captions)
    for index, caption in enumerate(captions):
        if (row := row_of.get(caption)) is not None:
            frames = min(shape[0], int(dataset.sizes[row, 0]))
            with contextlib.suppress(UnreadableError):
                sample = dataset.sample(row, (frames, *shape[1:]), make_generator(0, "true clip", row))
                [clips[index]] = to_frames(to_video(sample["video"][None], torch.device("cpu")))
    return clips


def preview_shape(dataset: Dataset) -> Shape:
    """The shape that most clips can have, or most stills if there are no clips."""
    options = [(shape, len(rows)) for _, shape, rows in reachable_shapes(dataset.sizes, dataset.buckets)]
    clip_options = [(shape, count) for shape, count in options if shape[0] > 1]
    shape, _ = max(clip_options or options, key=lambda option: option[1])
    return shape


def sampling_defaults(dataset: Dataset) -> Layer:
    """What a text-to-video model's config takes from its training data."""
    frames, height, width = preview_shape(dataset)
    sampling = {"size": (height, width), "frames": frames, "fps": dataset.fps}
    return {"sampling": sampling, "built_in": dataset.built_in}
