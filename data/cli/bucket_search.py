"""The batch-size search of bench_buckets.py, and the bucket files and trial log that it reads and writes.

A trial runs one bucket at one batch size. It gives the step time and peak memory, or None if out of memory.
"""

import contextlib
import json
import math
import os
import resource
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from data.buckets import MAX_BATCH, parse_bucket, parse_bucket_table
from data.formats.parsers import read_jsonl, read_settings, read_settings_text
from models.runtime.config import Shape
from models.runtime.console import InputError, list_some
from models.runtime.files import replace_text

THROUGHPUT_TIE = 0.05  # throughputs this close count as equal, and the larger batch wins
_OPEN_SORA_BASE_BUCKET = ("240p", 128)


class Trial(NamedTuple):
    seconds: float
    peak_bytes: int


def search_batch_sizes(
    trial: Callable[[int], Trial | None], low: int, high: int, target: float
) -> dict[int, Trial]:
    """Search for the batch size whose step takes `target` seconds. Return the trials that fitted in memory.

    The size doubles from `low` until it is too slow or too large, and then bisects, so nothing much slower
    than the target is ever run. Sizes below `low` are tried only if `low` does not fit.
    """
    found = {}
    good = 0  # the largest size known to fit and to be faster than the target
    bad = high + 1  # the smallest size known to be too large or too slow
    size = low
    while bad - good > 1:
        if result := trial(size):
            found[size] = result
        if result and result.seconds < target:
            good = size
        else:
            bad = size
        if result and bad == low:
            break
        size = min(2 * good, high) if bad > high else (good + bad) // 2
    return found


def best_throughput_size(found: dict[int, Trial]) -> int:
    throughputs = {size: size / result.seconds for size, result in found.items()}
    threshold = (1 - THROUGHPUT_TIE) * max(throughputs.values())
    return max(size for size, throughput in throughputs.items() if throughput >= threshold)


def nearest_time_size(found: dict[int, Trial], target: float) -> int:
    """The batch size whose step time is nearest to the target, or the largest if none reaches it."""
    if all(result.seconds < target for result in found.values()):
        return max(found)
    return min(found, key=lambda size: abs(found[size].seconds - target))


def idle_fraction(seconds: list[float]) -> float:
    """The fraction of time lost waiting for the slowest of many ranks, given each bucket's step time."""
    return 1 - sum(seconds) / len(seconds) / max(seconds)


@contextlib.contextmanager
def memory_margin(device: torch.device, margin: float) -> Iterator[None]:
    """Make allocations fail once less than the fraction `margin` of the device's memory is left."""
    with contextlib.ExitStack() as restore:
        if device.type == "cpu":
            # Without a limit, the kernel would kill the process instead of refusing an allocation.
            physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            per_rank = physical // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            finite_limits = [limit for limit in (soft, hard, per_rank) if limit >= 0]
            lowest = min(int(per_rank * (1 - margin)), *finite_limits)
            resource.setrlimit(resource.RLIMIT_DATA, (lowest, hard))
            restore.callback(resource.setrlimit, resource.RLIMIT_DATA, (soft, hard))
        else:
            module = torch.get_device_module(device)
            module.empty_cache()  # blocks cached by an earlier trial would escape the limit
            module.set_per_process_memory_fraction(1 - margin)
            restore.callback(module.set_per_process_memory_fraction, 1.0)
        yield


@dataclass
class Entry:
    """One bucket of the bucket file being searched."""

    resolution: str
    frames: int
    chance: Any  # the bucket's probability as the file has it: p or [p, q]
    batch_size: int | None  # the file's value, until the search replaces it
    sizes: tuple[int, int] | None  # the lowest and highest batch size to try; None leaves the entry alone
    shape: Shape  # the bucket's largest (T, H, W) over its aspect ratios


