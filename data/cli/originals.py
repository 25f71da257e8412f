"""The command lines of Open-Sora, UVA and PIDM, and Open-Sora's configs, read as a layer of our flags.

Each public function takes a parser of our flags, and returns what the original's config or script implies and
what was typed. A config is parsed, never executed. Each of its keys becomes a flag or is named as having no effect.
"""

import argparse
import shlex
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from data.cli.parser import Parser, as_typed, checked, flag_name
from data.formats.parsers import read_settings
from models.presets.open_sora import VAE as OPEN_SORA_VAE
from models.runtime.checkpoint import newest_state
from models.runtime.config import Layer, Positive, convert_field, merge
from models.runtime.console import InputError, print0, require
from models.runtime.pretrained import exists

# A table maps a config's dotted key to our flag's field, to one of --set's keys, or to a function for the layer.
Table = Mapping[str, str | Callable[[Any], Layer]]


def _same_names(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


def _load(path: str) -> Layer:
    """Open-Sora's `load` continues a run. Its own checkpoints can give only their weights."""
    if newest_state(Path(path)):
        return {"resume": path}
    print0(f"{path} is not a nanoreel run, so its weights start a new one, without their optimiser state")
    return {"init": path}


def _joined(sides: list[Any]) -> str:
    return "x".join(map(str, sides))


_SHARED: Table = {
    "seed": "seed",
    "dtype": "precision",
    "vae.from_pretrained": "vae",
    "text_encoder.from_pretrained": "text_encoder",
}
_STEP: Table = {
    **_SHARED,
    **_same_names("sp_size grad_checkpoint model.qk_norm model.input_sq_size model.class_dropout_prob"),
    "model.from_pretrained": "init",
    "model.freeze_y_embedder": lambda frozen: {"set": {"frozen": "y_embedder" if frozen else ""}},
    "text_encoder.model_max_length": "model.model_max_length",
    "mask_ratios": lambda ratios: {"masks": ",".join(f"{kind}={x}" for kind, x in ratios.items())},
    "scheduler.type": "objective",
    "bucket_config": "buckets",  # whose value is the config itself, which is a valid bucket file
}
_TRAINING: Table = {
    **_STEP,
    **_same_names("batch_size lr warmup_steps ema_decay grad_clip log_every epochs weight_decay wandb"),
    "dataset.data_path": "data",
    "dataset.frame_interval": "frame_interval",
    "dataset.image_size": "size",
    "dataset.num_frames": "frames",
    "num_workers": "workers",
    "ckpt_every": "save_every",
    "outputs": "out",
    "adam_eps": "adam.eps",
    "scheduler.sample_method": "rflow.sample_method",
    "scheduler.use_timestep_transform": "rflow.use_timestep_transform",
    "scheduler.transform_scale": "rflow.transform_scale",
    "load": _load,
}
_SAMPLING: Table = {
    **_SHARED,
    **_same_names("batch_size resolution aspect_ratio fps loop condition_frame_length align aes flow"),
    **_same_names("camera_motion num_sample sample_name"),
    "model.from_pretrained": "ckpt",
    "scheduler.num_sampling_steps": "steps",
    "scheduler.cfg_scale": "guidance",
    "num_frames": "frames",
    "save_dir": "out",
    "prompt_path": "prompts",
    "image_size": lambda size: {"resolution": _joined(size)},  # unlike --size, it may leave spare pixels
    "prompt": lambda texts: {"prompt": [texts] if isinstance(texts, str) else texts},
}
_SEARCH: Table = {
    **_STEP,
    "base": lambda base: {"base_resolution": str(base[0]), "base_frames": base[1]},
    "base_step_time": "step_time",
}

# What Open-Sora's scripts use where a config says nothing.
# fmt: off
_DEFAULTS = {
    "seed": 1024, "num_workers": 4, "lr": 1e-4, "adam_eps": 1e-8, "warmup_steps": 0, "grad_clip": 0,
    "ema_decay": 0.9999, "epochs": 1000, "log_every": 1, "ckpt_every": 0, "mask_ratios": {},
    "grad_checkpoint": False, "model.freeze_y_embedder": False, "aes": 0, "align": 1,
    "condition_frame_length": 5, "scheduler.cfg_scale": 4.0,
}
_RFLOW_DEFAULTS = {
    "scheduler.sample_method": "uniform", "scheduler.use_timestep_transform": False,
    "scheduler.num_sampling_steps": 10,
}
# fmt: on
# Open-Sora's flags that we lack, and how argparse reads each. As there, they act as config keys.
_FLAGS: dict[str, Layer] = {
    **dict.fromkeys("flash_attn layernorm_kernel load resolution verbose watermark llm_refine".split(), {}),
    **dict.fromkeys("start_index end_index prompt_generator save_fps frame_interval".split(), {}),
    **dict.fromkeys("start_from_scratch prompt_as_path".split(), {"action": "store_true"}),
    "image_size": {"nargs": 2},
}
_SECTIONS = ("dataset", "model", "vae", "text_encoder", "scheduler")


def _add_spellings(parser: Parser, title: str, spellings: dict[str, str]) -> Callable[..., Any]:
    """Other names for our flags. Returns the function that adds more to their part of --help."""
    add = parser.add_argument_group(title).add_argument
    for theirs, ours in spellings.items():
        switch: Layer = {"action": argparse.BooleanOptionalAction} if ours in ("wandb", "compile") else {}
        add(theirs, dest=ours, help=f"another name for {flag_name(ours)} (default: that flag's)", **switch)
    return add


def _was_typed(*flags: str) -> bool:
    return any(word.partition("=")[0] in flags for word in sys.argv[1:])


def open_sora_training(parser: Parser) -> tuple[Layer, Layer]:
    spellings = {"--data-path": "data", "--ckpt-path": "init", "--outputs": "out"}
    add = _add_spellings(parser, "Open-Sora's command line, which selects --preset xl", spellings)
    add(
        "config",
        nargs="?",
        default=None,
        help="Open-Sora training config, parsed but never run (default: none)",
    )
    path, flags, typed = _parse_open_sora(parser)
    layer = _read_open_sora(parser, _TRAINING, path, flags, typed)
    return ({"preset": "xl"} if path or _was_typed("--data-path", "--ckpt-path") else {}) | layer, typed


def open_sora_sampling(parser: Parser) -> tuple[Layer, Layer]:
    text = "Open-Sora inference config, parsed but never run (default: none)"
    parser.add_argument("config", nargs="?", default=None, help=text)
    path, flags, typed = _parse_open_sora(parser)
    return _read_open_sora(parser, _SAMPLING, path, flags, typed), typed


def open_sora_search(parser: Parser) -> tuple[Layer, Layer]:
    """The file is returned as "buckets". Only a .py file is read as a config too."""
    text = "bucket file or Open-Sora config, in which a batch size may be a range [low, end] (required)"
    add = _add_spellings(parser, "the buckets, and Open-Sora's command line", {"--ckpt-path": "init"})
    add("config", help=text)
    path, flags, typed = _parse_open_sora(parser)
    config = path if path and path.suffix == ".py" else None
    layer = _read_open_sora(parser, _SEARCH, config, flags, typed)
    if (config or _was_typed("--data-path")) and not (layer | typed).get("init"):
        layer["preset"] = "xl"
    return layer, typed | {"buckets": path}


def _parse_open_sora(parser: Parser) -> tuple[Path | None, Layer, Layer]:
    """The config's path, the flags that only Open-Sora has, and ours."""
    words: list[str] = []
    for word in sys.argv[1:]:
        if words[-1:] == ["--wandb"] and word.lower() in ("true", "false"):
            words[-1] = "--wandb" if word.lower() == "true" else "--no-wandb"
        else:
            words.append(word)
    theirs = [name for name in _FLAGS if name not in parser.cls.__dataclass_fields__]
    for name in theirs:
        parser.add_argument(flag_name(name), help=argparse.SUPPRESS, **_FLAGS[name])
    typed = parser.typed(words)
    flags = {name: typed.pop(name) for name in theirs if name in typed}
    path = typed.pop("config")
    return Path(path) if path else None, flags, typed


def _read_open_sora(parser: Parser, table: Table, path: Path | None, flags: Layer, typed: Layer) -> Layer:
    source = path or "Open-Sora's command line"
    config = flags
    if path:
        config = _read_config(path, table) | flags
        _check_config(path, config, typed)
    values = dict(config)
    if "model.type" in config:  # a fragment takes no defaults
        values = _DEFAULTS | (_RFLOW_DEFAULTS if config.get("scheduler.type") == "rflow" else {}) | config
    if "bucket_config" in config:
        values["bucket_config"] = path

    used = [key for key in table if key in values and key not in _overruled(config, typed)]
    layer = merge(*(_translate(table[key], values[key], source) for key in used))
    if layer:
        words = [f"{flag_name(name)}={as_typed(value)}" for name, value in layer.items()]
        print0(f"{source} is read as {shlex.join(words)}")
    if unused := [key for key in config if key not in used]:
        print0(f"in {source}, these have no effect: {', '.join(unused)}")
    return checked(parser.cls, layer)


def _translate(ours: str | Callable[[Any], Layer], value: Any, source: object) -> Layer:
    if isinstance(ours, str):
        return {"set": {ours: str(value)}} if "." in ours else {ours: value}
    try:
        return ours(value)
    except (TypeError, IndexError, KeyError, AttributeError):
        raise InputError(f"{source}: {str(value)[:60]} is not a value that Open-Sora takes") from None


def _read_config(path: Path, table: Table) -> Layer:
    """The config's values by dotted key, less those that are None."""
    names = {key.partition(".")[0] for key in table} | {"load_video_features", "load_text_features"}
    content = read_settings(path, tuple(names), list_others=True)
    config: Layer = {}
    for name, value in content.items() if isinstance(content, dict) else ():
        is_section = name in _SECTIONS and isinstance(value, dict)
        config |= {f"{name}.{key}": x for key, x in value.items()} if is_section else {name: value}
    config = {key: value for key, value in config.items() if value not in (None, [None, None])}
    require(config.keys() & table.keys(), f"{path} has none of the settings of an Open-Sora config")
    return config


def _check_config(path: Path, config: Layer, typed: Layer) -> None:
    """Refuse a config that cannot be honoured, and say so if its model is replaced."""
    if config.get("load_video_features") or config.get("load_text_features"):
        raise InputError(
            f"{path} trains on precomputed features: use a config that reads videos, with --cache"
        )
    kind = config.get("model.type", "STDiT3-XL/2")
    if kind != "STDiT3-XL/2":
        if "model.from_pretrained" in config and not typed.keys() & {"init", "ckpt"}:
            raise InputError(
                f"{path} names weights of {kind}, but only STDiT3's load: give those with --ckpt-path"
            )
        print0(
            f"{path} names the model {kind}, and STDiT3 takes its place. It has separate spatial and temporal "
            f"blocks, and so other sizes and keys: its weights will not load as {kind}"
        )
    vae = str(config.get("vae.from_pretrained", OPEN_SORA_VAE))
    if config.get("vae.type") == "OpenSoraVAE_V1_2" and "vae" not in typed and not exists(vae):
        raise InputError(
            f"{path} names the VAE {vae}, which is not here: its public copy is --vae {OPEN_SORA_VAE}"
        )


def _overruled(config: Layer, typed: Layer) -> set[str]:
    """The keys that another key or a flag leaves without effect."""
    keys = set()
    has_weights = typed.keys() & {"init", "ckpt"} or config.keys() & {"model.from_pretrained", "load"}
    if has_weights:  # which fix the shapes
        keys |= {"model.qk_norm", "text_encoder.model_max_length"}
    if "bucket_config" in config:
        keys |= {"dataset.image_size", "dataset.num_frames"}
    if typed.get("objective", config.get("scheduler.type")) == "iddpm":
        keys |= {key for key, ours in _TRAINING.items() if str(ours).startswith("rflow.")}
    if typed.keys() & {"prompt", "prompts"}:
        keys.add("prompt")
    if "steps" in typed:
        keys.add("epochs")
    return keys


def uva_training(parser: Parser) -> tuple[Layer, Layer]:
    """UVA's script for training on GIFs."""
    spellings = {
        "--data-root": "data",
        "--pretrain-mar": "init",
        "--max-samples": "max_files",
        "--vis-every": "sample_every",
        "--checkpoint-every": "save_every",
        "--num-iter": "iterations",
        "--log_wandb": "wandb",
    }
    title = "UVA's GIF script: these flags, like --vae-ckpt, select --preset base, --condition first and its folder"
    add = _add_spellings(parser, title, spellings)
    add("--checkpoint-dir", help="folder that holds the run folder (default: checkpoints)")
    add("--name", help="name of the run folder in --checkpoint-dir (default: simple_uva_rtx_dist)")
    typed = parser.typed()
    names_folder = _was_typed("--checkpoint-dir", "--name")
    require(not (names_folder and "out" in typed), "give either --out, or --checkpoint-dir and --name")
    out = Path(typed.pop("checkpoint_dir", "checkpoints"), typed.pop("name", "simple_uva_rtx_dist"))
    if names_folder or _was_typed("--vae-ckpt", *spellings):
        return {"preset": "base", "condition": "first", "out": out}, typed
    return {}, typed


def pidm_training(parser: Parser) -> tuple[Layer, Layer]:
    """The port of PIDM to Ascend NPUs."""
    spellings = {"--data_path": "data", "--compiled": "compile"}
    add = _add_spellings(parser, "PIDM's NPU script, whose flags select --preset npu", spellings)
    add("--bs", help="images in a batch on each rank, which is twice --batch-size (default: the preset's)")
    add(
        "--height",
        type=int,
        choices=(64, 256, 512, 1024),
        help="image height, with a width of 3/4 of it; 64 also moves attention to levels 1 to 3 (default: 256)",
    )
    typed = parser.typed()
    for ours, theirs in {"--data": "--data_path", "--batch-size": "--bs", "--size": "--height"}.items():
        require(not (_was_typed(ours) and _was_typed(theirs)), f"give either {ours} or {theirs}")
    layer: Layer = {"preset": "npu"} if _was_typed("--bs", "--height", *spellings) else {}
    if "bs" in typed:
        images = convert_field("--bs", Positive, typed.pop("bs"))
        require(images % 2 == 0, f"--bs {images} counts images, two for each pair, so it must be even")
        typed["batch_size"] = images // 2
    if height := typed.pop("height", None):
        typed["size"] = (height, height * 3 // 4)
    is_new_npu_model = typed.get("preset", "npu") == "npu" and not typed.keys() & {"init", "resume"}
    if height == 64 and is_new_npu_model and typed.get("attention", True):
        layer["set"] = {"model.attention_levels": "1,2,3"}  # the resolutions 32, 16 and 8
    return layer, typed


class EpochTimes:
    """Mean data and compute times, in the line that PIDM's NPU script prints after each epoch."""

    def __init__(self, batches_per_epoch: int, batches_per_step: int) -> None:
        self.last_start = batches_per_epoch - batches_per_step  # after more batches, no whole step is left
        self.began = time.perf_counter()
        self.records: list[Layer] = []

    def add(self, record: Layer, place: tuple[int, int], is_last_step: bool) -> None:
        epoch, batches_done = place
        self.records.append(record)
        if batches_done <= self.last_start and not is_last_step:
            return
        waiting = sum(record["data_seconds"] for record in self.records) / len(self.records)
        working = sum(record["step_seconds"] for record in self.records) / len(self.records) - waiting
        seconds = time.perf_counter() - self.began
        print0(
            f"epoch time {epoch}, {seconds:.3f}, mean data prep time {waiting:.4f}, mean step time {working:.4f}"
        )
        self.began = time.perf_counter()
        self.records = []
