"""Reading a mix file. It is the one input that runs code: it imports the modules that it names."""

import importlib
import inspect
import math
import multiprocessing
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from data.bucket_file import read_buckets, read_settings, to_buckets, to_table
from data.buckets import one_size
from data.clips import Source
from data.mix import Mix, Part
from data.text_files import read_text
from models.messages import InputError, require, some

WRAPPER = "video_training_data_config"
PROMPT_KEYS = ("get_prompt_func", "get_prompt_frame_spans_func")
SETTING_KEYS = {"dataset_target", "dataset_kwargs", "dataloader_kwargs", "loss_weight", "get_prompt_module"}
DATASET_KEYS = {"data", "bucket_configs", "root", "frame_folders", "frame_interval", "caption_column"}
LOADER_KEYS = {"num_workers", "prefetch_factor", "timeout", "multiprocessing_context", "batch_size"}
FIXED_LOADER_KEYS = {"shuffle", "drop_last", "pin_memory", "persistent_workers"}  # accepted; the sampler decides them


def mapping(value: Any, name: str, keys: set[str] | None = None) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise InputError(f"{name} must be a mapping")
    if unknown := (value or {}).keys() - keys if keys else None:
        raise InputError(f"{name} has the unknown key {some(unknown)}; it takes {', '.join(sorted(keys or []))}")
    return value or {}


def number(value: Any, name: str, kind: type, low: int) -> Any:
    try:
        parsed = float(value)  # YAML reads 1e-2 as text
    except (TypeError, ValueError, OverflowError):
        parsed = math.nan
    if not (low <= parsed < 2**31 and kind(parsed) == parsed):
        raise InputError(f"{name} must be a {'whole ' * (kind is int)}number of {low} or more, not {str(value)[:40]}")
    return kind(parsed)


def imported(dotted: str) -> Any:
    module, _, name = dotted.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(f"cannot import {dotted} ({error}): put its module beside the mix file") from None


def to_part(setting: dict[str, Any], folder: Path, default: Source) -> Part:
    """`default` holds the run's own flags, which apply wherever the setting is silent."""
    weight = number(setting.get("loss_weight", 1), "loss_weight", float, 0)
    options = mapping(setting.get("dataloader_kwargs"), "dataloader_kwargs", LOADER_KEYS | FIXED_LOADER_KEYS)
    loader = {key: value for key, value in options.items() if key in LOADER_KEYS and value is not None}
    for key in loader.keys() - {"multiprocessing_context"}:
        loader[key] = number(loader[key], key, int, int(key in ("batch_size", "prefetch_factor")))
    if loader.get("multiprocessing_context") not in (None, *(methods := multiprocessing.get_all_start_methods())):
        raise InputError(f"multiprocessing_context must be one of {', '.join(methods)}")
    first, batch_size = default.buckets[0], loader.pop("batch_size", None)
    buckets = one_size(first.sizes[0][1], first.frames, batch_size) if batch_size else default.buckets
    functions = {
        key: imported(f"{setting.get('get_prompt_module')}.{setting[key]}") if setting.get(key) else None
        for key in PROMPT_KEYS
    }
    if setting.get("dataset_target"):
        arguments = functions | mapping(setting.get("dataset_kwargs"), "dataset_kwargs")
        target = imported(str(setting["dataset_target"]))
        try:
            inspect.signature(target).bind(partition_id=0, num_partitions=1, **arguments)
        except TypeError as error:
            raise InputError(f"{setting['dataset_target']} cannot be called with its arguments: {error}") from None
        return Part(replace(default, path=None, buckets=buckets), weight, loader, target, arguments)

    kwargs = mapping(setting.get("dataset_kwargs"), "dataset_kwargs", DATASET_KEYS)
    if not kwargs.get("data"):
        raise InputError("dataset_kwargs needs data: a folder, a manifest, or the word built-in")

    def located(name: Any) -> Path | None:
        """Beside the mix file, unless it is only in the working directory."""
        beside, here = folder / str(name), Path(str(name))
        return name and (here if here.exists() and not beside.exists() else beside)

    if configs := kwargs.get("bucket_configs"):
        buckets = read_buckets(folder / configs) if isinstance(configs, str) else to_buckets(to_table(configs))
    elif batch_size and (len(default.buckets) > 1 or first.min_area):
        raise InputError("--buckets has a batch size for each bucket, so batch_size has no place in dataloader_kwargs")
    stated = {key: kwargs[key] for key in ("frame_folders", "caption_column") if key in kwargs}
    interval = number(kwargs.get("frame_interval", default.stride.interval), "frame_interval", int, 1)
    source = replace(
        default,
        path=None if kwargs["data"] == "built-in" else located(kwargs["data"]),
        buckets=buckets,
        layout=replace(default.layout, root=located(kwargs.get("root")) or default.layout.root, **stated),
        stride=replace(default.stride, interval=interval),
        prompt=functions["get_prompt_func"],
        spans=functions["get_prompt_frame_spans_func"],
    )
    return Part(source, weight, loader)


def read_yaml(path: Path) -> Any:
    yaml = require("yaml", "yaml", f"reading {path.name}")
    try:
        return yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def read_mix(path: Path, default: Source) -> Mix:
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    content = read_yaml(path) if is_yaml else read_settings(path, (WRAPPER, "rank_index_map", "dataset_setting"))
    content = content.get(WRAPPER, content) if isinstance(content, dict) else None
    match content:
        case {"rank_index_map": [_, *_] as indices, "dataset_setting": [_, *_] as settings}:
            pass
        case _:
            raise InputError(f"{path} needs a rank_index_map and a dataset_setting, both lists that are not empty")
    if not all(type(index) is int and 0 <= index < len(settings) for index in indices):
        raise InputError(f"{path}: rank_index_map must hold numbers from 0 to {len(settings) - 1}")
    sys.path.extend([str(path.resolve().parent), str(Path.cwd())])
    parts = []
    for index, setting in enumerate(settings):
        try:
            parts.append(to_part(mapping(setting, "it", {*SETTING_KEYS, *PROMPT_KEYS}), path.parent, default))
        except InputError as error:
            raise InputError(f"{path}, dataset {index}: {error}") from None
    if not any(part.loss_weight for part in parts):
        raise InputError(f"{path}: at least one loss_weight must be above 0")
    return Mix(parts, tuple(indices))
