"""--mix: several datasets in one run. Each data-parallel rank reads one, so ranks set the proportions.

A dataset is a folder, a manifest, or a user's own class. The mix file that lists them is the only input
that runs code: the modules that it names are imported.
"""

import importlib
import inspect
import itertools
import math
import multiprocessing
import os
import random
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from data.buckets import (
    Shape,
    parse_bucket_table,
    parse_buckets,
    read_buckets,
    single_size_buckets,
    snap_buckets,
)
from data.cli.plan import describe_plan
from data.clips import Source
from data.formats.parsers import read_settings, read_text, unique_dict
from data.formats.probe import DEFAULT_FPS
from data.loader import Dataset, DataShard
from data.scan import scan
from models.compat import keep_old_names
from models.runtime.console import InputError, import_extra, list_some, print0
from models.runtime.distributed import broadcast_object
from models.stdit import STILL_FPS
from models.vae.base import Grid

STREAM_EPOCH = 100_000  # the nominal length of an iterable dataset, whose epochs only key the random draws


class UserDataset:
    """Adapts a user's dataset, whose items are {"video", "text"} and perhaps "fps", to the loader.

    A video is (3, T, H, W), as uint8 or as floats in [-1, 1]. A map-style dataset is read in our sampler's
    order. An iterable one is read as a stream, which starts again when it ends.
    """

    def __init__(self, items: Any, name: str, batch_size: int) -> None:
        self.items = items
        self.name = name
        self.fps = DEFAULT_FPS
        self.streamed = isinstance(items, IterableDataset) or not hasattr(items, "__getitem__")
        # One iterator for each process id, because a forked worker must not go on with its parent's.
        self.streams: dict[int, Iterator[Any]] = {}
        self.collate_fn = getattr(items, "collate_fn", None)
        count = STREAM_EPOCH if self.streamed else len(items)
        if not count:
            raise InputError(f"{name} has no items for this rank")
        first = self.checked(next(iter(items), None) if self.streamed else items[0])
        frames, height, width = first["video"].shape[1:]
        self.buckets = single_size_buckets((height, width), frames, batch_size)
        self.sizes = np.tile((frames, height, width), (count, 1))
        self.fingerprint = f"{name} {count}"
        self.first_caption = first["text"]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"streams": {}}

    def checked(self, item: Any) -> dict[str, Any]:
        """Check an item, make its video a tensor, and give it a default "fps"."""
        has_keys = isinstance(item, dict) and {"video", "text"} <= item.keys()
        video = torch.as_tensor(item["video"]) if has_keys else None
        if video is None or video.dim() != 4 or len(video) != 3:
            raise InputError(
                f'{self.name} must give items {{"video": (3, T, H, W), "text": str}}, and at least one'
            )
        return {"fps": STILL_FPS if video.shape[1] == 1 else DEFAULT_FPS} | item | {"video": video}

    def caption(self, row: int) -> str:
        return self.first_caption if self.streamed else self.items[row]["text"]

    def sample(self, row: int, shape: Shape, rng: np.random.Generator) -> dict[str, Any]:
        # Seed every global generator, so that a resume is exact whichever one the user's class draws from.
        seed = int(rng.integers(2**32))
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if not self.streamed:
            return self.checked(self.items[row])
        pid = os.getpid()
        item = next(self.streams[pid], None) if pid in self.streams else None
        if item is None:
            self.streams[pid] = iter(self.items)
            item = next(self.streams[pid], None)
        return self.checked(item)

    def for_validation(self) -> "UserDataset":
        """A dataset whose items stay the same: this one, or the first 64 items of a stream."""
        if not self.streamed:
            return self
        val = UserDataset(list(itertools.islice(self.items, 64)), self.name, self.buckets[0].batch_size)
        val.collate_fn = self.collate_fn
        return val


@dataclass(frozen=True)
class MixDataset:
    """One dataset of a mix: files, or a user's class and its arguments."""

    source: Source
    loss_weight: float = 1.0
    loader: dict[str, Any] = field(default_factory=dict)  # keywords of DataLoader
    target: Any = None  # the user's class
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RankAssignment:
    """What one data-parallel rank reads: a partition (shard) of a dataset, and the weight of its loss."""

    dataset: int
    partition: int
    partitions: int
    weight: float


