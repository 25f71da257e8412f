"""--mix: several datasets in one run. Each data-parallel rank reads one, so ranks set the proportions.

A dataset is a folder, a manifest, or a user's own class. The mix file that lists them is the only input
that runs code: the modules that it names are imported.
"""

import importlib
import inspect
import shlex
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch.distributed as dist

from data.buckets import parse_bucket_table, parse_buckets, read_buckets, snap_buckets
from data.clips import Source
from data.dataset import Index
from data.formats.parsers import read_settings, read_settings_text, unique_dict
from data.loader import DataShard
from data.plan import describe_plan
from data.pool import Pool
from data.scan import scan
from data.user_dataset import UserDataset
from models.runtime.config import Amount, Config, Count, Positive, bad_value, without_none
from models.runtime.console import InputError, import_extra, list_some, print0, require
from models.vae.base import Grid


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
        val_path: Path | None,
        index: Index,
        thorough: bool,
        group: dist.ProcessGroup,
    ) -> DataShard:
        """This data-parallel rank's shard.

        Every rank calls this. The ranks of `group` scan the files together, and rank 0 prints the plan.
        """
        assignments = self.shares(ranks)
        sources = {number: part.source for number, part in enumerate(self.parts) if not part.target}
        if val_path and not sources:
            raise InputError(
                "--val-data has no use when every dataset is a class: those validate on their own items"
            )
        pool = Pool(group)
        scanned = pool.lead(lambda: scan(list(sources.values()), val_path, index, thorough, pool=pool))
        splits = dict(zip(sources, scanned, strict=True))
        if dist.get_rank() == 0:
            readers = Counter(assignment.dataset for assignment in assignments)
            for number, (train_set, val_set) in splits.items():
                heading = f"dataset {number}:\n" if len(self.parts) > 1 else ""
                print0(heading + describe_plan(train_set, val_set, seed, readers[number], accumulate))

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
        data.dataset_loss_factors = {f"loss/{number}": 0.0 for number in range(len(self.parts))}
        data.dataset_loss_factors[f"loss/{local.dataset}"] = ranks / local.partitions
        data.file_sets = [train_set for train_set, _ in splits.values()]
        return data


WRAPPER = "video_training_data_config"  # all of a mix file's content may be nested under this key
LOADER_KEYS = ("num_workers", "prefetch_factor", "timeout", "multiprocessing_context")
PROMPT_KEYS = ("get_prompt_func", "get_prompt_frame_spans_func")
# These hold names, which YAML would turn into other things: 2024_01 into 202401, and `no` into False.
TEXT_KEYS = {"data", "root", "caption_column"}


def _convert_mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise bad_value(value, "a mapping")
    return value or {}


@dataclass(frozen=True)
class LoaderKwargs(Config):
    batch_size: Positive | None = None
    num_workers: Count | None = None
    prefetch_factor: Positive | None = None
    timeout: Amount | None = None
    multiprocessing_context: Literal["fork", "forkserver", "spawn"] | None = None
    # These have no effect, because our sampler and loader decide them.
    shuffle: Any = None
    drop_last: Any = None
    pin_memory: Any = None
    persistent_workers: Any = None


@dataclass(frozen=True)
class FileKwargs(Config):
    """The dataset_kwargs of a folder or a manifest. Those without a default take that of their flag."""

    frame_folders: bool
    frame_interval: Positive
    caption_column: str | None
    data: str | None = None
    root: str | None = None
    bucket_configs: Any = None  # a bucket file's name or its content


@dataclass(frozen=True)
class DatasetSetting(Config):
    """One entry of a mix file's dataset_setting."""

    dataset_kwargs: Annotated[dict[str, Any], _convert_mapping] = field(default_factory=dict)
    dataloader_kwargs: LoaderKwargs | None = None
    loss_weight: Amount = 1.0
    dataset_target: str | None = None
    get_prompt_module: str | None = None
    get_prompt_func: str | None = None
    get_prompt_frame_spans_func: str | None = None


def import_object(dotted: str, mix_file: Path, may_import: bool) -> Any:
    again = f"If you trust it, type --mix {shlex.quote(str(mix_file))} again"
    require(may_import, f"it names Python code, which a saved run never imports. {again}")
    sys.path.extend([str(mix_file.resolve().parent), str(Path.cwd())])
    module, _, name = dotted.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(f"cannot import {dotted} ({error}): put its module beside the mix file") from None


