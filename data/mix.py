"""--mix: several datasets in one run. Each data-parallel rank reads one of them, so ranks set the proportions."""

import importlib
import inspect
import itertools
import math
import multiprocessing
import os
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from data.buckets import Shape, parse_bucket_table, parse_buckets, read_buckets, single_size_buckets
from data.clips import Source
from data.formats.parsers import read_settings, read_text
from data.formats.probe import DEFAULT_FPS
from data.loader import Dataset, DataShard, describe_plan
from data.scan import scan
from models.compat import keep_old_names
from models.runtime.console import InputError, import_extra, list_some, print0
from models.runtime.distributed import broadcast_object
from models.stdit import STILL_FPS

# A user's dataset class, in the form that the loader knows.
#
# Its items are {"video", "text"} and perhaps "fps". A video is (3, T, H, W): uint8, or floats in [-1, 1].


STREAM_EPOCH = 100_000  # a stream has no length, and its epochs only set the random draws


class UserDataset:
    """By index, in our sampler's order, or as a stream that starts again when it ends."""

    def __init__(self, items: Any, name: str, batch_size: int) -> None:
        self.items, self.name, self.fps = items, name, DEFAULT_FPS
        self.streamed = isinstance(items, IterableDataset) or not hasattr(items, "__getitem__")
        self.streams: dict[
            int, Iterator[Any]
        ] = {}  # by process: a forked worker must not go on with its parent's
        self.collate_fn = getattr(items, "collate_fn", None)
        if not (count := STREAM_EPOCH if self.streamed else len(items)):
            raise InputError(f"{name} has no items for this rank")
        first = self.checked(next(iter(items), None) if self.streamed else items[0])
        frames, height, width = first["video"].shape[1:]
        self.buckets = single_size_buckets((height, width), frames, batch_size)
        self.sizes = np.tile((frames, height, width), (count, 1))
        self.fingerprint, self.first_caption = f"{name} {count}", first["text"]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"streams": {}}

    def checked(self, item: Any) -> dict[str, Any]:
        video = (
            torch.as_tensor(item["video"])
            if isinstance(item, dict) and {"video", "text"} <= item.keys()
            else None
        )
        if video is None or video.dim() != 4 or len(video) != 3:
            raise InputError(
                f'{self.name} must give items {{"video": (3, T, H, W), "text": str}}, and at least one'
            )
        return {"fps": STILL_FPS if video.shape[1] == 1 else DEFAULT_FPS} | item | {"video": video}

    def caption(self, row: int) -> str:
        return self.first_caption if self.streamed else self.items[row]["text"]

    def sample(self, row: int, shape: Shape, rng: np.random.Generator) -> dict[str, Any]:
        # The class may draw from any global generator, and a resume is still exact.
        seed = int(rng.integers(2**32))
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(seed)
        if not self.streamed:
            return self.checked(self.items[row])
        if (item := next(self.streams.get(os.getpid(), iter(())), None)) is None:
            self.streams[os.getpid()] = iter(self.items)
            item = next(self.streams[os.getpid()], None)
        return self.checked(item)

    def for_validation(self) -> "UserDataset":
        """Items that stay the same: a stream's first few."""
        if not self.streamed:
            return self
        first = UserDataset(list(itertools.islice(self.items, 64)), self.name, self.buckets[0].batch_size)
        first.collate_fn = self.collate_fn
        return first


@dataclass(frozen=True)
class MixDataset:
    """One dataset of a mix: files, or a user's class and its arguments."""

    source: Source
    loss_weight: float = 1.0
    loader: dict[str, Any] = field(default_factory=dict)
    target: Any = None
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RankAssignment:
    """What one data-parallel rank reads: a partition of a dataset, and the factor on its loss."""

    dataset: int
    partition: int
    partitions: int
    weight: float


