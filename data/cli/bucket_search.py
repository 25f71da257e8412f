"""Finding a batch size in few trials. A trial gives a step's time and peak memory, or None if it does not fit."""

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

from data.buckets import MAX_BATCH, Shape, parse_bucket, parse_bucket_table
from data.formats.parsers import read_jsonl, read_settings, read_text
from models.runtime.console import InputError, list_some

THROUGHPUT_TIE = 0.05  # throughputs this close count as equal, and the larger batch wins


class Trial(NamedTuple):
    seconds: float
    peak_bytes: int


def search_batch_sizes(
    trial: Callable[[int], Trial | None], low: int, high: int, target: float
) -> dict[int, Trial]:
    """The trials that fitted. The size doubles from `low` until it is too slow or too large, and then bisects.

    So nothing much slower than the target is ever run. Sizes below `low` are tried only if `low` does not fit.
    """
    found, good, bad, size = (
        {},
        0,
        high + 1,
        low,
    )  # `good` fits and is faster than the target; `bad` is not both
    while bad - good > 1:
        if result := trial(size):
            found[size] = result
        good, bad = (size, bad) if result and result.seconds < target else (good, size)
        if result and bad == low:
            break
        size = min(2 * good, high) if bad > high else (good + bad) // 2
    return found


def best_throughput_size(found: dict[int, Trial]) -> int:
    """The size of the highest throughput."""
    best = max(size / result.seconds for size, result in found.items())
    return max(
        size for size, result in found.items() if size / result.seconds >= (1 - THROUGHPUT_TIE) * best
    )


def nearest_time_size(found: dict[int, Trial], target: float) -> int:
    """The size whose time is nearest to the target, or the largest if none reaches it."""
    if all(result.seconds < target for result in found.values()):
        return max(found)
    return min(found, key=lambda size: abs(found[size].seconds - target))


def idle_fraction(seconds: list[float]) -> float:
    """The time that ranks wait for the slowest, when there are many and each draws one of these buckets."""
    return 1 - sum(seconds) / len(seconds) / max(seconds)


@contextlib.contextmanager
def memory_margin(device: torch.device, margin: float) -> Iterator[None]:
    """Inside, allocations fail once all but this share of the memory is in use."""
    with contextlib.ExitStack() as restore:
        if device.type == "cpu":  # with no limit, the kernel would kill the process and not refuse
            physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            share = physical // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            limits = resource.getrlimit(resource.RLIMIT_DATA)
            lowest = min(int(share * (1 - margin)), *(limit for limit in (*limits, share) if limit >= 0))
            resource.setrlimit(resource.RLIMIT_DATA, (lowest, limits[1]))
            restore.callback(resource.setrlimit, resource.RLIMIT_DATA, limits)
        else:
            module = torch.get_device_module(device)
            module.empty_cache()  # blocks that an earlier trial left would escape the limit
            module.set_per_process_memory_fraction(1 - margin)
            restore.callback(module.set_per_process_memory_fraction, 1.0)
        yield


# The files of a batch-size search: a bucket file with ranges, the trials made so far, and the bucket file found.


@dataclass
class Entry:
    resolution: str
    frames: int
    chance: Any  # as the file has it: p or [p, q]
    batch_size: int | None  # as it stands: the file's, and then the one found
    sizes: tuple[int, int] | None  # the lowest and the highest to try; None leaves the entry alone
    shape: Shape  # the largest that the bucket has