def _locate(name: str, folder: Path) -> Path:
    """A path is relative to the mix file's folder, unless it exists only in the working directory."""
    return Path(name) if Path(name).exists() and not (folder / name).exists() else folder / name


def file_source(dataset_kwargs: dict[str, Any], folder: Path, default: Source) -> Source:
    """The run's flags, in `default`, apply wherever `dataset_kwargs` is silent."""
    layout = default.layout
    flags = FileKwargs(layout.frame_folders, default.stride.interval, layout.caption_column)
    kwargs = FileKwargs.of(vars(flags) | dataset_kwargs)
    if not kwargs.data:
        raise InputError("dataset_kwargs needs data: a folder, a manifest, or the word built-in")
    buckets = default.buckets
    if table := kwargs.bucket_configs:
        is_file = isinstance(table, str)
        buckets = read_buckets(folder / table) if is_file else parse_buckets(parse_bucket_table(table))
    layout = replace(layout, frame_folders=kwargs.frame_folders, caption_column=kwargs.caption_column)
    return replace(
        default,
        path=None if kwargs.data == "built-in" else _locate(kwargs.data, folder),
        buckets=buckets,
        layout=replace(layout, root=_locate(kwargs.root, folder)) if kwargs.root else layout,
        stride=replace(default.stride, interval=kwargs.frame_interval),
    )


def parse_mix_dataset(
    setting: DatasetSetting, mix_file: Path, default: Source, grid: Grid, may_import: bool
) -> MixDataset:
    loader = setting.dataloader_kwargs or LoaderKwargs()
    options = without_none({key: getattr(loader, key) for key in LOADER_KEYS})
    if loader.batch_size and not setting.dataset_target and setting.dataset_kwargs.get("bucket_configs"):
        print0(f"{mix_file}: batch_size is ignored, because bucket_configs has one for each bucket")
    elif loader.batch_size:
        first = default.buckets[0]
        message = "--buckets has its own batch sizes, so batch_size has no place in dataloader_kwargs"
        require(setting.dataset_target or not first.from_file, message)
        buckets = [replace(bucket, batch_size=loader.batch_size) for bucket in default.buckets]
        default = replace(default, buckets=buckets)

    functions: dict[str, Any] = dict.fromkeys(PROMPT_KEYS)
    for key in PROMPT_KEYS:
        if name := getattr(setting, key):
            functions[key] = import_object(f"{setting.get_prompt_module}.{name}", mix_file, may_import)
    if setting.dataset_target:
        target = import_object(setting.dataset_target, mix_file, may_import)
        arguments = functions | setting.dataset_kwargs
        try:
            inspect.signature(target).bind(partition_id=0, num_partitions=1, **arguments)
        except TypeError as error:
            raise InputError(
                f"{setting.dataset_target} cannot be called with its arguments: {error}"
            ) from None
        return MixDataset(default, setting.loss_weight, options, target, arguments)

    source = file_source(setting.dataset_kwargs, mix_file.parent, default)
    prompt, spans = functions.values()
    source = replace(source, buckets=snap_buckets(source.buckets, grid), prompt=prompt, spans=spans)
    return MixDataset(source, setting.loss_weight, options)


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

    text = read_settings_text(path)
    try:
        return yaml.load(text, Loader)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except ValueError as error:
        raise InputError(f"{path} has a bad date or number ({error}): put quotes around text") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def read_mix(path: Path, default_source: Source, grid: Grid, may_import: bool) -> Mix:
    """Read a mix file. `may_import` says that the user chose it, and so trusts the code that it names."""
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
    parts = []
    for index, entry in enumerate(settings):
        try:
            parts.append(
                parse_mix_dataset(DatasetSetting.of(entry), path, default_source, grid, may_import)
            )
        except InputError as error:
            raise InputError(f"{path}, dataset {index}: {error}") from None
    if not any(part.loss_weight for part in parts):
        raise InputError(f"{path}: at least one loss_weight must be above 0")
    return Mix(parts, tuple(indices))