def parse_entry(name: str, frames: int, value: Any, low: int, end: int, guesses: bool) -> Entry:
    """Parse Open-Sora 1.1's [p, batch size], [p, [end]], [p, [low, end]] or [p, [low, end, step]].

    `low` and `end` (exclusive) are the default range. `guesses` selects Open-Sora 1.2's [guess, spread].
    """
    batch_size: int | None
    match value:
        case [int(guess), int(spread)] if guesses:
            chance = 1.0
            batch_size = guess
            sizes = (max(guess - spread, 1), guess + spread) if spread else None
        case [chance, [*bounds]] if 1 <= len(bounds) <= 3 and all(type(bound) is int for bound in bounds):
            low, end = (low, bounds[0]) if len(bounds) == 1 else bounds[:2]
            batch_size = None
            sizes = (low, max(low, end - 1))
        case [chance, batch_size]:
            sizes = (low, max(low, end - 1))
        case _:
            raise InputError(
                f"{name}, {frames} frames: {str(value)[:60]} is not [probability, batch size or range]"
            )
    if sizes and not 1 <= sizes[0] <= sizes[1] <= MAX_BATCH:
        raise InputError(f"{name}, {frames} frames: batch sizes go from 1 to {MAX_BATCH:,}")
    is_range = isinstance(value[1], list)
    bucket = parse_bucket(name, frames, [chance, 1 if is_range else batch_size])
    if bucket.keep * bucket.take == 0:  # no clip ever lands in this bucket
        sizes = None
    height, width = max((size for _, size in bucket.sizes), key=math.prod)
    return Entry(name, frames, chance, batch_size, sizes, shape=(frames, height, width))


def _is_guess(value: Any) -> bool:
    """A first number above 1 cannot be a probability."""
    return isinstance(value, list) and len(value) > 0 and type(value[0]) is int and value[0] > 1


def read_entries(path: Path, low: int, end: int, guesses: bool) -> list[Entry]:
    """Read the buckets to search. If one entry can only be [guess, spread], all are read that way."""
    config = read_settings(path, ("bucket_config",))
    try:
        table = parse_bucket_table(config)
        cells = [(name, frames, value) for name, row in table.items() for frames, value in row.items()]
        guesses = guesses or any(_is_guess(value) for _, _, value in cells)
        return [parse_entry(name, frames, value, low, end, guesses) for name, frames, value in cells]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def choose_base(entries: list[Entry], resolution: str | None, frames: int | None) -> Entry:
    """The bucket that sets the step time. Among those the flags allow, Open-Sora's, else the largest."""
    searched = [entry for entry in entries if entry.sizes]
    allowed = [entry for entry in searched if (resolution or entry.resolution).lower() == entry.resolution]
    if frames:
        allowed = [entry for entry in allowed if entry.frames == frames]
    if not allowed:
        names = list_some((f"{entry.resolution} at {entry.frames}" for entry in searched), 20) or "none"
        raise InputError(
            f"--base-resolution and --base-frames must name a bucket to search, and there are: {names}"
        )
    preferred = [entry for entry in allowed if (entry.resolution, entry.frames) == _OPEN_SORA_BASE_BUCKET]
    return max(preferred or allowed, key=lambda entry: math.prod(entry.shape))


def check_replaceable(path: Path) -> None:
    """The output may be a new or empty file, or a bucket file such as an earlier search wrote."""
    if not path.exists() or (path.is_file() and path.stat().st_size == 0):
        return
    try:
        read_entries(path, low=1, end=MAX_BATCH, guesses=False)
    except InputError:
        raise InputError(f"-o {path} exists and is not a bucket file: give another name") from None


def write_entries(path: Path, entries: list[Entry], source: Path) -> None:
    """Write a bucket file, in which an entry without a batch size gets probability 0.

    If `path` and `source` are both .py files, the rest of the source config is kept.
    """
    table: dict[str, dict[int, Any]] = {}
    for entry in entries:
        disabled = [[0.0, entry.chance[1]] if isinstance(entry.chance, list) else 0.0, None]
        value = [entry.chance, entry.batch_size] if entry.batch_size else disabled
        table.setdefault(entry.resolution, {})[entry.frames] = value
    if path.suffix == ".py":
        rows = "".join(f"    {name!r}: {row},\n" for name, row in table.items())
        rows = rows.replace("[", "(").replace("]", ")")  # Open-Sora accepts pairs only as tuples
        text = f"bucket_config = {{\n{rows}}}\n"
        if source.suffix == ".py":
            text = read_settings_text(source) + "\n\n" + text
    else:
        rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in table.items())
        text = f"{{\n{rows}\n}}\n"
    replace_text(path, text)


def read_trials(path: Path, settings: str) -> dict[tuple[Shape, int], Trial | None]:
    """The trials that an interrupted search with the same settings logged, by shape and batch size."""
    trials = {}
    for record in read_jsonl(path):
        if record["settings"] == settings:
            trial = Trial(*record["trial"]) if record["trial"] else None
            trials[tuple(record["shape"]), record["batch_size"]] = trial
    return trials


def add_trial(path: Path, settings: str, shape: Shape, batch_size: int, trial: Trial | None) -> None:
    record = {"shape": shape, "batch_size": batch_size, "trial": trial, "settings": settings}
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")