@dataclass(frozen=True)
class Mix:
    """The datasets of a run. In its methods, `ranks` is the data-parallel world size."""

    parts: list[MixDataset]
    rank_index_map: tuple[int, ...] = (0,)  # each rank's dataset; the map repeats if there are more ranks

    def snapped(self, grid: Grid) -> "Mix":
        """With `snap_buckets` applied to each dataset of files."""
        parts = []
        for part in self.parts:
            buckets = part.source.buckets if part.target else snap_buckets(part.source.buckets, grid)
            parts.append(replace(part, source=replace(part.source, buckets=buckets)))
        return replace(self, parts=parts)

    def shares(self, ranks: int) -> list[RankAssignment]:
        """Each data-parallel rank's assignment. Loss weights are scaled to average 1 over these ranks."""
        indices = [self.rank_index_map[rank % len(self.rank_index_map)] for rank in range(ranks)]
        if unread := sorted(set(range(len(self.parts))) - set(indices)):
            raise InputError(
                f"--mix: no rank would read dataset {list_some(unread)}, with {ranks} data-parallel "
                f"rank(s) and the map {list(self.rank_index_map)}. "
                "Launch more ranks, or change rank_index_map"
            )
        mean_weight = sum(self.parts[index].loss_weight for index in indices) / ranks
        partitions = Counter(indices)
        assigned = Counter[int]()
        assignments = []
        for index in indices:
            weight = self.parts[index].loss_weight / mean_weight
            assignments.append(RankAssignment(index, assigned[index], partitions[index], weight))
            assigned[index] += 1
        return assignments

    def table(self, ranks: int, sp_size: int) -> str:
        """A line for each global rank. The ranks of a sequence-parallel group have the same assignment."""
        lines = [f"{'rank':>5} {'dataset':>8} {'partition':>10} {'loss weight':>12}"]
        for dp_rank, shard in enumerate(self.shares(ranks)):
            part = self.parts[shard.dataset]
            name = part.target.__name__ if part.target else (part.source.path or "the built-in set")
            partition = f"{shard.partition}/{shard.partitions}"
            for rank in range(dp_rank * sp_size, (dp_rank + 1) * sp_size):
                lines.append(f"{rank:>5} {shard.dataset:>8} {partition:>10} {shard.weight:>12.4f}  {name}")
        return "\n".join(lines)

    def open(
        self,
        rank: int,
        ranks: int,
        accumulate: int,
        seed: int,
        val: Path | None,
        out: Path,
        thorough: bool,
        group: dist.ProcessGroup,
    ) -> tuple[DataShard, list[Dataset]]:
        """This data-parallel rank's shard, and the training sets of all datasets of files (else its own).

        Every rank calls this. Rank 0 scans the files, broadcasts the result in `group` and prints the plan.
        """
        assignments = self.shares(ranks)
        sources = {index: part.source for index, part in enumerate(self.parts) if not part.target}
        if val and not sources:
            raise InputError(
                "--val-data has no use when every dataset is a class: those validate on their own items"
            )
        scanned = scan(list(sources.values()), val, out, thorough) if dist.get_rank() == 0 else None
        splits = dict(zip(sources, broadcast_object(scanned, group), strict=True))
        if dist.get_rank() == 0:
            readers = Counter(assignment.dataset for assignment in assignments)
            for index, (train_set, val_set) in splits.items():
                heading = f"dataset {index}:\n" if len(self.parts) > 1 else ""
                print0(heading + describe_plan(train_set, val_set, seed, readers[index], accumulate))

        local = assignments[rank]
        part = self.parts[local.dataset]
        if part.target:
            # A user's class shards itself, so each rank is the only reader of a stream of its own.
            items = part.target(
                partition_id=local.partition, num_partitions=local.partitions, **part.arguments
            )
            name = f"{part.target.__name__} {local.partition}/{local.partitions}"
            train = UserDataset(items, name, part.source.buckets[0].batch_size)
            data = DataShard(train, train.for_validation(), rank=0, ranks=1, accumulate=accumulate)
            data.stream = local.dataset + local.partition * len(self.parts)
        else:
            train_set, val_set = splits[local.dataset]
            data = DataShard(train_set, val_set, local.partition, local.partitions, accumulate)
            data.stream = local.dataset
        data.loss_weight = local.weight
        data.loader_options = part.loader
        data.dataset_loss_factors = {f"loss/{index}": 0.0 for index in range(len(self.parts))}
        data.dataset_loss_factors[f"loss/{local.dataset}"] = ranks / local.partitions
        train_sets: list[Dataset] = [train_set for train_set, _ in splits.values()]
        return data, train_sets or [data.train]


