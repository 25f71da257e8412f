"""The lines that say what a run will train on, before any model is built."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from data.buckets import NEVER, Shape, chances, reachable
from data.loader import Dataset
from data.sampler import Epoch
from models.messages import InputError, counted
from models.text import TextEncoder

NAMED = 20  # files that the plan names; data.jsonl has all


class Tally:
    """Counts a source's lines of data.jsonl as they are written."""

    def __init__(self, path: Path | None, captioned: bool = True) -> None:
        self.path, self.captioned, self.used, self.skipped, self.uncaptioned = path, captioned, 0, 0, 0
        self.kinds = Counter[str]()
        self.named: list[str] = []
        self.example: dict[str, str] = {}

    def add(self, record: dict[str, Any]) -> None:
        used = record["status"] == "used"
        self.used, self.skipped = self.used + used, self.skipped + (not used)
        self.uncaptioned += used and self.captioned and not record["caption"]
        if record["reason"]:
            kind = f"{record['status']}, {re.split('[:;]', record['reason'])[0]}"
            self.kinds[kind] += 1
            self.example.setdefault(kind, record["reason"])
            if len(self.named) < NAMED * (2 if self.kinds[kind] == 1 else 1):  # a rare reason is named too
                self.named.append(f"  {record['status']} {record['path']}: {record['reason']}")

    def __str__(self) -> str:
        bare = f" ({self.uncaptioned:,} without a caption)" * bool(self.uncaptioned)
        lines = [f"{self.path}: {counted(self.used, 'file')} used{bare}, {self.skipped:,} skipped", *self.named]
        if self.kinds.total() > len(self.named):
            lines += [f"  {count:,} in all {kind}" for kind, count in self.kinds.most_common(NAMED)]
        return "\n".join(lines)

    def nothing_left(self, out: Path) -> str:
        if not self.skipped:
            return f"{self.path} is empty of clips and stills: it needs files such as .mp4, .gif, .png or .jpg"
        reason = self.example[self.kinds.most_common(1)[0][0]]
        hint = "; paths are relative to the manifest, or to --root" * (reason == "no such file")
        return f"nothing in {self.path} can be used. Mostly: {reason}{hint}. {out / 'data.jsonl'} has each file"


def describe_batch(dataset: Dataset, batches: int) -> str:
    """The samples in a step of that many batches: one number, or a range if buckets differ."""
    sizes = {b.batch_size * batches for b, chance in chances(dataset.sizes, dataset.buckets) if chance.max() > NEVER}
    return " to ".join(map(str, sorted({min(sizes), max(sizes)})))


def describe_plan(train: Dataset, val: Dataset, seed: int, ranks: int, accumulate: int) -> str:
    """Clips per bucket, the global batch, and the steps of the first epoch."""
    lines = []
    for bucket, chance in chances(train.sizes, train.buckets):
        if (clips := chance.sum()) > NEVER:
            kind = getattr(train, "noun", "stills") if bucket.frames == 1 else f"clips of {bucket.frames} frames"
            amount = f"{clips:,.0f}" if abs(clips - round(clips)) < 1e-6 else f"about {clips:,.1f}"
            kind = re.sub(r"s\b", "", kind, count=1) if amount == "1" else kind
            lines.append(f"  bucket {bucket.resolution}: {amount} {kind}, batch size {bucket.batch_size}")
    steps = max(1, len(Epoch(train.sizes, train.buckets, seed, 0)) // (ranks * accumulate))
    batch = describe_batch(train, ranks * accumulate)
    held = "on training files" if val.sizes is train.sizes else f"on {len(val.sizes):,} held-out samples"
    parts = counted(ranks, "rank") + f", {accumulate} batches each" * (accumulate > 1)
    lines.append(f"global batch {batch} ({parts}), {counted(steps, 'step')} per epoch")
    return "\n".join([*lines, f"validation {held}"])


def preview_captions(dataset: Dataset, count: int) -> list[str]:
    """The first few that differ."""
    return list(dict.fromkeys(dataset.caption(row) for row in range(min(len(dataset.sizes), 256))))[:count]


def preview_shape(dataset: Dataset) -> Shape:
    """The shape that most clips can have, or most stills if there are no clips."""
    options = reachable(dataset.sizes, dataset.buckets)
    return max(options, key=lambda option: (option[1][0] > 1, len(option[2])))[1]


def describe_captions(datasets: list[Dataset], encoder: TextEncoder) -> str:
    """How many captions the text encoder will cut. Of many rows, an even sample of 20,000 is counted."""
    step, limit = -(-sum(len(dataset.sizes) for dataset in datasets) // 20_000), encoder.max_length
    captions = Counter(dataset.caption(row) for dataset in datasets for row in range(0, len(dataset.sizes), step))
    try:
        long = step * sum(count for caption, count in captions.items() if encoder.count_tokens(caption) > limit)
    except InputError as error:  # a dry run can do without the tokenizer; a real one stops when it loads the weights
        return f"captions were not counted: {error}"
    if not long:
        return f"captions fit in {limit} tokens"
    return f"{'about ' * (step > 1)}{long:,} captions are longer than {limit} tokens, and will be cut"
