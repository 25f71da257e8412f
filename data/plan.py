"""Opening the data on every rank, and the plan: what a run will train on, printed before any model is built."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np
import torch.distributed as dist

from data.buckets import MIN_PROBABILITY, bucket_probabilities, reachable_shapes
from data.clips import ClipDataset
from data.dataset import Dataset
from data.loader import DataShard, describe_batch
from data.pool import Pool
from data.sampler import Epoch
from models.runtime.console import InputError, pluralize, print0
from models.text_encoder import TextEncoder


def shard_data(
    open_splits: Callable[[Pool], tuple[Dataset, Dataset]],
    rank: int,
    ranks: int,
    accumulate: int,
    seed: int,
    group: dist.ProcessGroup,
) -> DataShard:
    """The shard of data-parallel `rank`. Every rank calls this. Global rank 0 opens the data, with their help."""
    pool = Pool(group)
    train, val = pool.lead(lambda: open_splits(pool))
    print0(describe_plan(train, val, seed, ranks, accumulate))
    return DataShard(train, val, rank, ranks, accumulate)


def describe_plan(train: Dataset, val: Dataset, seed: int, ranks: int, accumulate: int) -> str:
    """The expected clips in each bucket, the global batch size, and the steps of the first epoch."""
    lines = []
    for bucket, probability in bucket_probabilities(train.sizes, train.buckets):
        clips = probability.sum()
        if clips <= MIN_PROBABILITY:
            continue
        amount = f"{clips:,.0f}" if abs(clips - round(clips)) < 1e-6 else f"about {clips:,.1f}"
        noun = f"clips of {bucket.frames} frames" if bucket.frames > 1 else train.noun
        if amount == "1":
            noun = re.sub(r"s\b", "", noun, count=1)
        lines.append(f"  bucket {bucket.resolution}: {amount} {noun}, batch size {bucket.batch_size}")
    if isinstance(train, ClipDataset):
        lines += describe_resizing(train)
    steps = max(1, len(Epoch(train.sizes, train.buckets, seed, epoch=0)) // (ranks * accumulate))
    global_batch = describe_batch(train, ranks * accumulate)
    sharding = pluralize(ranks, "rank")
    if accumulate > 1:
        sharding += f", {accumulate} batches each"
    lines.append(f"global batch {global_batch} ({sharding}), {pluralize(steps, 'step')} per epoch")
    val_set = "training files" if val.sizes is train.sizes else f"{len(val.sizes):,} held-out samples"
    return "\n".join([*lines, f"validation on {val_set}"])


def describe_resizing(clips: ClipDataset) -> list[str]:
    """How many files or segments are turned, and how many lose much to the size of any bucket that they reach."""
    found: dict[str, list[np.ndarray]] = defaultdict(list)
    for bucket, (_, height, width), rows in reachable_shapes(clips.sizes, clips.buckets):
        scales = (height, width) / clips.sizes[rows, 1:]  # the larger one makes the clip cover the size
        is_turned = not bucket.from_file and (height, width) != bucket.sizes[0][1]
        found[f"in their own orientation, at {height}x{width}"].append(rows if is_turned else rows[:0])
        found["enlarged more than twice"].append(rows[scales.max(1) > 2])
        if not clips.source.resize.stretch:
            found["cropped by more than a third"].append(rows[3 * scales.min(1) < 2 * scales.max(1) - 1e-9])
    counts = {what: len(np.unique(clips.offsets[np.concatenate(rows)])) for what, rows in found.items()}
    return [f"  {what}: {pluralize(count, 'file')}" for what, count in counts.items() if count]


def describe_captions(datasets: list[Dataset], encoder: TextEncoder) -> str:
    """How many captions the text encoder will truncate, counted on up to 20,000 evenly spaced rows."""
    if not all(dataset.listed for dataset in datasets):
        return ""
    stride = math.ceil(sum(len(dataset.sizes) for dataset in datasets) / 20_000)
    limit = encoder.max_length
    captions = Counter[str]()
    for dataset in datasets:
        captions.update(dataset.caption(row) for row in range(0, len(dataset.sizes), stride))
    if not any(captions):
        return "no file has a caption, so prompts will do nothing: put each in a .txt file of the same name"
    try:
        too_long = sum(count for text, count in captions.items() if encoder.count_tokens(text) > limit)
    except InputError as error:
        # A dry run can do without the tokenizer. A real run stops later, when it loads the weights.
        return f"captions were not counted: {error}"
    if not too_long:
        return f"captions fit in {limit} tokens"
    about = "about " if stride > 1 else ""
    return f"{about}{stride * too_long:,} captions are longer than {limit} tokens, and will be cut"