# The keys of a mix file. All of its content may be nested under WRAPPER.
WRAPPER = "video_training_data_config"
PROMPT_KEYS = ("get_prompt_func", "get_prompt_frame_spans_func")
SETTING_KEYS = {"dataset_target", "dataset_kwargs", "dataloader_kwargs", "loss_weight", "get_prompt_module"}
DATASET_KEYS = {"data", "bucket_configs", "root", "frame_folders", "frame_interval", "caption_column"}
LOADER_KEYS = {"num_workers", "prefetch_factor", "timeout", "multiprocessing_context", "batch_size"}
# These are accepted but have no effect, because our sampler and loader decide them.
FIXED_LOADER_KEYS = {"shuffle", "drop_last", "pin_memory", "persistent_workers"}
# These hold names, which YAML would turn into other things: 2024_01 into 202401, and `no` into False.
TEXT_KEYS = {"data", "root", "caption_column"}


def check_mapping(value: Any, name: str, keys: set[str] | None = None) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise InputError(f"{name} must be a mapping")
    if keys and (unknown := value.keys() - keys):
        accepted = ", ".join(sorted(keys))
        raise InputError(f"{name} has the unknown key {list_some(unknown)}; it takes {accepted}")
    return value


def check_number(value: Any, name: str, kind: type, low: int) -> Any:
    try:
        parsed = float(value)  # YAML reads 1e-2 as text
    except (TypeError, ValueError, OverflowError):
        parsed = math.nan
    if not (low <= parsed < 2**31 and kind(parsed) == parsed):
        noun = "whole number" if kind is int else "number"
        raise InputError(f"{name} must be a {noun} of {low} or more, not {str(value)[:40]}")
    return kind(parsed)


def import_object(dotted: str) -> Any:
    module, _, name = dotted.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(f"cannot import {dotted} ({error}): put its module beside the mix file") from None


def _parse_loader_options(kwargs: Any) -> dict[str, Any]:
    kwargs = check_mapping(kwargs, "dataloader_kwargs", LOADER_KEYS | FIXED_LOADER_KEYS)
    options = {key: value for key, value in kwargs.items() if key in LOADER_KEYS and value is not None}
    for key in options.keys() - {"multiprocessing_context"}:
        low = 1 if key in ("batch_size", "prefetch_factor") else 0
        options[key] = check_number(options[key], key, int, low)
    methods = multiprocessing.get_all_start_methods()
    if options.get("multiprocessing_context") not in (None, *methods):
        raise InputError(f"multiprocessing_context must be one of {', '.join(methods)}")
    return options


def _locate(name: Any, folder: Path) -> Path:
    """A path is relative to the mix file's folder, unless it exists only in the working directory."""
    in_folder = folder / str(name)
    in_cwd = Path(str(name))
    return in_cwd if in_cwd.exists() and not in_folder.exists() else in_folder


