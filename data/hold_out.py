"""Which files are held out for validation, and keeping their frames out of training."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from data.clips import ClipDataset, Source
from data.dataset import Record
from data.remembered import Table
from models.runtime.console import InputError

HOLD_OUT_FROM = 50  # files, below which takes are held out
MIN_TAKES = 10  # a dataset with fewer validates on its training files


class FrameRanges:
    """The frames of files that some records cover, by whichever path or link they are named."""

    def __init__(self) -> None:
        self.cuts: dict[str, list[Sequence[float]]] = {}  # [first frame, end frame), by real path
        self.names: set[str] = set()

    def add(self, record: Record) -> None:
        path = os.path.realpath(record["path"])
        self.cuts.setdefault(path, []).append(record.get("cut", (0, math.inf)))
        self.names |= {os.path.basename(path), os.path.basename(record["path"])}

    def overlaps(self, record: Record) -> bool:
        # Resolving every path of a long manifest would take minutes, so those need a matching name.
        if not self.cuts or not ("probe" in record or os.path.basename(record["path"]) in self.names):
            return False
        first, end = record.get("cut", (0, math.inf))
        return any(a < end and first < b for a, b in self.cuts.get(os.path.realpath(record["path"]), []))


def take_hashes(table: Table) -> np.ndarray:
    """A hash of each row's take, which is a file or segment together with all that share frames with it."""
    hashes = np.empty(len(table.rows), np.int64)
    file = take = take_end = 0
    for row in np.lexsort((table.rows[:, 1], table.rows[:, 6])):
        _, first, end, _, _, _, name = table.rows[row].tolist()
        if name != file or first >= take_end:
            file, take_end = name, end
            take = name ^ (first * 0x9E3779B97F4A7C15 % 2**63)  # the golden ratio scatters the first frames
        take_end = max(take_end, end)
        hashes[row] = take
    return hashes


def held_out_rows(table: Table, source: Source) -> np.ndarray:
    """True on the rows of the files with the lowest hashes: one in 25, and at most 64.

    A small dataset gives up takes in the same way, but none that is over a fifth of its frames.
    """
    hashes = table.rows[:, 6]
    candidates = np.unique(hashes)
    if len(candidates) < HOLD_OUT_FROM:
        hashes = take_hashes(table)
        candidates, takes = np.unique(hashes, return_inverse=True)
        if not source.hold_out_small or len(candidates) < MIN_TAKES:
            return np.zeros(len(hashes), bool)
        frames = np.bincount(takes, table.rows[:, 3])
        candidates = candidates[frames <= frames.sum() / 5]
    return np.isin(hashes, candidates[: np.clip(len(candidates) // 25, 1, 64)])


def without_footage(clips: ClipDataset, footage: FrameRanges) -> ClipDataset:
    kept = np.array([not footage.overlaps(clips.record(row)) for row in range(len(clips.sizes))])
    if not kept.any():
        raise InputError(
            f"{clips.source.path} has only files that another dataset holds out: give --val-data"
        )
    fingerprint = clips.fingerprint if kept.all() else f"{clips.fingerprint} less {np.sum(~kept)}"
    return replace(clips, offsets=clips.offsets[kept], sizes=clips.sizes[kept], fingerprint=fingerprint)
