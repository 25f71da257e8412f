"""One fixed window of every clip, each exactly once, for evaluation."""

import contextlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from data.buckets import Shape, reachable
from data.clips import Clips
from data.probe import UnreadableError
from data.shapes import Shapes


class FirstWindows(torch.utils.data.Dataset[dict[str, Any] | None]):
    """Batches of the clips' first frames. A file that fails is named and left out, never replaced."""

    def __init__(self, dataset: Clips | Shapes) -> None:
        self.dataset = dataset

    def __getitem__(self, batch: tuple[Shape, list[int]]) -> dict[str, Any] | None:
        (shape, rows), samples = batch, []
        for row in rows:
            path = self.dataset.record(row)["path"] if isinstance(self.dataset, Clips) else self.dataset.identity(row)
            # The key of its noise is the file's own name, so it holds when the set moves or grows.
            key = zlib.crc32(Path(path).name.encode(errors="replace"))
            with contextlib.suppress(UnreadableError):
                video = self.dataset.window(row, shape, 0)["video"]
                samples.append({"video": video, "row": row, "path": path, "key": key})
        return default_collate(samples) if samples else None

    def batches(self, batch_size: int, workers: int, rank: int, ranks: int) -> Iterator[dict[str, Any]]:
        """This rank's share. The last batch of a shape is short, not padded or dropped."""
        shares = [
            (shape, rows[rank::ranks].tolist())
            for _, shape, rows in reachable(self.dataset.sizes, self.dataset.buckets)
        ]
        plan = [(shape, rows[i : i + batch_size]) for shape, rows in shares for i in range(0, len(rows), batch_size)]
        return filter(None, DataLoader(self, sampler=plan, batch_size=None, num_workers=workers))