def parse_mix_dataset(setting: dict[str, Any], folder: Path, default: Source) -> MixDataset:
    """Parse one entry of dataset_setting. The run's flags, in `default`, apply wherever it is silent."""
    weight = check_number(setting.get("loss_weight", 1), "loss_weight", float, low=0)
    loader_options = _parse_loader_options(setting.get("dataloader_kwargs"))
    batch_size = loader_options.pop("batch_size", None)
    buckets = default.buckets
    if batch_size:
        _, size = buckets[0].sizes[0]
        buckets = single_size_buckets(size, buckets[0].frames, batch_size)
    prompt_functions: dict[str, Any] = dict.fromkeys(PROMPT_KEYS)
    for key in PROMPT_KEYS:
        if setting.get(key):
            prompt_functions[key] = import_object(f"{setting.get('get_prompt_module')}.{setting[key]}")

    if target_name := setting.get("dataset_target"):
        arguments = prompt_functions | check_mapping(setting.get("dataset_kwargs"), "dataset_kwargs")
        target = import_object(str(target_name))
        try:
            inspect.signature(target).bind(partition_id=0, num_partitions=1, **arguments)
        except TypeError as error:
            raise InputError(f"{target_name} cannot be called with its arguments: {error}") from None
        source = replace(default, path=None, buckets=buckets)
        return MixDataset(source, weight, loader_options, target, arguments)

    kwargs = check_mapping(setting.get("dataset_kwargs"), "dataset_kwargs", DATASET_KEYS)
    if not kwargs.get("data"):
        raise InputError("dataset_kwargs needs data: a folder, a manifest, or the word built-in")
    if bucket_config := kwargs.get("bucket_configs"):
        if isinstance(bucket_config, str):
            buckets = read_buckets(folder / bucket_config)
        else:
            buckets = parse_buckets(parse_bucket_table(bucket_config))
        if batch_size:
            print0(
                f"{kwargs['data']}: batch_size is ignored, because bucket_configs has one for each bucket"
            )
    elif batch_size and default.buckets[0].from_file:
        raise InputError(
            "--buckets has a batch size for each bucket, so batch_size has no place in dataloader_kwargs"
        )
    interval = check_number(kwargs.get("frame_interval", default.stride.interval), "frame_interval", int, 1)
    if kwargs.get("frame_folders") not in (None, True, False):  # the text "false" would count as true
        raise InputError("frame_folders must be true or false, without quotes")
    layout_keys: list[str] = ["frame_folders", "caption_column"]
    layout_overrides = {key: kwargs[key] for key in layout_keys if key in kwargs}
    if kwargs.get("root"):
        layout_overrides["root"] = _locate(kwargs["root"], folder)
    source = replace(
        default,
        path=None if kwargs["data"] == "built-in" else _locate(kwargs["data"], folder),
        buckets=buckets,
        layout=replace(default.layout, **layout_overrides),
        stride=replace(default.stride, interval=interval),
        prompt=prompt_functions["get_prompt_func"],
        spans=prompt_functions["get_prompt_frame_spans_func"],
    )
    return MixDataset(source, weight, loader_options)


def read_yaml(path: Path) -> Any:
    """Like yaml.safe_load, but a repeated key is an error, as in our JSON, and TEXT_KEYS hold text."""
    yaml = import_extra("yaml", "yaml", f"reading {path.name}")

    class Loader(yaml.SafeLoader):  # type: ignore[name-defined]
        def compose_mapping_node(self, anchor: str | None) -> Any:
            # This runs before `<<` is merged, so a mapping may still override the keys that it inherits.
            mapping = super().compose_mapping_node(anchor)
            pairs = [(key.value, value) for key, value in mapping.value if key.id == "scalar"]
            for key, value in unique_dict(pairs).items():
                if key in TEXT_KEYS and value.id == "scalar" and not value.tag.endswith(":null"):
                    value.tag = self.DEFAULT_SCALAR_TAG
            return mapping

    text = read_text(path)
    try:
        return yaml.load(text, Loader)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except ValueError as error:
        raise InputError(f"{path} has a bad date or number ({error}): put quotes around text") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def read_mix(path: Path, default: Source) -> Mix:
    if path.suffix.lower() in (".yaml", ".yml"):
        content = read_yaml(path)
    else:
        content = read_settings(path, (WRAPPER, "rank_index_map", "dataset_setting"))
    config = content.get(WRAPPER, content) if isinstance(content, dict) else None
    match config:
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
    for index, entry in enumerate(settings):
        try:
            setting = check_mapping(entry, "it", {*SETTING_KEYS, *PROMPT_KEYS})
            parts.append(parse_mix_dataset(setting, path.parent, default))
        except InputError as error:
            raise InputError(f"{path}, dataset {index}: {error}") from None
    if not any(part.loss_weight for part in parts):
        raise InputError(f"{path}: at least one loss_weight must be above 0")
    return Mix(parts, tuple(indices))


keep_old_names(__name__)  # release 0.1's names still import from here