@dataclass(frozen=True)
class Mix:
    parts: list[MixDataset]
    rank_index_map: tuple[int, ...] = (0,)

    def shares(self, ranks: int) -> list[RankAssignment]:
        """For each data-parallel rank. The map repeats, and the weights average one over the ranks that exist."""
        chosen = [self.rank_index_map[rank % len(self.rank_index_map)] for rank in range(ranks)]
        if unread := sorted(set(range(len(self.parts))) - set(chosen)):
            raise InputError(
                f"--mix: no rank would read dataset {list_some(unread)}, with {ranks} data-parallel rank(s) and the map "
                f"{list(self.rank_index_map)}. Launch more ranks, or change rank_index_map"
            )
        mean = sum(self.parts[index].loss_weight for index in chosen) / ranks
        return [
            RankAssignment(
                index, chosen[:rank].count(index), chosen.count(index), self.parts[index].loss_weight / mean
            )
            for rank, index in enumerate(chosen)
        ]

    def table(self, ranks: int, sp_size: int) -> str:
        lines = [f"{'rank':>5} {'dataset':>8} {'partition':>10} {'loss weight':>12}"]
        for rank, share in enumerate(share for share in self.shares(ranks) for _ in range(sp_size)):
            part, partition = self.parts[share.dataset], f"{share.partition}/{share.partitions}"
            name = part.target.__name__ if part.target else part.source.path or "the built-in set"
            lines.append(f"{rank:>5} {share.dataset:>8} {partition:>10} {share.weight:>12.4f}  {name}")
        return "\n".join(lines)

    def open(
        self, rank: int, ranks: int, accumulate: int, seed: int, val: Path | None, out: Path, thorough: bool,
        group: dist.ProcessGroup,
    ) -> tuple[DataShard, list[Dataset]]:  # fmt: skip
        """What this data-parallel rank reads, and the training sets of all ranks' files. Rank 0 prints the plan."""
        shares, files = (
            self.shares(ranks),
            [index for index, part in enumerate(self.parts) if not part.target],
        )
        if val and not files:
            raise InputError(
                "--val-data has no use when every dataset is a class: those validate on their own items"
            )
        sources = [self.parts[index].source for index in files]
        found = broadcast_object(scan(sources, val, out, thorough) if dist.get_rank() == 0 else None, group)
        pairs, train_sets = dict(zip(files, found, strict=True)), list[Dataset](train for train, _ in found)
        for index, pair in pairs.items() if dist.get_rank() == 0 else []:
            heading = f"dataset {index}:\n" * (len(self.parts) > 1)
            print0(
                heading
                + describe_plan(*pair, seed, sum(share.dataset == index for share in shares), accumulate)
            )

        share = shares[rank]
        part = self.parts[share.dataset]
        if (
            part.target
        ):  # a user's class is told its partition and splits itself, so each rank has its own stream
            items = part.target(
                partition_id=share.partition, num_partitions=share.partitions, **part.arguments
            )
            name = f"{part.target.__name__} {share.partition}/{share.partitions}"
            train = UserDataset(items, name, part.source.buckets[0].batch_size)
            stream = share.dataset + share.partition * len(self.parts)
            data = DataShard(
                train, train.for_validation(), rank=0, ranks=1, accumulate=accumulate, stream=stream
            )
        else:
            train_set, val_set = pairs[share.dataset]
            data = DataShard(
                train_set, val_set, share.partition, share.partitions, accumulate, share.dataset
            )
        data.loss_weight = share.weight
        data.loader_options = part.loader
        data.dataset_loss_factors = {f"loss/{index}": 0.0 for index in range(len(self.parts))}
        data.dataset_loss_factors[f"loss/{share.dataset}"] = ranks / share.partitions
        return data, train_sets or [data.train]


# Reading a mix file. It is the one input that runs code: it imports the modules that it names.


WRAPPER = "video_training_data_config"
PROMPT_KEYS = ("get_prompt_func", "get_prompt_frame_spans_func")
SETTING_KEYS = {"dataset_target", "dataset_kwargs", "dataloader_kwargs", "loss_weight", "get_prompt_module"}
DATASET_KEYS = {"data", "bucket_configs", "root", "frame_folders", "frame_interval", "caption_column"}
LOADER_KEYS = {"num_workers", "prefetch_factor", "timeout", "multiprocessing_context", "batch_size"}
FIXED_LOADER_KEYS = {
    "shuffle",
    "drop_last",
    "pin_memory",
    "persistent_workers",
}  # accepted; the sampler decides them


def check_mapping(value: Any, name: str, keys: set[str] | None = None) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise InputError(f"{name} must be a mapping")
    if unknown := (value or {}).keys() - keys if keys else None:
        raise InputError(
            f"{name} has the unknown key {list_some(unknown)}; it takes {', '.join(sorted(keys or []))}"
        )
    return value or {}


def check_number(value: Any, name: str, kind: type, low: int) -> Any:
    try:
        parsed = float(value)  # YAML reads 1e-2 as text
    except (TypeError, ValueError, OverflowError):
        parsed = math.nan
    if not (low <= parsed < 2**31 and kind(parsed) == parsed):
        raise InputError(
            f"{name} must be a {'whole ' * (kind is int)}number of {low} or more, not {str(value)[:40]}"
        )
    return kind(parsed)


def import_object(dotted: str) -> Any:
    module, _, name = dotted.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(f"cannot import {dotted} ({error}): put its module beside the mix file") from None