def parse_entry(name: str, frames: int, value: Any, low: int, end: int, guesses: bool) -> Entry:
    """Open-Sora 1.1's [p, b], [p, [end]], [p, [low, end]] and [p, [low, end, step]], or 1.2's [guess, spread]."""
    batch_size: int | None
    match value:
        case [int(guess), int(spread)] if guesses:
            chance, batch_size, sizes = (
                1.0,
                guess,
                (max(guess - spread, 1), guess + spread) if spread else None,
            )
        case [chance, [*numbers]] if 1 <= len(numbers) <= 3 and all(
            type(number) is int for number in numbers
        ):
            low, end = (low, numbers[0]) if len(numbers) == 1 else numbers[:2]
            batch_size, sizes = None, (low, max(low, end - 1))
        case [chance, batch_size]:
            sizes = (low, max(low, end - 1))
        case _:
            raise InputError(
                f"{name}, {frames} frames: {str(value)[:60]} is not [probability, batch size or range]"
            )
    if sizes and not 1 <= sizes[0] <= sizes[1] <= MAX_BATCH:
        raise InputError(f"{name}, {frames} frames: batch sizes go from 1 to {MAX_BATCH:,}")
    ranged = isinstance(value[1], list)
    bucket = parse_bucket(name, frames, [chance, 1 if ranged else batch_size])
    size = max((size for _, size in bucket.sizes), key=lambda size: size[0] * size[1])
    return Entry(
        name, frames, chance, batch_size, sizes if bucket.keep * bucket.take else None, (frames, *size)
    )


def read_entries(path: Path, low: int, end: int, guesses: bool) -> list[Entry]:
    """A first number above 1 cannot be a probability, and makes all entries guesses."""
    content = read_settings(path, ("bucket_config",))
    try:
        cells = [
            (name, frames, value)
            for name, row in parse_bucket_table(content).items()
            for frames, value in row.items()
        ]
        guesses = guesses or any(
            isinstance(v, list) and v and type(v[0]) is int and v[0] > 1 for *_, v in cells
        )
        return [parse_entry(*cell, low, end, guesses) for cell in cells]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def choose_base(entries: list[Entry], resolution: str | None, frames: int | None) -> Entry:
    """The largest bucket that the flags allow. Without them, the original's 240p at 128 frames if it is there."""
    searched = [entry for entry in entries if entry.sizes]
    allowed = [
        e
        for e in searched
        if (resolution or e.resolution).lower() == e.resolution and (frames or e.frames) == e.frames
    ]
    if not allowed:
        names = list_some((f"{entry.resolution} at {entry.frames}" for entry in searched), 20)
        raise InputError(
            f"--base-resolution and --base-frames must name a bucket to search, and there are: {names or 'none'}"
        )
    return max(
        allowed,
        key=lambda entry: ((entry.resolution, entry.frames) == ("240p", 128), math.prod(entry.shape)),
    )


def write_entries(path: Path, entries: list[Entry], source: Path) -> None:
    """A bucket file, in which an entry without a batch size is off. From .py to .py, the rest of a config stays."""
    table: dict[str, dict[int, Any]] = {}
    for entry in entries:
        off = [[0.0, entry.chance[1]] if isinstance(entry.chance, list) else 0.0, None]
        value = [entry.chance, entry.batch_size] if entry.batch_size else off
        table.setdefault(entry.resolution, {})[entry.frames] = value
    if path.suffix == ".py":  # the original knows pairs only as tuples
        rows = "".join(
            f"    {name!r}: {row},\n".replace("[", "(").replace("]", ")") for name, row in table.items()
        )
        text = (
            read_text(source) + "\n\n" if source.suffix == ".py" else ""
        ) + f"bucket_config = {{\n{rows}}}\n"
    else:
        text = (
            "{\n"
            + ",\n".join(f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in table.items())
            + "\n}\n"
        )
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def read_trials(path: Path, settings: str) -> dict[tuple[Shape, int], Trial | None]:
    """Those of an interrupted search with the same settings."""
    lines = (line for line in read_jsonl(path) if line["settings"] == settings)
    return {
        (tuple(line["shape"]), line["batch_size"]): line["trial"] and Trial(*line["trial"])
        for line in lines
    }


def add_trial(path: Path, settings: str, shape: Shape, batch_size: int, trial: Trial | None) -> None:
    with path.open("a") as file:
        file.write(
            json.dumps({"shape": shape, "batch_size": batch_size, "trial": trial, "settings": settings})
            + "\n"
        )