def parse_mix_dataset(setting: dict[str, Any], folder: Path, default: Source) -> MixDataset:
    """`default` holds the run's own flags, which apply wherever the setting is silent."""
    weight = check_number(setting.get("loss_weight", 1), "loss_weight", float, 0)
    options = check_mapping(
        setting.get("dataloader_kwargs"), "dataloader_kwargs", LOADER_KEYS | FIXED_LOADER_KEYS
    )
    loader = {key: value for key, value in options.items() if key in LOADER_KEYS and value is not None}
    for key in loader.keys() - {"multiprocessing_context"}:
        loader[key] = check_number(loader[key], key, int, int(key in ("batch_size", "prefetch_factor")))
    if loader.get("multiprocessing_context") not in (
        None,
        *(methods := multiprocessing.get_all_start_methods()),
    ):
        raise InputError(f"multiprocessing_context must be one of {', '.join(methods)}")
    first, batch_size = default.buckets[0], loader.pop("batch_size", None)
    buckets = (
        single_size_buckets(first.sizes[0][1], first.frames, batch_size) if batch_size else default.buckets
    )
    functions = {
        key: import_object(f"{setting.get('get_prompt_module')}.{setting[key]}")
        if setting.get(key)
        else None
        for key in PROMPT_KEYS
    }
    if setting.get("dataset_target"):
        arguments = functions | check_mapping(setting.get("dataset_kwargs"), "dataset_kwargs")
        target = import_object(str(setting["dataset_target"]))
        try:
            inspect.signature(target).bind(partition_id=0, num_partitions=1, **arguments)
        except TypeError as error:
            raise InputError(
                f"{setting['dataset_target']} cannot be called with its arguments: {error}"
            ) from None
        return MixDataset(replace(default, path=None, buckets=buckets), weight, loader, target, arguments)

    kwargs = check_mapping(setting.get("dataset_kwargs"), "dataset_kwargs", DATASET_KEYS)
    if not kwargs.get("data"):
        raise InputError("dataset_kwargs needs data: a folder, a manifest, or the word built-in")

    def located(name: Any) -> Path | None:
        """Beside the mix file, unless it is only in the working directory."""
        beside, here = folder / str(name), Path(str(name))
        return name and (here if here.exists() and not beside.exists() else beside)

    if configs := kwargs.get("bucket_configs"):
        buckets = (
            read_buckets(folder / configs)
            if isinstance(configs, str)
            else parse_buckets(parse_bucket_table(configs))
        )
    elif batch_size and (len(default.buckets) > 1 or first.min_area):
        raise InputError(
            "--buckets has a batch size for each bucket, so batch_size has no place in dataloader_kwargs"
        )
    stated = {key: kwargs[key] for key in ("frame_folders", "caption_column") if key in kwargs}
    interval = check_number(kwargs.get("frame_interval", default.stride.interval), "frame_interval", int, 1)
    source = replace(
        default,
        path=None if kwargs["data"] == "built-in" else located(kwargs["data"]),
        buckets=buckets,
        layout=replace(default.layout, root=located(kwargs.get("root")) or default.layout.root, **stated),
        stride=replace(default.stride, interval=interval),
        prompt=functions["get_prompt_func"],
        spans=functions["get_prompt_frame_spans_func"],
    )
    return MixDataset(source, weight, loader)


def read_yaml(path: Path) -> Any:
    yaml = import_extra("yaml", "yaml", f"reading {path.name}")
    try:
        return yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def read_mix(path: Path, default: Source) -> Mix:
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    content = (
        read_yaml(path) if is_yaml else read_settings(path, (WRAPPER, "rank_index_map", "dataset_setting"))
    )
    content = content.get(WRAPPER, content) if isinstance(content, dict) else None
    match content:
        case {"rank_index_map": [_, *_] as indices, "dataset_setting": [_, *_] as settings}:
            pass
        case _:
            raise InputError(
                f"{path} needs a rank_index_map and a dataset_setting, both lists that are not empty"
            )
    if not all(type(index) is int and 0 <= index < len(settings) for index in indices):
        raise InputError(f"{path}: rank_index_map must hold numbers from 0 to {len(settings) - 1}")
    sys.path.extend([str(path.resolve().parent), str(Path.cwd())])
    parts = []
    for index, setting in enumerate(settings):
        try:
            parts.append(
                parse_mix_dataset(
                    check_mapping(setting, "it", {*SETTING_KEYS, *PROMPT_KEYS}), path.parent, default
                )
            )
        except InputError as error:
            raise InputError(f"{path}, dataset {index}: {error}") from None
    if not any(part.loss_weight for part in parts):
        raise InputError(f"{path}: at least one loss_weight must be above 0")
    return Mix(parts, tuple(indices))


keep_old_names(__name__)  # release 0.1's names still import from here
